"""The step's products in Triton. One launch reads all the weights that share an input, side by side.

Weights do not depend on the kernel before, so each program asks for its first ones before it waits for that kernel.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright._kernels.gpu.compiled_for import is_amd
from tilewright._kernels.gpu.dependent_launch import await_earlier_kernels, let_next_start, prefetch
from tilewright._kernels.gpu.math import summand
from tilewright._kernels.product.gpu_packed_sums import CHUNK, Weight, add_product, sum_tile


class Output(NamedTuple):
    """`factor * (sums + bias)`, stored or added. With an activation, the weights are a gate and an up, both
    aligned to 16 bytes."""

    data: tl.tensor  # (splits, rows, stride)
    stride: tl.tensor
    bias: tl.tensor  # over the columns of all the weights
    factor: tl.tensor


class Choices(NamedTuple):
    """For a stack of experts. The grid's second axis is then over (choice, row), and so are the output's rows."""

    experts: tl.tensor  # (rows, top_k); None for plain weights
    weights: tl.tensor  # likewise, to multiply the results; None where the input has a row for each row only
    top_k: tl.tensor
    size: tl.tensor  # of one expert, in rows of the weight


class _Place(NamedTuple):
    weight: tl.tensor  # which one
    first: tl.tensor  # row of it
    size: tl.tensor  # its rows
    column: tl.tensor  # of the output, where it begins


@triton.jit
def _place(tile: tl.tensor, sizes: tl.tuple, BLOCK_N: tl.constexpr) -> _Place:
    weight, first, size, column = tile * 0, tile * BLOCK_N, tile * 0 + sizes[0], tile * 0
    for i in tl.static_range(1, len(sizes)):
        past = first >= size
        weight, column = tl.where(past, i, weight), tl.where(past, column + size, column)
        first = tl.where(past, first - tl.cdiv(size, BLOCK_N) * BLOCK_N, first)
        size = tl.where(past, sizes[i], size)
    return _Place(weight, first, size, column)


@triton.jit
def _pick(values: tl.tuple, which: tl.tensor) -> tl.tensor:
    value = values[0]
    for i in tl.static_range(1, len(values)):
        value = tl.where(which == i, values[i], value)
    return value


@triton.jit
def _for_each_row(
    values: tl.tuple, place: _Place, GATED: tl.constexpr, BLOCK_N: tl.constexpr, ALIGNMENT: tl.constexpr = 1
) -> tl.tensor:
    """The one of `values` that goes with each row of a tile. Those of a gate and an up take turns."""
    is_gate = tl.arange(0, BLOCK_N) % 2 == 0
    if not GATED:
        return tl.broadcast_to(_pick(values, place.weight), BLOCK_N)
    elif is_amd():  # whose compiler fails on a tensor that points into two arguments
        address = tl.where(is_gate, values[0].to(tl.int64, bitcast=True), values[1].to(tl.int64, bitcast=True))
        return tl.multiple_of(address.to(values[0].dtype), ALIGNMENT)
    else:
        return tl.where(is_gate, values[0], values[1])


@triton.jit
def _rows(place: _Place, GATED: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """A tile's rows, each in its own weight. Past the end they repeat the last."""
    row = tl.arange(0, BLOCK_N)
    return tl.minimum(place.first + (row // 2 if GATED else row), place.size - 1).to(tl.int64)


@triton.jit
def _dense_rows(
    weights: tl.tuple, place: _Place, size_k: tl.tensor, GATED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    return _for_each_row(weights, place, GATED, BLOCK_N, 16) + _rows(place, GATED, BLOCK_N) * size_k


@triton.jit
def _tile_place(tile: tl.tensor, sizes: tl.tuple, GATED: tl.constexpr, BLOCK_N: tl.constexpr) -> _Place:
    if GATED:
        return _place(tile, (sizes[0],), BLOCK_N // 2)
    else:
        return _place(tile, sizes, BLOCK_N)


@triton.jit
def _chosen(choices: Choices, rows: tl.tensor) -> tl.tuple:
    """This program's row of the input, the first row of its expert, and the weight of its result."""
    pair = tl.program_id(1)
    at = pair % rows * choices.top_k + pair // rows
    first = tl.load(choices.experts + at).to(tl.int64) * choices.size
    if choices.weights is None:
        return pair % rows, first, 1.0
    else:
        return pair, first, tl.load(choices.weights + at)


@triton.jit
def _store(
    sums: tl.tensor,
    out: Output,
    row: tl.tensor,
    row_inside: tl.tensor,
    place: _Place,
    is_first: tl.tensor,
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,
) -> None:
    if ACTIVATION is not None:
        sums, up = tl.split(tl.reshape(sums, sums.shape[0], sums.shape[1] // 2, 2))
    column = place.first + tl.arange(0, sums.shape[1])
    inside, column = column < place.size, place.column + column
    if out.bias is not None:
        sums += tl.load(out.bias + column, inside & is_first, 0.0).to(tl.float32)[None, :]
        if ACTIVATION is not None:
            up += tl.load(out.bias + place.size + column, inside, 0.0).to(tl.float32)[None, :]
    if ACTIVATION is not None:
        sums = ACTIVATION(sums)[0] * up
    at, inside = (
        out.data + row.to(tl.int64)[:, None] * out.stride + column[None, :],
        row_inside[:, None] & inside[None, :],
    )
    sums *= out.factor
    if ADDS:
        sums += tl.load(at, inside, 0.0).to(tl.float32)
    tl.store(at, sums, inside)


@triton.jit
def _load_once(at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(at, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def _in_eights(values: tl.tensor) -> tl.tensor:
    """Sums within each thread's load, so that few registers hold a row's sums."""
    return tl.sum(tl.reshape(values, values.shape[0], values.shape[1] // 8, 8), 2)


@triton.jit(do_not_specialize=["rows"])
def tw_decode_vector(
    x: tl.tensor,
    weights: tl.tuple,
    sizes: tl.tuple,
    out: Output,
    choices: Choices,
    rows: tl.tensor,
    norm: tl.tuple,
    SIZE_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """For one row and dense weights, without the matrix units. Each program takes the `norm` of `x` for itself."""
    place = _tile_place(tl.program_id(0), sizes, ACTIVATION is not None, BLOCK_N)
    starts, k, factor = _dense_rows(weights, place, SIZE_K, ACTIVATION is not None, BLOCK_N), tl.arange(0, BLOCK_K), 1.0
    if choices.experts is not None:
        await_earlier_kernels()
        row, first, factor = _chosen(choices, rows)
        x, starts = x + row * SIZE_K, starts + first * SIZE_K
    k = k[None, :]
    weight = _load_once(starts[:, None] + k, k < SIZE_K)
    if norm is not None:
        gain = tl.load(norm.weight + k, k < SIZE_K, 0.0)
    if choices.experts is None:
        await_earlier_kernels()

    sums, squares = tl.zeros((BLOCK_N, BLOCK_K // 8), tl.float32), tl.zeros((1, BLOCK_K // 8), tl.float32)
    for first_k in tl.static_range(0, SIZE_K, BLOCK_K):
        inside = first_k + k < SIZE_K
        if first_k > 0:
            weight = _load_once(starts[:, None] + first_k + k, inside)
        values = tl.load(x + first_k + k, inside, 0.0).to(tl.float32)
        if norm is not None:
            if first_k > 0:
                gain = tl.load(norm.weight + first_k + k, inside, 0.0)
            squares += _in_eights(summand(values, values))
            values *= gain.to(tl.float32) + norm.offset
        sums += _in_eights(weight.to(tl.float32) * values)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(squares) / SIZE_K + norm.eps)
    row = tl.program_id(1) + tl.arange(0, 1)
    _store(tl.sum(sums, 1)[None, :] * factor, out, row, row >= 0, place, True, ACTIVATION, ADDS)


@triton.jit(do_not_specialize=["rows", "ahead", "share"])
def tw_decode_dense(
    x: tl.tensor,
    weights: tl.tuple,
    sizes: tl.tuple,
    out: Output,
    rows: tl.tensor,
    ahead: tl.tensor,
    share: tl.tensor,
    size_k: tl.tensor,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each split takes `share` steps of K."""
    tiles_m, split = tl.cdiv(rows, BLOCK_M), tl.program_id(1)
    place = _tile_place(tl.program_id(0) // tiles_m, sizes, ACTIVATION is not None, BLOCK_N)
    first_k = split * share * BLOCK_K
    last_k = tl.minimum(first_k + share * BLOCK_K, size_k)
    starts = _dense_rows(weights, place, size_k, ACTIVATION is not None, BLOCK_N) + first_k
    prefetch(starts, tl.minimum(ahead, last_k - first_k))
    await_earlier_kernels()

    row, k = tl.program_id(0) % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)[None, :]
    right, left = starts[:, None] + k, x + row.to(tl.int64)[:, None] * size_k + first_k + k
    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)  # wgmma takes any number of rows only on its right
    for at in range(first_k, last_k, BLOCK_K):
        inside = k < size_k - at
        values = tl.load(left, (row < rows)[:, None] & inside, 0.0)
        sums = add_product(sums, _load_once(right, inside), tl.trans(values))
        right, left = right + BLOCK_K, left + BLOCK_K
    _store(tl.trans(sums), out, split * rows + row, row < rows, place, split == 0, ACTIVATION, False)


@triton.jit(do_not_specialize=["rows", "ahead", "share"])
def tw_decode_packed(
    x: tl.tensor,
    weights: Weight,
    sizes: tl.tuple,
    out: Output,
    choices: Choices,
    rows: tl.tensor,
    ahead: tl.tensor,
    share: tl.tensor,
    ACTIVATION: tl.constexpr,
    DECODING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each tensor of `weights` is a tuple, with one for each weight. The splits are the grid's third axis."""
    tiles_m, split = 1 if choices.experts is not None else tl.cdiv(rows, BLOCK_M), tl.program_id(2)
    GATED: tl.constexpr = ACTIVATION is not None
    place, size_k = _tile_place(tl.program_id(0) // tiles_m, sizes, GATED, BLOCK_N), weights.chunks * CHUNK
    data = _for_each_row(weights.data, place, GATED, BLOCK_N, 16)
    if weights.block_scales[0] is not None:
        scales = _for_each_row(weights.block_scales, place, GATED, BLOCK_N)
    weight = Weight(  # in the shapes in which `sum_tile` adds rows to each pointer
        data[:, None],
        _for_each_row(weights.scale, place, GATED, BLOCK_N),
        None if weights.block_scales[0] is None else scales[:, None] if DECODING.block > 0 else scales,
        None if weights.zero_points[0] is None else _for_each_row(weights.zero_points, place, GATED, BLOCK_N)[:, None],
        weights.chunks,
        weights.scale_words,
    )
    first_k = split * share * BLOCK_K
    last_k = tl.minimum(first_k + share * BLOCK_K, size_k)
    weight_row = _rows(place, GATED, BLOCK_N)
    row, factor = tl.program_id(0) % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M), 1.0
    if choices.experts is None:
        BITS: tl.constexpr = DECODING.element.bits
        starts = data + (weight_row * size_k + first_k) // 8 * BITS
        prefetch(starts, tl.minimum(ahead, last_k - first_k) // 8 * BITS)
        await_earlier_kernels(LETS_NEXT_START=not GATED)
        inside, left_row, row = row < rows, row, split * rows + row
    else:
        await_earlier_kernels(LETS_NEXT_START=not GATED)
        chosen_row, first, factor = _chosen(choices, rows)
        inside, left_row, weight_row = row == 0, row + chosen_row, weight_row + first
        row += split * tl.num_programs(1) + tl.program_id(1)
    left = x + left_row.to(tl.int64) * weights.chunks * CHUNK
    sums = sum_tile(left, inside, weight, weight_row, first_k, last_k, DECODING, BLOCK_K)
    if GATED:  # a product comes next, and decoding takes so long that its programs must be spread evenly
        let_next_start()
    _store(sums * factor, out, row, inside, place, split == 0, ACTIVATION, False)
