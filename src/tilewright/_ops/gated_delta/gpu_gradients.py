"""The inputs' gradients. Once the states and their gradients are known, each chunk stands alone."""

import triton
import triton.language as tl

from tilewright._kernels.delta.gpu import inverse_length
from tilewright._ops.gated_delta.gpu_chunks import (
    decay_between,
    dot,
    dot_split,
    inner,
    scale_rows,
    split,
)
from tilewright._ops.gated_delta.gpu_places import (
    COARSE,
    DECAY,
    FINE,
    GAIN,
    KEY_FACTOR,
    OF_KEYS,
    OF_QUERIES,
    QUERY_FACTOR,
    WRITE_FACTOR,
    Span,
    entering,
    factor_at,
    factors_of,
    hold,
    key_rows,
    leaving,
    load,
    load_slice,
    locate_chunk,
    scalars_of,
    scratch_rows,
    square_of,
    state_of,
    state_slice,
    store,
    undisguised,
    value_rows,
    whole_decay,
    with_head,
)


@triton.jit
def _products(
    a: tl.tuple, held_a: tl.tensor, b: tl.tuple, held_b: tl.tensor, at: Span, SIZES: tl.constexpr
) -> tl.tensor:
    CHUNK: tl.constexpr = SIZES.chunk
    sums = tl.zeros((CHUNK, CHUNK), tl.float32)
    for first in range(0, SIZES.key_width, SIZES.slice):
        sums = dot(load_slice(a, held_a, at, first, SIZES), load_slice(b, held_b, at, first, SIZES).T, sums)
    return sums


@triton.jit(do_not_specialize_on_alignment=["beta"])
def tw_gated_delta_value_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    beta: tl.tensor,
    bounds: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dresiduals: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tuple,
    dv: tl.tuple,
    dg: tl.tensor,
    dbeta: tl.tensor,
    updates: tl.tensor,
    dscores: tl.tensor,
    dlower: tl.tensor,
    disguised: tl.tuple,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradients of v, g and β, for one value head.

    For the keys' kernel it leaves D[-1] U in `updates`, and the gradients of k qᵀ and k kᵀ, the earlier token first.
    """
    CHUNK: tl.constexpr = SIZES.chunk
    SLICE: tl.constexpr = SIZES.slice
    DTYPE: tl.constexpr = states.dtype.element_ty
    call = undisguised(disguised)
    at = locate_chunk(call, bounds, call.heads, CHUNK)
    if at.left <= 0:
        return
    held_keys, held_queries = hold(k, at, SIZES), hold(q, at, SIZES)
    inverse = load(square_of(inverses[0], at, CHUNK)), load(square_of(inverses[1], at, CHUNK))
    strength = load(scalars_of(beta, at, CHUNK)).to(tl.float32)
    of_keys, query_factor = (
        load(factors_of(factors, OF_KEYS, at, CHUNK)),
        load(factors_of(factors, QUERY_FACTOR, at, CHUNK)),
    )
    key_factor = load(factors_of(factors, DECAY, at, CHUNK)) * of_keys
    write_factor = load(factors_of(factors, WRITE_FACTOR, at, CHUNK))

    with_dout, with_dresidual = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    dstrength, carried = tl.zeros((CHUNK,), tl.float32), tl.zeros((SLICE,), tl.float32)
    reads, writes = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    for column in tl.range(0, SIZES.width, COLUMNS, num_stages=STAGES):
        known = tl.zeros((CHUNK, COLUMNS), tl.float32)
        asked, dupdate = known, known
        for first in range(0, SIZES.key_width, SLICE):
            keys = load_slice(k, held_keys, at, first, SIZES)
            state = load(state_slice(states, entering(at, CHUNK), at, first, column, SIZES, SLICE, COLUMNS))
            dstate = load(state_slice(dstates, leaving(at, CHUNK), at, first, column, SIZES, SLICE, COLUMNS))
            carried += inner(state, dstate, NARROW=DTYPE.is_fp32())
            known, dupdate = dot(keys, state, known), dot(keys, dstate, dupdate)
            asked = dot(load_slice(q, held_queries, at, first, SIZES), state, asked)
        grads = load(value_rows(dout, at, column, SIZES, COLUMNS))
        dresidual = load(scratch_rows(dresiduals, at, column, SIZES.width, CHUNK, COLUMNS))
        dvalues = dresidual.to(tl.float32) * strength[:, None]
        store(value_rows(dv, at, column, SIZES, COLUMNS), dvalues)
        known *= key_factor[:, None]
        residual = load(value_rows(v, at, column, SIZES, COLUMNS)).to(tl.float32) - known
        dstrength += inner(residual, dresidual, NARROW=DTYPE.is_fp32())
        reads += tl.sum(asked * query_factor[:, None] * grads.to(tl.float32) - known * dvalues, 1)
        update = dot_split(inverse, scale_rows(residual, strength, DTYPE))
        decayed = update * write_factor[:, None]
        store(scratch_rows(updates, at, column, SIZES.width, CHUNK, COLUMNS), decayed)
        writes += inner(dupdate, decayed, NARROW=DTYPE.is_fp32())
        parts = split(update, DTYPE)
        with_dout = dot_split(parts, grads.T, with_dout)
        with_dresidual = dot_split(parts, dresidual.T, with_dresidual)

    token = tl.arange(0, CHUNK)
    earlier, later = token[:, None], token[None, :]
    coarse, fine = load(factors_of(factors, COARSE, at, CHUNK)), load(factors_of(factors, FINE, at, CHUNK))
    between = tl.where((earlier <= later) & (later < at.left), decay_between(coarse, fine, 1), 0.0) * of_keys[:, None]
    with_dout *= between * load(factors_of(factors, OF_QUERIES, at, CHUNK))[None, :]
    if not DTYPE.is_fp16():
        store(square_of(dscores, at, CHUNK), with_dout)
    with_dresidual = tl.where(earlier < later, with_dresidual * between * -of_keys[None, :], 0.0)
    with_keys = with_dresidual * strength[None, :]
    if DTYPE.is_fp16():  # each holds two rows' inverse lengths, so it may pass the range where dq and dk do not
        gain = 2.0**15 / tl.maximum(tl.max(tl.maximum(tl.abs(with_dout), tl.abs(with_keys))), 2.0**-40)
        store(factors_of(factors, GAIN, at, CHUNK), gain)
        store(square_of(dscores, at, CHUNK), with_dout * gain)
        with_keys *= gain
    store(square_of(dlower, at, CHUNK), with_keys)
    through_keys = with_dresidual * _products(k, held_keys, k, held_keys, at, SIZES)
    store(scalars_of(dbeta, at, CHUNK), dstrength + tl.sum(through_keys, 0))

    # A token's decay acts on every pair that it lies between. The diagonal is left out, not added and taken away:
    # under strong decay it is all that is not tiny.
    pairs = tl.where(earlier < later, with_dout * _products(k, held_keys, q, held_queries, at, SIZES), 0.0)
    pairs += through_keys * strength[None, :]
    writes = tl.where(token < tl.minimum(at.left, CHUNK) - 1, writes, 0.0)
    from_later = tl.cumsum(reads + tl.sum(pairs, 0) - tl.sum(pairs, 1), 0, reverse=True)
    through_state = tl.sum(carried) * whole_decay(factors, at, CHUNK)
    store(scalars_of(dg, at, CHUNK), from_later + (tl.cumsum(writes, 0) - writes) + through_state)


@triton.jit
def _through_norm(grad: tl.tensor, x: tl.tensor, normalize: tl.tensor) -> tl.tensor:
    """From the gradient of x with its length held fixed."""
    if normalize:
        factor = inverse_length(inner(x, x))
        grad -= x.to(tl.float32) * (inner(grad, x) * factor * factor)[:, None]
    return grad


@triton.jit
def tw_gated_delta_key_gradients(
    q: tl.tuple,
    k: tl.tuple,
    dout: tl.tuple,
    bounds: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dresiduals: tl.tensor,
    updates: tl.tensor,
    dscores: tl.tensor,
    dlower: tl.tensor,
    factors: tl.tensor,
    dq: tl.tuple,
    dk: tl.tuple,
    disguised: tl.tuple,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradients of q and k, for one key head: sums over the value heads that share it."""
    CHUNK: tl.constexpr = SIZES.chunk
    KEYS: tl.constexpr = SIZES.keys
    BLOCKS: tl.constexpr = (SIZES.width + COLUMNS - 1) // COLUMNS
    call = undisguised(disguised)
    chunk = locate_chunk(call, bounds, call.heads // call.group, CHUNK)
    if chunk.left <= 0:
        return
    first = with_head(chunk, chunk.head * call.group)

    dqueries, dkeys = tl.zeros((CHUNK, KEYS), tl.float32), tl.zeros((CHUNK, KEYS), tl.float32)
    for step in tl.range(0, call.group * BLOCKS, num_stages=STAGES):
        at, column = with_head(first, first.head + step // BLOCKS), step % BLOCKS * COLUMNS
        state = load(state_of(states, entering(at, CHUNK), at, column, SIZES, COLUMNS))
        grads = load(value_rows(dout, at, column, SIZES, COLUMNS))
        query_factor = load(factors_of(factors, QUERY_FACTOR, at, CHUNK))
        dqueries = dot(scale_rows(grads, query_factor, state.dtype), state.T, dqueries)
        dresidual = load(scratch_rows(dresiduals, at, column, SIZES.width, CHUNK, COLUMNS))
        key_factor = load(factors_of(factors, KEY_FACTOR, at, CHUNK))
        dkeys = dot(scale_rows(dresidual, -key_factor, state.dtype), state.T, dkeys)
        update = load(scratch_rows(updates, at, column, SIZES.width, CHUNK, COLUMNS))
        dstate = load(state_of(dstates, leaving(at, CHUNK), at, column, SIZES, COLUMNS))
        dkeys = dot(update, dstate.T, dkeys)

    keys, queries = load(key_rows(k, first, SIZES)), load(key_rows(q, first, SIZES))
    for member in tl.range(0, call.group, num_stages=1):
        at = with_head(first, first.head + member)
        with_queries, with_keys = load(square_of(dscores, at, CHUNK)), load(square_of(dlower, at, CHUNK))
        if keys.dtype.is_fp16():
            gain = factor_at(factors, GAIN, at, 0)
            dqueries, dkeys = dqueries * gain, dkeys * gain
        dqueries = dot(with_queries.T, keys, dqueries)
        dkeys = dot(with_keys.T, keys, dot(with_keys, keys, dot(with_queries, queries, dkeys)))
        if keys.dtype.is_fp16():
            dqueries, dkeys = dqueries * (1.0 / gain), dkeys * (1.0 / gain)
    dqueries, dkeys = _through_norm(dqueries, queries, call.normalize), _through_norm(dkeys, keys, call.normalize)
    store(key_rows(dq, first, SIZES), dqueries)
    store(key_rows(dk, first, SIZES), dkeys)
