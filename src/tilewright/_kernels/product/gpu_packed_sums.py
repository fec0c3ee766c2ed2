"""The mainloop for a weight that is packed along K, and decoded in registers.

The order of K does not matter to a sum. So the first codes of all the words of a tile make one product, with every
fourth (or second) element of the left operand, the second codes another, and no code ever moves between threads.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._kernels.formats import NV_BLOCK, Element, gpu_pairs
from tilewright._kernels.formats.gpu_decode import Scheme, block_scale_value, element_value, scheme_of
from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.product.plans import MatmulTile
from tilewright._runtime.targets import Target

CHUNK = tl.constexpr(32)  # K is a multiple of this, which lets Triton prove 16-byte loads
LEAST_PLANAR_ROWS = tl.constexpr(64)  # from which a tile's left rows must have been through `in_planes`


class Weight(NamedTuple):
    """An `Operand`, as one argument of a kernel."""

    data: tl.tensor
    scale: tl.tensor
    block_scales: tl.tensor
    zero_points: tl.tensor
    chunks: tl.tensor  # in a row
    scale_words: tl.tensor  # in a row


def _scales_a_word(b: Operand) -> int:
    """As many block scales as fill four bytes, if every row has whole such words; or else one."""
    if b.block_scales is None:
        return 1
    count = 4 // b.block_scales.itemsize
    return 1 if b.block_scales.shape[-1] % count else count


def weight_of(b: Operand) -> Weight:
    words = 0 if b.block_scales is None else b.block_scales.shape[-1] // _scales_a_word(b)
    return Weight(b.data, b.scale, b.block_scales, b.zero_points, b.width // CHUNK.value, words)


def suits(b: Operand) -> bool:
    """Whether `sum_tile` can read this weight. It knows nothing of a permutation."""
    whole_groups = b.block % 16 == 0 or b.block >= b.width
    aligned = b.width > 0 and b.width % CHUNK.value == 0 and b.data.data_ptr() % 16 == 0
    return aligned and whole_groups and b.nesting is None


def aligned_rows(a: Tensor) -> tuple[Tensor, int]:
    """A left operand as `sum_tile` takes it, and its row stride in eights."""
    rows, columns = a.stride()
    if columns != 1 or rows % 8 or a.data_ptr() % 16:
        a, rows = a.new_empty(a.shape).copy_(a), a.shape[1]
    return a, rows // 8


def in_planes(a: Tensor, b: Operand) -> Tensor:
    """Each row's factors for the first codes of the words, then those for the second ones, and so on."""
    return a.unflatten(1, (-1, 2 if b.format.element.bits == 8 else 4)).mT.contiguous().flatten(1)


@dataclass(frozen=True, eq=False)
class Decoding:
    """What `sum_tile` is compiled for."""

    element: Element
    block: int  # as in a `Scheme`
    scale_by_row: bool
    scales_a_word: int
    ptx: str  # empty where the decoding goes through float32


def decoding_of(b: Operand, dtype: torch.dtype, target: Target) -> Decoding:
    scales = None if b.block_scales is None else b.block_scales.dtype
    return _decoding(scheme_of(b), dtype, scales, _scales_a_word(b), b.zero_points is not None, target)


@functools.cache
def _decoding(
    scheme: Scheme, dtype: torch.dtype, scales: torch.dtype | None, scales_a_word: int, zeros: bool, target: Target
) -> Decoding:
    element, scaled = scheme.format.element, scheme.block > 0
    # A scale of another dtype may lie outside float16's range, although its products do not.
    in_range = dtype is torch.bfloat16 or not scaled or scales is dtype or scheme.format.block == NV_BLOCK
    runs = target.vendor == "nvidia" and target.matrix_units and not triton.knobs.runtime.interpret
    ptx = gpu_pairs.ptx(element, dtype, scaled, zeros) if runs and in_range else ""
    return Decoding(element, scheme.block, scheme.scale_by_row, scales_a_word, ptx)


def within_registers(tile: MatmulTile, decoding: Decoding) -> MatmulTile:
    """Tiles are tuned for 4-bit codes in PTX. Others take more registers, and so shorter steps."""
    bits = decoding.element.bits
    most = 64 if bits == 6 else 256 if bits == 4 and decoding.ptx else 128  # weights that a thread decodes in a step
    return tile._replace(block_k=min(tile.block_k, most * tile.threads // tile.block_n))


@triton.constexpr_function
def elements_to_a_scale(block: int, block_k: int) -> int:
    """In a tile that starts at a multiple of `block_k`."""
    return min(block & -block, block_k) if block > 0 else block_k


@triton.constexpr_function
def _loads_scales_early(decoding: Decoding, block_k: int, scales: tl.dtype) -> bool:
    """Triton pipelines no load of under four bytes, so such a one is made a step early."""
    count = min(decoding.scales_a_word, block_k // decoding.block if block_k % decoding.block == 0 else 1)
    return count * scales.element_ty.primitive_bitwidth < 32


@triton.jit
def _load_groups(
    source: tl.tensor, row: tl.tensor, k: tl.tensor, groups: tl.tensor, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """The scales or the zero points of the tile at `k`."""
    RUN: tl.constexpr = elements_to_a_scale(BLOCK, BLOCK_K)
    if BLOCK < 0:
        return tl.load(source + row[:, None])
    else:
        if RUN == BLOCK:  # in a form that Triton can load widely
            group = k // BLOCK_K * (BLOCK_K // RUN) + tl.arange(0, BLOCK_K // RUN)[None, :]
        else:
            group = (k + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN) // BLOCK
        return tl.load(source + row[:, None] * groups + group, group < groups, 0)


@triton.jit
def _to_each_word(groups: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = groups.shape[0]
    return tl.reshape(
        tl.broadcast_to(groups[:, :, None], (ROWS, groups.shape[1], WORDS // groups.shape[1])), ROWS, WORDS
    )


@triton.jit
def run_ptx(words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, PTX: tl.constexpr, CODES: tl.constexpr) -> tl.tuple:
    if CODES == 2:
        return tl.inline_asm_elementwise(PTX, "=r,=r,r,r,r", [words, scales, zeros], (tl.int16, tl.int16), True, 2)
    else:
        return tl.inline_asm_elementwise(
            PTX, "=r,=r,=r,=r,r,r,r", [words, scales, zeros], (tl.int16, tl.int16, tl.int16, tl.int16), True, 2
        )


@triton.jit
def add_product(sums: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:  # short chains of roundings. Triton would fold a plain addition back into the dot
        return tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, sums)
    else:
        return tl.dot(a, b, sums)


@triton.jit
def sum_tile(
    left: tl.tensor,
    left_inside: tl.tensor,
    weight: Weight,
    row: tl.tensor,
    first_k: tl.tensor,
    last_k: tl.tensor,
    DECODING: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The float32 products of some left rows with the weight's rows `row`, which must all exist, over a range of K.

    `left` points at the start of each of its rows, which Triton must know to be aligned: see `aligned_rows`. `first_k`
    is a multiple of BLOCK_K, which is at least 64.
    """
    ELEMENT: tl.constexpr = DECODING.element
    BLOCK: tl.constexpr = DECODING.block
    DTYPE: tl.constexpr = left.dtype.element_ty
    CODES: tl.constexpr = 2 if ELEMENT.bits == 8 else 4  # in a word
    WORDS: tl.constexpr = BLOCK_K // CODES
    PTX: tl.constexpr = DECODING.ptx
    IN_PLANES: tl.constexpr = left.shape[0] >= LEAST_PLANAR_ROWS
    WORKING: tl.constexpr = DTYPE if PTX != "" else tl.float32

    width, row_words = weight.chunks * CHUNK, weight.chunks * (CHUNK // CODES)
    word = first_k // BLOCK_K * WORDS + tl.arange(0, WORDS)[None, :]
    if ELEMENT.bits == 6:
        right = weight.data + (row[:, None] * row_words + word) * 3
    else:
        right = weight.data.to(tl.pointer_type(tl.int16)) + row[:, None] * row_words + word
    if IN_PLANES:
        lefts = left[:, None] + word
    elif tl.float32 == DTYPE:
        lefts = left[:, None] + word * CODES
    else:
        lefts = left.to(tl.pointer_type(tl.int32 if CODES == 2 else tl.int64))[:, None] + word

    groups = weight.scale_words * DECODING.scales_a_word
    EARLY: tl.constexpr = BLOCK > 0 and _loads_scales_early(DECODING, BLOCK_K, weight.block_scales.dtype)
    if EARLY:
        stored = _load_groups(weight.block_scales, row, first_k, groups, BLOCK, BLOCK_K)
        next_scales = block_scale_value(stored, BLOCK).to(WORKING)
    if weight.zero_points is not None:
        next_zeros = _load_groups(weight.zero_points, row, first_k, groups, BLOCK, BLOCK_K)

    # wgmma takes only its left operand from registers; mma takes 16 rows on the left, and 8 on the right.
    SWAPPED: tl.constexpr = left.shape[0] < 16 or (IN_PLANES and PTX != "")
    sums = tl.zeros((row.shape[0], left.shape[0]) if SWAPPED else (left.shape[0], row.shape[0]), tl.float32)
    for k in range(first_k, last_k, BLOCK_K):
        inside = tl.arange(0, WORDS)[None, :] < (width - k) // CHUNK * (CHUNK // CODES)
        if ELEMENT.bits == 6:
            words = tl.load(right, inside, 0).to(tl.int32)
            words |= tl.load(right + 1, inside, 0).to(tl.int32) << 8 | tl.load(right + 2, inside, 0).to(tl.int32) << 16
        else:
            words = tl.load(right, inside, 0)
        if not IN_PLANES and tl.float32 != DTYPE:
            left_words = tl.load(lefts, left_inside[:, None] & inside, 0)

        scales, zeros = words, words  # stand-ins, which are not read
        if EARLY:
            scales = _to_each_word(next_scales, WORDS)
            stored = _load_groups(weight.block_scales, row, k + BLOCK_K, groups, BLOCK, BLOCK_K)
        elif BLOCK > 0:
            stored = _load_groups(weight.block_scales, row, k, groups, BLOCK, BLOCK_K)
            scales = _to_each_word(block_scale_value(stored, BLOCK).to(WORKING), WORDS)
        if weight.zero_points is not None:
            zeros = _to_each_word(next_zeros.to(tl.float32).to(WORKING), WORDS)
            next_zeros = _load_groups(weight.zero_points, row, k + BLOCK_K, groups, BLOCK, BLOCK_K)
        if PTX != "":
            planes = run_ptx(words, scales, zeros, PTX, CODES)

        for i in tl.static_range(CODES):
            if PTX != "":
                values = planes[i].to(DTYPE, bitcast=True)
            else:
                field = words.to(tl.int32) >> ELEMENT.bits * (i ^ ELEMENT.high_first)
                values = element_value(field, float(ELEMENT.zero) if weight.zero_points is None else zeros, ELEMENT)
                values = (values * scales if BLOCK > 0 else values).to(DTYPE)
            if IN_PLANES:
                factors = tl.load(lefts + i * row_words, left_inside[:, None] & inside, 0.0)
            elif tl.float32 == DTYPE:
                factors = tl.load(lefts + i, left_inside[:, None] & inside, 0.0)
            else:
                factors = (left_words >> 16 * i).to(tl.int16).to(DTYPE, bitcast=True)
            if SWAPPED:
                sums = add_product(sums, values, tl.trans(factors))
            else:
                sums = add_product(sums, factors, tl.trans(values))
        if EARLY:
            next_scales = block_scale_value(stored, BLOCK).to(WORKING)
        right += WORDS * (3 if ELEMENT.bits == 6 else 1)
        lefts += BLOCK_K if tl.float32 == DTYPE and not IN_PLANES else WORDS

    return scaled_by_row(tl.trans(sums) if SWAPPED else sums, weight, row, DECODING)


@triton.jit
def scaled_by_row(sums: tl.tensor, weight: Weight, row: tl.tensor, DECODING: tl.constexpr) -> tl.tensor:
    """Sums, with a column for each `row` of the weight, times the scales that do not change along K."""
    if DECODING.block < 0:
        sums *= tl.load(weight.block_scales + row).to(tl.float32)[None, :]
    return sums * (tl.load(weight.scale + row)[None, :] if DECODING.scale_by_row else tl.load(weight.scale))
