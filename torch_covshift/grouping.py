"""Codes that say which rows are equal, or belong together."""

import numpy as np
import torch
from torch import Tensor

_HASHED_VALUES = 2**18  # at a time, so that they stay in the cache
_MISSING = -1.2345678987654321e-301  # stands for NaN in a hash; any value that no table holds would do


def merge_copies(rows: Tensor, groups: Tensor | None = None) -> Tensor:
    """(n,) group codes in which equal ``rows`` (n, d) share a group, and so do rows with one code in ``groups`` (n,).

    Two groups that hold a copy of the same row become one. Codes count from 0 in the order of first appearance.
    Where features take few values, rows are equal by chance: pass features and labels side by side.
    """
    copies = fingerprints(rows).unique(return_inverse=True)[1]
    return numbered(copies if groups is None else connected(copies, groups))


def connected(first: Tensor, second: Tensor) -> Tensor:
    """(n,) codes that are equal for rows which a chain of equal codes in ``first`` (n,) or ``second`` (n,) links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    left, right = (codes.unique(return_inverse=True)[1].cpu().numpy() for codes in (first, second))
    count = len(left)
    links = coo_array((np.ones(count), (left, count + right)), shape=(2 * count, 2 * count))
    return torch.from_numpy(connected_components(links, directed=False)[1][left]).to(first.device, torch.int64)


def numbered(labels: Tensor) -> Tensor:
    """(n,) codes for labels (n,), which count from 0 in the order of first appearance."""
    distinct, codes = labels.unique(return_inverse=True)
    return first_rows(codes, len(distinct)).argsort().argsort()[codes]


def first_rows(codes: Tensor, count: int) -> Tensor:
    """(count,): the first row that has each code, for codes (n,) in range(count)."""
    rows = torch.arange(len(codes), device=codes.device)
    return rows.new_full((count,), len(codes)).scatter_reduce_(0, codes, rows, "amin")


def fingerprints(x: Tensor) -> Tensor:
    """A 64-bit hash of each row's values, the same on every device and for float32 rows as for their float64 copy.

    All NaNs count as one value, whatever their bits.
    """
    odd = torch.from_numpy(np.random.PCG64(0).random_raw((2, x.shape[1])).view(np.int64) | 1).to(x.device)
    keys = []
    for part in x.detach().split(max(1024, _HASHED_VALUES // x.shape[1])):
        values = part.double() + 0.0  # adding 0 turns -0 into 0
        bits = values.nan_to_num_(_MISSING, torch.inf, -torch.inf).view(torch.int64)
        for factor in odd:
            bits = (bits ^ ((bits >> 32) & 0xFFFFFFFF)) * factor
        keys.append((bits ^ (bits >> 29)).sum(1))
    return torch.cat(keys)
