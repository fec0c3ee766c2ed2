"""The state's walk through a sequence's chunks, and its gradient's walk back.

A program holds some of the state's columns in registers, as a tuple of bands of rows. There are several where registers
are few. Then nothing is hoisted from the loop, and no masked access comes between a product's operands and its use.
"""

import triton
import triton.language as tl

from tilewright._ops.gated_delta.gpu_chunks import dot, scale_rows
from tilewright._ops.gated_delta.gpu_places import (
    KEY_FACTOR,
    QUERY_FACTOR,
    Span,
    chunk_of,
    entering,
    factors_of,
    first_key,
    first_scratch,
    leaving,
    load,
    load_band,
    locate_columns,
    scratch_rows,
    square_of,
    state_slice,
    store,
    store_last_state,
    undisguised,
    value_rows,
    whole_decay,
)


@triton.jit
def _first_state(
    given: tl.tensor, exists: tl.tensor, whole: Span, column: tl.tensor, SIZES: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    BAND: tl.constexpr = SIZES.band
    BANDS: tl.constexpr = (SIZES.key_width + SIZES.band - 1) // SIZES.band
    bands = ()
    for i in tl.static_range(BANDS):
        bands += (load(state_slice(given, (whole.sequence, exists), whole, i * BAND, column, SIZES, BAND, COLUMNS)),)
    return bands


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
    BAND: tl.constexpr = SIZES.band
    BANDED: tl.constexpr = SIZES.key_width > SIZES.band
    DTYPE: tl.constexpr = scores.dtype.element_ty
    call = undisguised(disguised)
    whole, column = locate_columns(call, bounds, SIZES.width, COLUMNS)
    state = _first_state(initial, call.initial, whole, column, SIZES, COLUMNS)
    decay = whole_decay(factors, whole, CHUNK)
    for index in tl.range(0, tl.cdiv(whole.left, CHUNK), num_stages=STAGES, disable_licm=BANDED):
        at = chunk_of(whole, index, CHUNK)
        next_decay = whole_decay(factors, chunk_of(whole, index + 1, CHUNK), CHUNK)
        rounded = [band.to(DTYPE) for band in state]
        if states is not None:
            for i in tl.static_range(len(state)):
                store(state_slice(states, entering(at, CHUNK), at, i * BAND, column, SIZES, BAND, COLUMNS), rounded[i])
        key_factor = load(factors_of(factors, KEY_FACTOR, at, CHUNK))
        query_factor = load(factors_of(factors, QUERY_FACTOR, at, CHUNK))
        values, mixed = load(value_rows(v, at, column, SIZES, COLUMNS)), load(square_of(scores, at, CHUNK))
        known = tl.zeros((CHUNK, COLUMNS), tl.float32)
        result = known
        for i in tl.static_range(len(state)):
            known = dot(load_band(first_key(k, at), at, i, SIZES), rounded[i], known)
            result = dot(load_band(first_key(q, at), at, i, SIZES), rounded[i], result)
        residual = (values.to(tl.float32) - known * key_factor[:, None]).to(DTYPE)
        result = dot(mixed, residual, result * query_factor[:, None])
        if BANDED:
            store(value_rows(out, at, column, SIZES, COLUMNS), result)
        bands = ()
        for i in tl.static_range(len(state)):
            written = load_band(first_scratch(writes, at, SIZES.key_width), at, i, SIZES)
            bands += (dot(written.T, residual, state[i] * decay),)
        if not BANDED:  # the next chunk waits only for the state
            store(value_rows(out, at, column, SIZES, COLUMNS), result)
        state, decay = bands, next_decay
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
    BAND: tl.constexpr = SIZES.band
    BANDED: tl.constexpr = SIZES.key_width > SIZES.band
    DTYPE: tl.constexpr = dresiduals.dtype.element_ty
    call = undisguised(disguised)
    whole, column = locate_columns(call, bounds, SIZES.width, COLUMNS)
    dstate = _first_state(dfinal, call.final, whole, column, SIZES, COLUMNS)
    chunks = tl.cdiv(whole.left, CHUNK)
    decay = whole_decay(factors, chunk_of(whole, tl.maximum(chunks - 1, 0), CHUNK), CHUNK)
    for done in tl.range(0, chunks, num_stages=STAGES, disable_licm=BANDED):
        index = chunks - 1 - done
        at = chunk_of(whole, index, CHUNK)
        next_decay = whole_decay(factors, chunk_of(whole, tl.maximum(index - 1, 0), CHUNK), CHUNK)
        rounded = [band.to(DTYPE) for band in dstate]
        for i in tl.static_range(len(dstate)):
            store(state_slice(dstates, leaving(at, CHUNK), at, i * BAND, column, SIZES, BAND, COLUMNS), rounded[i])
        grads = load(value_rows(dout, at, column, SIZES, COLUMNS))
        dresidual = dot(load(square_of(scores, at, CHUNK)).T, grads)
        for i in tl.static_range(len(dstate)):
            written = load_band(first_scratch(writes, at, SIZES.key_width), at, i, SIZES)
            dresidual = dot(written, rounded[i], dresidual)
        dasked = scale_rows(grads, load(factors_of(factors, QUERY_FACTOR, at, CHUNK)), DTYPE)
        dknown = scale_rows(dresidual, -load(factors_of(factors, KEY_FACTOR, at, CHUNK)), DTYPE)
        bands = ()
        for i in tl.static_range(len(dstate)):
            summed = dot(load_band(first_key(q, at), at, i, SIZES).T, dasked, dstate[i] * decay)
            bands += (dot(load_band(first_key(k, at), at, i, SIZES).T, dknown, summed),)
        store(scratch_rows(dresiduals, at, column, SIZES.width, CHUNK, COLUMNS), dresidual)
        dstate, decay = bands, next_decay
    store_last_state(dinitial, call.initial, dstate, bounds, whole, column, SIZES)
