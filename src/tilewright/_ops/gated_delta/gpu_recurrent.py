"""The rule token by token, for decoding: the state is read once and written once."""

import triton
import triton.language as tl

from tilewright._kernels.delta.gpu import advance, inverse_length
from tilewright._ops.gated_delta.gpu_places import (
    Span,
    chunk_of,
    first_row,
    load,
    locate_columns,
    state_of,
    store,
    store_last_state,
    undisguised,
)


@triton.jit
def _row(x: tl.tuple, at: Span, head: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    first, _ = first_row(x, at, head)
    return first + columns, columns < WIDTH


@triton.jit(do_not_specialize_on_alignment=["g", "beta"])
def tw_gated_delta_recurrent(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    g: tl.tensor,
    beta: tl.tensor,
    initial: tl.tensor,
    bounds: tl.tensor,
    out: tl.tuple,
    final: tl.tensor,
    scale: tl.tensor,
    disguised: tl.tuple,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    call = undisguised(disguised)
    whole, column = locate_columns(call, bounds, SIZES.width, COLUMNS)
    key_head, rows, columns = whole.head // call.group, tl.arange(0, SIZES.keys), column + tl.arange(0, COLUMNS)
    state = load(state_of(initial, (whole.sequence, call.initial), whole, column, SIZES, COLUMNS))
    for token in tl.range(0, whole.left, num_stages=STAGES):
        at = chunk_of(whole, token, 1)
        query = load(_row(q, at, key_head, rows, SIZES.key_width)).to(tl.float32)
        key = load(_row(k, at, key_head, rows, SIZES.key_width)).to(tl.float32)
        value = load(_row(v, at, at.head, columns, SIZES.width)).to(tl.float32)
        scalar = at.start * call.heads + at.head
        decay, strength = tl.load(g + scalar).to(tl.float32), tl.load(beta + scalar).to(tl.float32)
        query *= tl.where(call.normalize, inverse_length(tl.sum(query * query)), 1.0) * scale
        key *= tl.where(call.normalize, inverse_length(tl.sum(key * key)), 1.0)
        state, result = advance(state, query, key, value, decay, strength)
        store(_row(out, at, at.head, columns, SIZES.width), result)
    store_last_state(final, call.final, (state,), bounds, whole, column, SIZES)
