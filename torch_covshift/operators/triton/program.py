# mypy: ignore-errors
"""The GPU program. It masks nothing: `operator` pads the rows, and gives padded columns a zero in v.

Loops with a run-time bound use ``while``, which is all that the interpreter of Triton 3.6 takes. The loops inside them
have fixed bounds, so that the compiler can overlap their loads with arithmetic.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["share"])
def radial_product(
    a,  # (n, WIDTH) rows, or (n, PIECES, WIDTH) as `pieces.split_rows` makes them
    a_norms,
    b,
    b_norms,
    constants,  # what turns the sum of products into a squared distance, then the polynomial from its top downwards
    v,  # (OUTPUTS, m)
    sums,  # (slices of the columns, n, OUTPUTS), set to each slice's part of K @ v.T
    mirrored,  # None, or (blocks of rows, m), set to each block's part of v[0, :n] @ K
    m,
    share,  # columns in a slice
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
    ROOT: tl.constexpr,
    OVER_S: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,  # columns summed in the working precision, before their sum joins a float64 total
):
    """One block of rows against one slice of the columns. No two programs write one place, so results repeat."""
    block, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    rows, outputs = block * ROWS + tl.arange(0, ROWS), tl.arange(0, OUTPUTS)
    total = tl.zeros((ROWS, OUTPUTS), tl.float64)
    start = part * share
    stop = tl.minimum(start + share, m)
    while start < stop:
        subtotal = tl.zeros((ROWS, OUTPUTS), v.dtype.element_ty)
        for step in range(0, SPAN, COLUMNS):
            columns = tl.multiple_of(start + step, COLUMNS) + tl.arange(0, COLUMNS)
            if PIECES == 0:
                squared = _by_subtraction(a, b, rows, columns, WIDTH)
            else:
                squared = _by_products(a, a_norms, b, b_norms, rows, columns, WIDTH, PIECES) * tl.load(constants)
            tile = _profile(squared, constants + 1, TERMS, ROOT, OVER_S)
            if OUTPUTS == 1:
                subtotal += tl.sum(tile * tl.load(v + columns)[None, :], 1)[:, None]
            else:
                subtotal += _dot(tile, tl.load(v + outputs[None, :].to(tl.int64) * m + columns[:, None]))
            if mirrored is not None:
                tl.store(mirrored + block * m + columns, tl.sum(tile * tl.load(v + rows)[:, None], 0))
        total += subtotal.to(tl.float64)
        start += SPAN
    tl.store(sums + (part * tl.num_programs(0) * ROWS + rows[:, None]) * OUTPUTS + outputs[None, :], total)


@triton.jit
def _by_subtraction(a, b, rows, columns, WIDTH: tl.constexpr):
    # Threads are dealt along the last axis, so this way round each keeps its own rows, and sums them by itself.
    squared = tl.zeros((columns.shape[0], rows.shape[0]), a.dtype.element_ty)
    for feature in range(WIDTH):
        difference = tl.load(a + rows[None, :] * WIDTH + feature) - tl.load(b + columns[:, None] * WIDTH + feature)
        squared += difference * difference
    return tl.trans(squared)


@triton.jit
def _by_products(a, a_norms, b, b_norms, rows, columns, WIDTH: tl.constexpr, PIECES: tl.constexpr):
    """-|a - b|^2 / 2 on tensor cores. The large terms cancel in ``whole``, which holds them without rounding."""
    CHUNK: tl.constexpr = 16 if WIDTH == 16 else 32
    whole = tl.load(a_norms + 2 * rows)[:, None] + tl.load(b_norms + 2 * columns)[None, :]
    rest = tl.load(a_norms + 2 * rows + 1)[:, None] + tl.load(b_norms + 2 * columns + 1)[None, :]
    for first in range(0, WIDTH, CHUNK):
        features = first + tl.arange(0, CHUNK)
        left = a + rows[:, None] * (PIECES * WIDTH) + features[None, :]
        right = b + columns[None, :] * (PIECES * WIDTH) + features[:, None]
        a_whole, a_fraction = tl.load(left), tl.load(left + WIDTH)
        b_whole, b_fraction = tl.load(right), tl.load(right + WIDTH)
        whole = tl.dot(a_whole, b_whole, whole)
        rest = tl.dot(a_whole, b_fraction, rest)
        rest = tl.dot(a_fraction, b_whole, rest)
        rest = tl.dot(a_fraction, b_fraction, rest)
        if PIECES == 3:
            rest = tl.dot(a_whole, tl.load(right + 2 * WIDTH), rest)
            rest = tl.dot(tl.load(left + 2 * WIDTH), b_whole, rest)
    return whole + rest


@triton.jit
def _profile(squared, polynomial, TERMS: tl.constexpr, ROOT: tl.constexpr, OVER_S: tl.constexpr):
    s = tl.sqrt(tl.abs(squared)) if ROOT else squared
    factor = tl.load(polynomial)
    for term in tl.static_range(1, TERMS):
        factor = factor * s + tl.load(polynomial + term)
    if OVER_S:
        factor = factor / tl.where(s > 0, s, float("inf"))
    return factor * tl.exp2(s * -1.4426950408889634)  # tl.exp spends three more instructions on denormals


@triton.jit
def _dot(tile, v):
    if tile.dtype == tl.float64:
        return tl.dot(tile, v, input_precision="ieee", out_dtype=tl.float64)
    else:
        return tl.dot(tile, v, input_precision="tf32x3")
