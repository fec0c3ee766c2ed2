"""All that a chunk can work out without the state: T, and from it what the scans multiply by."""

import triton
import triton.language as tl

from tilewright._kernels.delta.gpu import inverse_length
from tilewright._ops.gated_delta.gpu_chunks import decay_between, decays_of, dot, dot_split, split
from tilewright._ops.gated_delta.gpu_places import (
    COARSE,
    DECAY,
    FINE,
    KEY_FACTOR,
    OF_KEYS,
    OF_QUERIES,
    QUERY_FACTOR,
    WRITE_FACTOR,
    factors_of,
    hold,
    load,
    load_slice,
    locate_chunk,
    scalars_of,
    scratch_rows,
    square_of,
    store,
    undisguised,
)


@triton.jit
def _invert(lower: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(I + lower)⁻¹ for a strictly lower triangle: rounded to DTYPE, and what that left over.

    The inverses of the diagonal blocks double in size at each step, which is as stable as substitution. A series in
    powers of `lower` is not: for equal keys its terms reach 10^17.
    """
    CHUNK: tl.constexpr = lower.shape[0]
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    high, low = split(-lower, DTYPE)
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, -lower, 0.0)).to(DTYPE)
    for level in tl.static_range(1, 6):
        if 1 << level < CHUNK:
            joined = dot(dot(inverse, high).to(DTYPE), inverse)
            inverse += tl.where((row >> level) ^ 1 == column >> level, joined, 0.0).to(DTYPE)
    if DTYPE.is_fp32():
        return inverse, tl.zeros_like(inverse)
    else:  # a step of Newton's method finds what rounding lost
        residual = dot(inverse, low, dot(inverse, high, tl.where(row == column, 1.0, 0.0) - inverse.to(tl.float32)))
        return inverse, dot(residual.to(DTYPE), inverse)


@triton.jit
def _diagonal(x: tl.tensor) -> tl.tensor:
    token = tl.arange(0, x.shape[0])
    return tl.sum(tl.where(token[:, None] == token[None, :], x, 0.0), 1)


@triton.jit(do_not_specialize_on_alignment=["g", "beta"])
def tw_gated_delta_solve(
    q: tl.tuple,
    k: tl.tuple,
    g: tl.tensor,
    beta: tl.tensor,
    bounds: tl.tensor,
    scores: tl.tensor,
    writes: tl.tensor,
    factors: tl.tensor,
    inverses: tl.tuple,
    scale: tl.tensor,
    disguised: tl.tuple,
    SIZES: tl.constexpr,
) -> None:
    """Writes the scores P T β and the writes (T β)ᵀ D[-1] k, with which the forward needs no U.

    For the backward, `inverses` gets T. It needs the gradient of β R, so there β is in the keys' factor instead.
    """
    CHUNK: tl.constexpr = SIZES.chunk
    DTYPE: tl.constexpr = scores.dtype.element_ty
    call = undisguised(disguised)
    at = locate_chunk(call, bounds, call.heads, CHUNK)
    if at.left <= 0:
        return
    held_keys, held_queries = hold(k, at, SIZES), hold(q, at, SIZES)
    strength = load(scalars_of(beta, at, CHUNK)).to(tl.float32)
    decays = decays_of(load(scalars_of(g, at, CHUNK)).to(tl.float32))
    lower = tl.zeros((CHUNK, CHUNK), tl.float32)
    seen, squares = lower, lower
    for first in range(0, SIZES.key_width, SIZES.slice):
        keys, queries = load_slice(k, held_keys, at, first, SIZES), load_slice(q, held_queries, at, first, SIZES)
        squares, lower, seen = dot(queries, queries.T, squares), dot(keys, keys.T, lower), dot(queries, keys.T, seen)
    of_keys = tl.where(call.normalize, inverse_length(_diagonal(lower)), 1.0)
    of_queries = tl.where(call.normalize, inverse_length(_diagonal(squares)), 1.0) * scale
    key_factor, write_factor = decays.since_start * of_keys, decays.until_end * of_keys
    if inverses is not None:
        key_factor *= strength
        store(factors_of(factors, OF_QUERIES, at, CHUNK), of_queries)
        store(factors_of(factors, OF_KEYS, at, CHUNK), of_keys)
        store(factors_of(factors, WRITE_FACTOR, at, CHUNK), write_factor)
        store(factors_of(factors, COARSE, at, CHUNK), decays.coarse)
        store(factors_of(factors, FINE, at, CHUNK), decays.fine)
    store(factors_of(factors, QUERY_FACTOR, at, CHUNK), decays.since_start * of_queries)
    store(factors_of(factors, KEY_FACTOR, at, CHUNK), key_factor)
    store(factors_of(factors, DECAY, at, CHUNK), decays.since_start)

    later, earlier = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    between = decay_between(decays.coarse, decays.fine, 0) * of_keys[None, :]
    lower = tl.where(later > earlier, lower * between * (strength * of_keys)[:, None], 0.0)
    seen = split(tl.where(later >= earlier, seen * between * of_queries[:, None], 0.0), DTYPE)
    high, rest = _invert(lower, DTYPE)
    low = rest.to(DTYPE)
    mixed = dot_split(seen, high, None if DTYPE.is_fp32() else dot(seen[0], low))
    inverse = (high.to(tl.float32) + rest) * write_factor[:, None]
    if inverses is None:
        mixed, inverse = mixed * strength[None, :], inverse * strength[None, :]
    else:
        store(square_of(inverses[0], at, CHUNK), high)
        store(square_of(inverses[1], at, CHUNK), low)
    store(square_of(scores, at, CHUNK), mixed)

    high, low = split(inverse, DTYPE)
    for first in range(0, SIZES.key_width, SIZES.slice):
        keys = load_slice(k, held_keys, at, first, SIZES)
        written = dot(keys.T, high, None if DTYPE.is_fp32() else dot(keys.T, low))
        store(scratch_rows(writes, at, first, SIZES.key_width, CHUNK, SIZES.slice), written.to(DTYPE).T)
