# mypy: ignore-errors
"""The GPU programs. They mask nothing: `operator` pads the rows, and gives padded columns a zero in v.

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
    constants,  # as `_profile` reads them
    v,  # (OUTPUTS, m)
    sums,  # (slices of the columns, n, OUTPUTS), set to each slice's part of K @ v.T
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
                squared = _by_products(a, a_norms, b, b_norms, rows, columns, WIDTH, PIECES)
            tile = _profile(squared, constants, TERMS, ROOT, OVER_S, PIECES == 0)
            if OUTPUTS == 1:
                subtotal += tl.sum(tile * tl.load(v + columns)[None, :], 1)[:, None]
            else:
                subtotal += _dot(tile, tl.load(v + outputs[None, :].to(tl.int64) * m + columns[:, None]))
        total += subtotal.to(tl.float64)
        start += SPAN
    tl.store(sums + (part * tl.num_programs(0) * ROWS + rows[:, None]) * OUTPUTS + outputs[None, :], total)


@triton.jit(do_not_specialize=["share"])
def radial_triangle(
    a,  # (m, PIECES, WIDTH), of which the first n are also the rows
    a_norms,
    constants,
    v,  # (m,)
    sums,  # (slices of the columns, n), set to each slice's part of K[:n] @ v
    mirrored,  # (blocks of rows, m), set to each block's part of v[:n] @ K[:n]
    m,
    share,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    TERMS: tl.constexpr,
    ROOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,  # that are summed in float32, before their sum joins a float64 total
):
    """`radial_product` for a symmetric K, which uses each entry for its row and for its column.

    A tile is held transposed, as (COLUMNS, ROWS). Sums along its last axis stay within four threads, and give the
    mirrored part at once. Sums along its first would cross all threads, so those terms pile up in place instead.
    """
    block, part = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    rows = block * ROWS + tl.arange(0, ROWS)
    v_rows = tl.load(v + rows)
    total = tl.zeros((ROWS,), tl.float64)
    start = part * share
    stop = tl.minimum(start + share, m)
    while start < stop:
        terms = tl.zeros((COLUMNS, ROWS), tl.float32)
        pause = tl.minimum(start + SPANS * SPAN, stop)
        while start < pause:
            for step in range(0, SPAN, COLUMNS):
                columns = tl.multiple_of(start + step, COLUMNS) + tl.arange(0, COLUMNS)
                squared = _by_products(a, a_norms, a, a_norms, columns, rows, WIDTH, PIECES)
                tile = _profile(squared, constants, TERMS, ROOT, False, False)
                terms += tile * tl.load(v + columns)[:, None]
                tl.store(mirrored + block * m + columns, tl.sum(tile * v_rows[None, :], 1))
            start += SPAN
        total += tl.sum(terms, 0).to(tl.float64)
    tl.store(sums + part * tl.num_programs(0) * ROWS + rows, total)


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
def _profile(squared, constants, TERMS: tl.constexpr, ROOT: tl.constexpr, OVER_S: tl.constexpr, CAPPED: tl.constexpr):
    """polynomial(t) 2^-t, for t = constants[0] * squared or its root, and at most constants[1] if ``CAPPED``.

    The polynomial follows in ``constants``, from its top downwards. A constant one is left to the caller.
    """
    t = squared * tl.load(constants)
    if ROOT:
        t = tl.sqrt(tl.abs(t))
    if CAPPED:  # or the polynomial could overflow
        t = tl.minimum(t, tl.load(constants + 1))
    value = tl.exp2(-t)  # tl.exp spends three more instructions on denormals
    if TERMS > 1:
        factor = tl.load(constants + 2)
        for term in tl.static_range(1, TERMS):
            factor = factor * t + tl.load(constants + 2 + term)
        value *= factor
    if OVER_S:
        value /= tl.where(t > 0, t, float("inf"))
    return value


@triton.jit
def _dot(tile, v):
    if tile.dtype == tl.float64:
        return tl.dot(tile, v, input_precision="ieee", out_dtype=tl.float64)
    else:
        return tl.dot(tile, v, input_precision="tf32x3")
