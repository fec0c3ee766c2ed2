"""The state's walk through a sequence's chunks, and its gradient's walk back. A program takes some of its columns."""

import triton
import triton.language as tl

from tilewright._ops.gated_delta.gpu_chunks import (
    dot,
    scale_rows,
)
from tilewright._ops.gated_delta.gpu_places import (
    KEY_FACTOR,
    QUERY_FACTOR,
    chunk_of,
    entering,
    factors_of,
    key_rows,
    leaving,
    load,
    locate_columns,
    scratch_rows,
    square_of,
    state_of,
    store,
    store_last_state,
    undisguised,
    value_rows,
    whole_decay,
)


@triton.jit
def tw_gated_delta_scan(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    initial: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    writes: tl.tensor,
    factors: tl.tensor,
    out: tl.tuple,
    final: tl.tensor,
    states: tl.tensor,
    disguised: tl.tuple,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = SIZES.chunk
    DTYPE: tl.constexpr = scores.dtype.element_ty
    call = undisguised(disguised)
    whole, column = locate_columns(call, bounds, SIZES.width, COLUMNS)
    state = load(state_of(initial, (whole.sequence, call.initial), whole, column, SIZES, COLUMNS))
    decay = whole_decay(factors, whole, CHUNK)
    for index in tl.range(0, tl.cdiv(whole.left, CHUNK), num_stages=STAGES):
        at = chunk_of(whole, index, CHUNK)
        next_decay = whole_decay(factors, chunk_of(whole, index + 1, CHUNK), CHUNK)
        rounded = state.to(DTYPE)
        if states is not None:
            store(state_of(states, entering(at, CHUNK), at, column, SIZES, COLUMNS), rounded)
        keys = load(key_rows(k, at, SIZES))
        values = load(value_rows(v, at, column, SIZES, COLUMNS))
        key_factor = load(factors_of(factors, KEY_FACTOR, at, CHUNK))
        residual = (values.to(tl.float32) - dot(keys, rounded) * key_factor[:, None]).to(DTYPE)
        queries = load(key_rows(q, at, SIZES))
        query_factor = load(factors_of(factors, QUERY_FACTOR, at, CHUNK))
        result = dot(queries, rounded) * query_factor[:, None]
        result = dot(load(square_of(scores, at, CHUNK)), residual, result)
        written = load(scratch_rows(writes, at, 0, SIZES.key_width, CHUNK, SIZES.keys))
        state = dot(written.T, residual, state * decay)
        store(value_rows(out, at, column, SIZES, COLUMNS), result)
        decay = next_decay
    store_last_state(final, call.final, state, bounds, whole, column, SIZES)


@triton.jit
def tw_gated_delta_scan_backward(
    q: tl.tuple,
    k: tl.tuple,
    dout: tl.tuple,
    dfinal: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    writes: tl.tensor,
    factors: tl.tensor,
    dresiduals: tl.tensor,
    dinitial: tl.tensor,
    dstates: tl.tensor,
    disguised: tl.tuple,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """`dresiduals` gets the gradient of β R, and `dstates` that of the state that leaves each chunk."""
    CHUNK: tl.constexpr = SIZES.chunk
    DTYPE: tl.constexpr = dresiduals.dtype.element_ty
    call = undisguised(disguised)
    whole, column = locate_columns(call, bounds, SIZES.width, COLUMNS)
    dstate = load(state_of(dfinal, (whole.sequence, call.final), whole, column, SIZES, COLUMNS))
    chunks = tl.cdiv(whole.left, CHUNK)
    decay = whole_decay(factors, chunk_of(whole, tl.maximum(chunks - 1, 0), CHUNK), CHUNK)
    for done in tl.range(0, chunks, num_stages=STAGES):
        index = chunks - 1 - done
        at = chunk_of(whole, index, CHUNK)
        next_decay = whole_decay(factors, chunk_of(whole, tl.maximum(index - 1, 0), CHUNK), CHUNK)
        rounded = dstate.to(DTYPE)
        store(state_of(dstates, leaving(at, CHUNK), at, column, SIZES, COLUMNS), rounded)
        grads = load(value_rows(dout, at, column, SIZES, COLUMNS))
        dresidual = dot(load(square_of(scores, at, CHUNK)).T, grads)
        written = load(scratch_rows(writes, at, 0, SIZES.key_width, CHUNK, SIZES.keys))
        dresidual = dot(written, rounded, dresidual)
        queries = load(key_rows(q, at, SIZES))
        query_factor = load(factors_of(factors, QUERY_FACTOR, at, CHUNK))
        dstate = dot(queries.T, scale_rows(grads, query_factor, DTYPE), dstate * decay)
        keys = load(key_rows(k, at, SIZES))
        key_factor = load(factors_of(factors, KEY_FACTOR, at, CHUNK))
        dstate = dot(keys.T, scale_rows(dresidual, -key_factor, DTYPE), dstate)
        store(scratch_rows(dresiduals, at, column, SIZES.width, CHUNK, COLUMNS), dresidual)
        decay = next_decay
    store_last_state(dinitial, call.initial, dstate, bounds, whole, column, SIZES)
