"""Where a program's sequence, chunk and states lie in memory. Tokens are numbered through the whole batch."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright._kernels.sequences.gpu import filler, first_slot, sequence_at

# The rows of `factors`, a float32 (heads, FACTORS, tokens), in the terms of gpu_chunks.py.
FACTORS = tl.constexpr(9)
QUERY_FACTOR, KEY_FACTOR, DECAY = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # of q S and of k S; and γ
# Only for the backward: what normalises and scales q and k, the factor of kᵀ U, and the running sums of g.
OF_QUERIES, OF_KEYS, WRITE_FACTOR, COARSE, FINE = (tl.constexpr(row) for row in range(3, 8))
GAIN = tl.constexpr(8)  # what brought the gradients of a chunk's k qᵀ and k kᵀ into float16's range


class Sizes(NamedTuple):
    """All that the kernels are compiled for, besides their dtypes and tiles."""

    key_width: int
    width: int
    keys: int  # `key_width`, rounded up to a power of 2
    chunk: int
    band: int  # of `keys`, that a product over them takes at a time in the scans
    slice: int  # and elsewhere


class Call(NamedTuple):
    """What a call has at run time. A flag says whether the tensor of its name is real."""

    sequences: Any
    length: Any  # of a row of the batch
    tokens: Any
    heads: Any
    group: Any  # value heads to a key head
    normalize: Any
    initial: Any
    final: Any  # or its gradient, in the backward
    packed: Any

    def disguised(self) -> tuple[int, ...]:
        """Triton compiles apart for 1 and for multiples of 16, and `do_not_specialize` does not reach into a tuple."""
        return tuple([2 * value + 3 for value in self])


@triton.jit
def undisguised(values: tl.tuple) -> Call:
    sequences, length, tokens, heads, group, normalize, initial, final, packed = [(value - 3) >> 1 for value in values]
    return Call(sequences, length, tokens, heads, group, normalize != 0, initial != 0, final != 0, packed != 0)


class Span(NamedTuple):
    """One head of a sequence, from the start of one of its chunks."""

    call: Call
    sequence: tl.tensor
    head: tl.tensor
    start: tl.tensor
    left: tl.tensor  # tokens from the start to the sequence's end
    is_first: tl.tensor


@triton.jit
def whole_sequence(call: Call, bounds: tl.tensor, sequence: tl.tensor, head: tl.tensor) -> Span:
    sequence = sequence.to(tl.int64)
    start = tl.load(bounds + sequence, call.packed, sequence * call.length)
    left = (tl.load(bounds + sequence + 1, call.packed, start + call.length) - start).to(tl.int32)
    return Span(call, sequence, head.to(tl.int64), start, left, left == left)


@triton.jit
def chunk_of(whole: Span, index: tl.tensor, CHUNK: tl.constexpr) -> Span:
    skipped = index * CHUNK
    return Span(whole.call, whole.sequence, whole.head, whole.start + skipped, whole.left - skipped, index == 0)


@triton.jit
def with_head(at: Span, head: tl.tensor) -> Span:
    return Span(at.call, at.sequence, head, at.start, at.left, at.is_first)


@triton.jit
def locate_chunk(call: Call, bounds: tl.tensor, heads: tl.tensor, CHUNK: tl.constexpr) -> Span:
    """In a grid of chunks by `heads`. A slot that packed sequences do not use has no tokens left."""
    slot, chunks = tl.program_id(0) // heads, tl.cdiv(call.length, CHUNK).to(tl.int32)
    sequence, index = slot // tl.maximum(chunks, 1), slot % tl.maximum(chunks, 1)
    if call.packed:
        sequence = sequence_at(bounds, call.sequences, slot, CHUNK)
        index = (slot - first_slot(bounds, sequence, CHUNK)).to(tl.int32)
        index = tl.where(index < 0, chunks, index)
    return chunk_of(whole_sequence(call, bounds, sequence, tl.program_id(0) % heads), index, CHUNK)


@triton.jit
def locate_columns(call: Call, bounds: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[Span, tl.tensor]:
    """In a grid of sequences by heads by blocks of columns: the sequence, and the first column."""
    BLOCKS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    which, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    return whole_sequence(call, bounds, which // call.heads, which % call.heads), block * COLUMNS


# Each place below is pointers and their mask.


@triton.jit
def load(place: tl.tuple) -> tl.tensor:
    pointers, inside = place
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store(place: tl.tuple, value: tl.tensor) -> None:
    pointers, inside = place
    tl.store(pointers, value, inside)


@triton.jit
def _tile(
    first_row: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    row, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = row < rows
    if WIDTH // COLUMNS * COLUMNS != WIDTH:
        inside &= column + columns < WIDTH
    return first_row + column + (row * stride + columns), inside


@triton.jit
def first_row(x: tl.tuple, at: Span, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In a (B, S, H, width) with its three outer strides: the span's first row, and the next one's offset."""
    data, row_stride, token_stride, head_stride = x
    row = tl.where(at.call.packed, 0, at.sequence)
    return data + row * row_stride + (at.start - row * at.call.length) * token_stride + head * head_stride, token_stride


@triton.jit
def first_key(x: tl.tuple, at: Span) -> tuple[tl.tensor, tl.tensor]:
    return first_row(x, at, (at.head.to(tl.int32) // at.call.group).to(tl.int64))


@triton.jit
def first_scratch(x: tl.tensor, at: Span, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """In a contiguous (heads, tokens, WIDTH)."""
    return x + (at.head * at.call.tokens + at.start) * WIDTH, WIDTH


@triton.jit
def load_band(rows: tl.tuple, at: Span, INDEX: tl.constexpr, SIZES: tl.constexpr) -> tl.tensor:
    """Of a chunk of keys, or the like, whose rows past the end will be multiplied by zero.

    Among several bands those repeat the last row. On AMD a mask is a branch, past which every band would stay live.
    """
    first, stride = rows
    if SIZES.key_width > SIZES.band and SIZES.key_width % SIZES.band == 0:
        row = tl.minimum(tl.arange(0, SIZES.chunk), at.left - 1)[:, None]
        return tl.load(first + INDEX * SIZES.band + (row * stride + tl.arange(0, SIZES.band)[None, :]))
    else:
        return load(_tile(first, stride, at.left, INDEX * SIZES.band, SIZES.key_width, SIZES.chunk, SIZES.band))


@triton.jit
def key_slice(x: tl.tuple, at: Span, column: tl.tensor, SIZES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """A chunk of q or k, or of their gradients."""
    first, stride = first_key(x, at)
    return _tile(first, stride, at.left, column, SIZES.key_width, SIZES.chunk, COLUMNS)


@triton.jit
def key_rows(x: tl.tuple, at: Span, SIZES: tl.constexpr) -> tl.tuple:
    return key_slice(x, at, 0, SIZES, SIZES.keys)


@triton.jit
def hold(x: tl.tuple, at: Span, SIZES: tl.constexpr) -> tl.tensor:
    """For `load_slice`: a chunk of q or k, if it is a single slice and so can be read once."""
    return load(key_rows(x, at, SIZES)) if SIZES.slice == SIZES.keys else 0


@triton.jit
def load_slice(x: tl.tuple, held: tl.tensor, at: Span, column: tl.tensor, SIZES: tl.constexpr) -> tl.tensor:
    return held if SIZES.slice == SIZES.keys else load(key_slice(x, at, column, SIZES, SIZES.slice))


@triton.jit
def value_rows(x: tl.tuple, at: Span, column: tl.tensor, SIZES: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    first, stride = first_row(x, at, at.head)
    return _tile(first, stride, at.left, column, SIZES.width, SIZES.chunk, COLUMNS)


@triton.jit
def scratch_rows(
    x: tl.tensor, at: Span, column: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    return _tile(first_scratch(x, at, WIDTH)[0], WIDTH, at.left, column, WIDTH, CHUNK, COLUMNS)


@triton.jit
def square_of(x: tl.tensor, at: Span, CHUNK: tl.constexpr) -> tl.tuple:
    """A matrix of a chunk's tokens by its tokens."""
    return scratch_rows(x, at, 0, CHUNK, CHUNK, CHUNK)


@triton.jit
def scalars_of(x: tl.tensor, at: Span, CHUNK: tl.constexpr) -> tl.tuple:
    """A chunk of a (tokens, heads), as g is."""
    token = tl.arange(0, CHUNK)
    return x + (at.start * at.call.heads + at.head) + token * at.call.heads, token < at.left


@triton.jit
def factors_of(factors: tl.tensor, WHICH: tl.constexpr, at: Span, CHUNK: tl.constexpr) -> tl.tuple:
    token = tl.arange(0, CHUNK)
    return factors + ((at.head * FACTORS + WHICH) * at.call.tokens + at.start) + token, token < at.left


@triton.jit
def factor_at(factors: tl.tensor, WHICH: tl.constexpr, at: Span, token: tl.tensor) -> tl.tensor:
    return tl.load(factors + (at.head * FACTORS + WHICH) * at.call.tokens + (at.start + token), at.left > 0, 0.0)


@triton.jit
def whole_decay(factors: tl.tensor, at: Span, CHUNK: tl.constexpr) -> tl.tensor:
    return factor_at(factors, DECAY, at, tl.minimum(at.left, CHUNK) - 1)


@triton.jit
def state_slice(
    states: tl.tensor,
    slot: tl.tuple,
    at: Span,
    row: tl.tensor,
    column: tl.tensor,
    SIZES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """`slot` is a number, and whether that state exists."""
    number, exists = slot
    first = states + ((number * at.call.heads + at.head) * SIZES.key_width + row) * SIZES.width
    return _tile(first, SIZES.width, tl.where(exists, SIZES.key_width - row, 0), column, SIZES.width, ROWS, COLUMNS)


@triton.jit
def state_of(
    states: tl.tensor, slot: tl.tuple, at: Span, column: tl.tensor, SIZES: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    return state_slice(states, slot, at, 0, column, SIZES, SIZES.keys, COLUMNS)


@triton.jit
def entering(at: Span, CHUNK: tl.constexpr) -> tl.tuple:
    """The slot of the state that enters a chunk.

    States within sequences lie a chunk apart or more, so their places number them. Those at the sequences' ends follow
    if the call has them, and are otherwise zero: many short sequences then take no room.
    """
    number = tl.where(at.is_first, (at.call.tokens - 1) // CHUNK + at.sequence, at.start // CHUNK - 1)
    return number, at.call.initial | (at.is_first == 0)


@triton.jit
def leaving(at: Span, CHUNK: tl.constexpr) -> tl.tuple:
    number = tl.where(at.left <= CHUNK, (at.call.tokens - 1) // CHUNK + at.sequence, at.start // CHUNK)
    return number, at.call.final | (at.left > CHUNK)


@triton.jit
def store_last_state(
    result: tl.tensor,
    wanted: tl.tensor,
    bands: tl.tuple,
    bounds: tl.tensor,
    whole: Span,
    column: tl.tensor,
    SIZES: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = bands[0].shape[0]
    COLUMNS: tl.constexpr = bands[0].shape[1]
    if wanted:
        spoiler = filler(bounds, whole.call.sequences) if whole.call.packed else 0.0
        for i in tl.static_range(len(bands)):
            place = state_slice(result, (whole.sequence, wanted), whole, i * ROWS, column, SIZES, ROWS, COLUMNS)
            store(place, bands[i] + spoiler)
