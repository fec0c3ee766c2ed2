"""The inputs' gradients. Once the states and their gradients are known, each chunk stands alone."""

import triton
import triton.language as tl

from tilewright._ops.gated_delta.gpu_chunks import (
    decay_between,
    decays_of,
    dot,
    dot_split,
    inner,
    row_factors,
    scale_rows,
    split,
)
from tilewright._ops.gated_delta.gpu_places import (
    KEY_FACTOR,
    QUERY_FACTOR,
    entering,
    factors_of,
    key_rows,
    leaving,
    load,
    locate_chunk,
    scalars_of,
    scratch_rows,
    square_of,
    state_of,
    store,
    undisguised,
    value_rows,
    with_head,
)


@triton.jit(do_not_specialize_on_alignment=["g", "beta"])
def tw_gated_delta_value_gradients(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    dout: tl.tuple,
    g: tl.tensor,
    beta: tl.tensor,
    bounds: tl.tensor,
    states: tl.tensor,
    dstates: tl.tensor,
    dresiduals: tl.tensor,
    inverses: tl.tuple,
    dv: tl.tuple,
    dg: tl.tensor,
    dbeta: tl.tensor,
    updates: tl.tensor,
    dscores: tl.tensor,
    dlower: tl.tensor,
    scale: tl.tensor,
    disguised: tl.tuple,
    SIZES: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The gradients of v, g and β, for one value head.

    For the keys' kernel it leaves D[-1] U in `updates`, and the gradients of k qᵀ and k kᵀ, the earlier token first.
    """
    CHUNK: tl.constexpr = SIZES.chunk
    KEYS: tl.constexpr = SIZES.keys
    DTYPE: tl.constexpr = states.dtype.element_ty
    call = undisguised(disguised)
    at = locate_chunk(call, bounds, call.heads, CHUNK)
    if at.left <= 0:
        return
    keys = load(key_rows(k, at, SIZES))
    queries = load(key_rows(q, at, SIZES))
    inverse = (
        load(square_of(inverses[0], at, CHUNK)),
        load(square_of(inverses[1], at, CHUNK)),
    )
    strength = load(scalars_of(beta, at, CHUNK)).to(tl.float32)
    decays = decays_of(load(scalars_of(g, at, CHUNK)).to(tl.float32))
    of_keys, of_queries = row_factors(keys, call.normalize), row_factors(queries, call.normalize) * scale
    key_factor, write_factor = decays.since_start * of_keys, decays.until_end * of_keys

    with_dout, with_dresidual = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    dstrength, reads, writes = (
        tl.zeros((CHUNK,), tl.float32),
        tl.zeros((CHUNK,), tl.float32),
        tl.zeros((CHUNK,), tl.float32),
    )
    carried = tl.zeros((KEYS,), tl.float32)
    for column in tl.range(0, SIZES.width, COLUMNS, num_stages=STAGES):
        state = load(state_of(states, entering(at, CHUNK), at, column, SIZES, COLUMNS))
        dstate = load(state_of(dstates, leaving(at, CHUNK), at, column, SIZES, COLUMNS))
        values = load(value_rows(v, at, column, SIZES, COLUMNS))
        grads = load(value_rows(dout, at, column, SIZES, COLUMNS))
        dresidual = load(scratch_rows(dresiduals, at, column, SIZES.width, CHUNK, COLUMNS))
        dvalues = dresidual.to(tl.float32) * strength[:, None]
        store(value_rows(dv, at, column, SIZES, COLUMNS), dvalues)
        carried += inner(state, dstate)
        known = dot(keys, state) * key_factor[:, None]
        residual = values.to(tl.float32) - known
        dstrength += inner(residual, dresidual)
        asked = dot(queries, state) * (decays.since_start * of_queries)[:, None]
        reads += tl.sum(asked * grads.to(tl.float32) - known * dvalues, 1)
        update = dot_split(inverse, residual.to(DTYPE))
        decayed = update * write_factor[:, None]
        store(scratch_rows(updates, at, column, SIZES.width, CHUNK, COLUMNS), decayed)
        writes += inner(dot(keys, dstate), decayed)
        parts = split(update, DTYPE)
        with_dout = dot_split(parts, grads.T, with_dout)
        with_dresidual = dot_split(parts, dresidual.T, with_dresidual)

    token = tl.arange(0, CHUNK)
    earlier, later = token[:, None], token[None, :]
    between = decay_between(decays, 1) * of_keys[:, None]
    with_dout = tl.where(earlier <= later, with_dout * between * of_queries[None, :], 0.0)
    store(square_of(dscores, at, CHUNK), with_dout)
    with_dresidual = tl.where(earlier < later, with_dresidual * between * -of_keys[None, :], 0.0)
    store(square_of(dlower, at, CHUNK), with_dresidual * strength[None, :])
    through_keys = with_dresidual * dot(keys, keys.T)
    store(scalars_of(dbeta, at, CHUNK), dstrength + tl.sum(through_keys, 0))

    # A token's decay acts on every pair that it lies between. The diagonal is left out, not added and taken away:
    # under strong decay it is all that is not tiny.
    pairs = tl.where(earlier < later, with_dout * dot(keys, queries.T), 0.0) + through_keys * strength[None, :]
    writes = tl.where(token < tl.minimum(at.left, CHUNK) - 1, writes, 0.0)
    through_state = tl.sum(carried) * tl.sum(tl.where(token == CHUNK - 1, decays.since_start, 0.0))
    from_later = tl.cumsum(reads + tl.sum(pairs, 0) - tl.sum(pairs, 1), 0, reverse=True)
    store(scalars_of(dg, at, CHUNK), from_later + (tl.cumsum(writes, 0) - writes) + through_state)


@triton.jit
def _through_norm(grad: tl.tensor, x: tl.tensor, normalize: tl.tensor) -> tl.tensor:
    """From the gradient of x with its length held fixed."""
    wide, factor = x.to(tl.float32), row_factors(x, normalize)
    return grad - wide * tl.where(normalize, inner(grad, wide) * factor * factor, 0.0)[:, None]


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
        with_queries = load(square_of(dscores, with_head(first, first.head + member), CHUNK))
        with_keys = load(square_of(dlower, with_head(first, first.head + member), CHUNK))
        dqueries = dot(with_queries.T, keys, dqueries)
        dkeys = dot(with_keys.T, keys, dot(with_keys, keys, dot(with_queries, queries, dkeys)))
    dqueries, dkeys = _through_norm(dqueries, queries, call.normalize), _through_norm(dkeys, keys, call.normalize)
    store(key_rows(dq, first, SIZES), dqueries)
    store(key_rows(dk, first, SIZES), dkeys)
