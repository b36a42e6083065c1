"""What solvers, feature maps and the head read from a kernel's `terms`."""

import copy
import itertools
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from ..state import saved_as
from .base import Kernel, Product, Scaled, Sum, Term, Warped, is_plain, terms
from .pairs import Pairs, Transform, call_like_input


def leaves(kernel: nn.Module) -> list[Term]:
    """Every leaf of the kernel, also inside products, with all the transforms that rows pass on the way to it.

    Unlike `terms`, these do not add up to the kernel.
    """
    found = []
    for term in terms(kernel):
        if is_plain(term.leaf, Product):
            inner = [leaf for factor in term.leaf.kernels for leaf in leaves(factor)]
            found += [leaf._replace(transforms=term.transforms + leaf.transforms) for leaf in inner]
        else:
            found.append(term)
    return found


def takes_batches(kernel: nn.Module) -> bool:
    """Whether the kernel takes rows (..., n, d), as formulas do. A module with only ``forward`` may not."""

    def by_formula(leaf: nn.Module) -> bool:
        children = [leaf.kernel] if isinstance(leaf, Warped) else leaf.parts() if isinstance(leaf, Kernel) else []
        return isinstance(leaf, Kernel) and leaf.has_formula and all(map(takes_batches, children))

    return all(by_formula(term.leaf) for term in terms(kernel))


def shared_transforms(found: Sequence[Term]) -> tuple[Transform, ...]:
    """The transforms that all these terms begin with."""
    shared = []
    for first, *others in zip(*(term.transforms for term in found)):
        if any(other is not first for other in others):
            break
        shared.append(first)
    return tuple(shared)


class Mapper:
    """Maps the rows of ``pairs`` through chains of transforms. What several chains begin with runs only once."""

    def __init__(self, pairs: Pairs) -> None:
        self._mapped: dict[tuple[int, ...], Pairs] = {(): pairs}

    def through(self, transforms: Sequence[Transform]) -> Pairs:
        if (chain := identity(transforms)) not in self._mapped:
            self._mapped[chain] = self.through(transforms[:-1]).mapped(transforms[-1])
        return self._mapped[chain]


def map_once(kernel: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    """(k', x') such that k'(x', x') = k(x, x), where x' has been through the transforms of k, and k' has none.

    Each transform sees all rows in one call, as dropout and batch normalisation need. Gradients reach x, the
    transforms and the kernel's parameters, which k' shares with k.

    Args:
        kernel: any kernel. One without transforms comes back as it is, with x.
        x: (n, d), in the dtype in which the transforms are to run. x' is (n, d'): the rows that the leaves read,
            side by side if they differ.
    """
    if not any(leaf.transforms for leaf in leaves(kernel)):
        return kernel, x
    plain, pairs = without_transforms(terms(kernel), Mapper(_TrainingPairs(x, x)))
    return plain, pairs.x


def without_transforms(found: list[Term], mapper: Mapper) -> tuple[nn.Module, Pairs]:
    """`map_once` for the sum of some terms, on the two sets of rows that ``mapper`` holds."""
    chains = [term.transforms + leaf.transforms for term in found for leaf in leaves(term.leaf)]
    mapped = {identity(transforms): mapper.through(transforms) for transforms in chains}
    first, *others = parts = list(mapped.values())
    if not others:
        return _rebuilt(found, (), {}), Pairs(first.x, first.z)
    edges = list(itertools.accumulate((pairs.x.shape[1] for pairs in parts), initial=0))
    columns = {chain: ColumnRange(*pair) for chain, pair in zip(mapped, itertools.pairwise(edges))}
    x = torch.cat([pairs.x for pairs in parts], 1)
    z = x if first.z is first.x else torch.cat([pairs.z for pairs in parts], 1)
    return _rebuilt(found, (), columns), Pairs(x, z)


@saved_as("ColumnRange")
class ColumnRange(nn.Module):
    """x[..., start:stop]."""

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.start, self.stop = start, stop

    def forward(self, x: Tensor) -> Tensor:
        return x[..., self.start : self.stop]


class _TrainingPairs(Pairs):
    """Rows whose transforms keep their running statistics, even if they are cast to the rows' dtype for the call."""

    def mapped(self, transform: Transform) -> Self:
        x = call_like_input(transform, self.x, keep_statistics=True)
        return type(self)(x, x)


def identity(transforms: Sequence[Transform]) -> tuple[int, ...]:
    """A key that is equal for chains of the very same transforms."""
    return tuple(map(id, transforms))


def _rebuilt(found: list[Term], above: tuple[int, ...], columns: dict[tuple[int, ...], ColumnRange]) -> nn.Module:
    """The sum of the terms, each leaf reading the ``columns`` of its chain, which begins with ``above``."""
    parts = []
    for term in found:
        chain, part = above + identity(term.transforms), term.leaf
        if is_plain(part, Product):
            part = Product(*(_rebuilt(terms(factor), chain, columns) for factor in part.kernels))
        elif columns:
            part = Warped(part, columns[chain])
        for scaling in term.scalings:
            part = _around(scaling, part)
        parts.append(part)
    return Sum(*parts) if len(parts) > 1 else parts[0]


class _Times(Kernel):
    """A kernel times a tensor as it is now."""

    def __init__(self, kernel: nn.Module, factor: Tensor) -> None:
        super().__init__()
        self.kernel = kernel
        self.factor = factor

    def formula(self, pairs: Pairs) -> Tensor:
        return pairs.evaluate(self.kernel) * pairs.constant(self.factor)

    def parts(self) -> list[nn.Module]:
        return [self.kernel]


def _around(scaling: Scaled, kernel: nn.Module) -> Kernel:
    """A twin of ``scaling`` with the very same parameter, around another kernel."""
    if torch.compiler.is_compiling():  # which cannot copy a module
        return _Times(kernel, scaling.scale)
    twin = type(scaling).__new__(type(scaling))
    vars(twin).update({name: copy.copy(value) for name, value in vars(scaling).items()})
    twin.kernel = kernel
    return twin
