"""The gated delta rule on a GPU: which kernels run, and on what layouts. gpu_chunks.py has the mathematics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.gpu.launch import launcher
from tilewright._kernels.sequences.gpu import count_slots, fill_outside, safe_bounds
from tilewright._ops.gated_delta import gpu_tiles
from tilewright._ops.gated_delta.gpu_gradients import tw_gated_delta_key_gradients, tw_gated_delta_value_gradients
from tilewright._ops.gated_delta.gpu_padding import Rooms, Strided, padded, strided
from tilewright._ops.gated_delta.gpu_places import FACTORS, Call
from tilewright._ops.gated_delta.gpu_recurrent import tw_gated_delta_recurrent
from tilewright._ops.gated_delta.gpu_scan import tw_gated_delta_scan, tw_gated_delta_scan_backward
from tilewright._ops.gated_delta.gpu_solve import tw_gated_delta_solve
from tilewright._ops.gated_delta.gpu_tiles import Tile
from tilewright._ops.gated_delta.primitives import chunk_length, new_states, padded_width
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.targets import target_of

_RECURRENT_TOKENS = 4  # a sequence, up to which chunks do not pay


class _Solved(NamedTuple):
    scores: Tensor
    writes: Tensor
    factors: Tensor


class _Problem:
    """One call's sizes, and its launches."""

    def __init__(
        self, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, initial: bool, final: bool, normalize: bool
    ) -> None:
        batch, length, heads, width = v.shape
        self._like, self._target = v, target_of(v)
        widths = padded_width(k.shape[3]), padded_width(width)
        self.sizes = gpu_tiles.sizes_for(self._target, *widths, chunk_length(k), v.itemsize)
        if cu_seqlens is None:
            sequences, self.bounds = batch, v.new_empty(1, dtype=torch.int64)
            self._chunks = batch * ceil_div(length, self.sizes.chunk)
        else:
            sequences, self.bounds = len(cu_seqlens) - 1, safe_bounds("gated_delta_rule", cu_seqlens, length)
            self._chunks = count_slots(length, sequences, self.sizes.chunk) if sequences else 0
        group, packed = heads // max(k.shape[2], 1), cu_seqlens is not None
        self.call = Call(sequences, length, batch * length, heads, group, normalize, initial, final, packed)
        self.tiles = gpu_tiles.tiles_for(self._target, self.sizes, v.itemsize)
        self.is_crowded = sequences * heads * ceil_div(width, self.tiles.scan.columns) >= 4 * self._target.cores
        self.rooms = Rooms()

    def scratch(self, width: int) -> Tensor:
        return self._like.new_empty(self.call.heads, self.call.tokens, width)

    def given(self, state: Tensor | None) -> Tensor:
        """A kernel gets some address for a state that the call lacks, so that it is compiled only once."""
        if state is None:
            return self._like.new_empty(1, dtype=torch.float32)
        return padded(state, self.sizes.key_width, self.sizes.width)

    def wanted(self, state: Tensor | None) -> Tensor:
        return self.given(None) if state is None else self.rooms.of_state(state, self.sizes.key_width, self.sizes.width)

    def by_sequence(self, kernel: Any, tile: Tile, *arguments: Any) -> None:
        programs = self.call.sequences * self.call.heads * ceil_div(self.sizes.width, tile.columns)
        self._launch(kernel, programs, tile.threads, arguments, COLUMNS=tile.columns, STAGES=tile.stages)

    def by_chunk(self, kernel: Any, tile: Tile, heads: int, *arguments: Any) -> None:
        self._launch(kernel, self._chunks * heads, tile.threads, arguments, COLUMNS=tile.columns, STAGES=tile.stages)

    def solve(self, q: Strided, k: Strided, g: Tensor, beta: Tensor, inverses: Any, scale: float) -> _Solved:
        factors = self._like.new_empty(self.call.heads, FACTORS.value, self.call.tokens, dtype=torch.float32)
        solved = _Solved(self.scratch(self.sizes.chunk), self.scratch(self.sizes.key_width), factors)
        arguments = q, k, g, beta, self.bounds, *solved, inverses, scale
        limit = {"maxnreg": self.tiles.solve_registers} if self.tiles.solve_registers else {}
        self._launch(tw_gated_delta_solve, self._chunks * self.call.heads, self.tiles.solve_threads, arguments, **limit)
        return solved

    def finish(self, *by_token: Tensor) -> None:
        self.rooms.copy_back()
        if self.call.packed:
            fill_outside(self.bounds, *by_token)

    def _launch(self, kernel: Any, programs: int, threads: int, arguments: tuple[Any, ...], **constants: int) -> None:
        launch = launcher(kernel, SIZES=self.sizes, **constants, num_warps=self._target.warps(threads), num_stages=1)
        launch((programs,), *arguments, self.call.disguised())


def gated_delta_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    out: Tensor,
    final: Tensor | None,
    states: Tensor | None,
    scale: float,
    normalize: bool,
) -> None:
    problem = _Problem(k, v, cu_seqlens, initial is not None, final is not None, normalize)
    sizes, tiles, bounds = problem.sizes, problem.tiles, problem.bounds
    queries, keys, values = strided(q, sizes.key_width), strided(k, sizes.key_width), strided(v, sizes.width)
    first, results = problem.given(initial), (problem.rooms.of_rows(out, sizes.width), problem.wanted(final))
    if states is None and problem.call.tokens <= _RECURRENT_TOKENS * problem.call.sequences:
        inputs = queries, keys, values, g, beta, first, bounds
        problem.by_sequence(tw_gated_delta_recurrent, tiles.recurrent, *inputs, *results, scale)
    else:
        solved = problem.solve(queries, keys, g, beta, None, scale)
        problem.by_sequence(
            tw_gated_delta_scan, tiles.scan, queries, keys, values, first, bounds, *solved, *results, states
        )
    problem.finish(out)


def gated_delta_backward(
    dout: Tensor,
    dfinal: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    states: Tensor | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    dg: Tensor,
    dbeta: Tensor,
    dinitial: Tensor | None,
    scale: float,
    normalize: bool,
) -> None:
    problem = _Problem(k, v, cu_seqlens, initial is not None, dfinal is not None, normalize)
    sizes, tiles, bounds, rooms = problem.sizes, problem.tiles, problem.bounds, problem.rooms
    queries, keys = strided(q, sizes.key_width), strided(k, sizes.key_width)
    values, grads = strided(v, sizes.width), strided(dout, sizes.width)
    if states is None:  # the forward was traced or exported on inputs that needed no gradient
        states = new_states(k, v, problem.call.sequences * problem.call.initial)
        gated_delta_forward(q, k, v, g, beta, initial, cu_seqlens, dv, None, states, scale, normalize)

    inverses = problem.scratch(sizes.chunk), problem.scratch(sizes.chunk)
    solved = problem.solve(queries, keys, g, beta, inverses, scale)
    dresiduals, dstates = problem.scratch(sizes.width), new_states(k, v, problem.call.sequences * problem.call.final)
    inputs: tuple[Any, ...] = queries, keys, grads, problem.given(dfinal), bounds, *solved
    tile = tiles.crowded_scan if problem.is_crowded else tiles.scan
    problem.by_sequence(tw_gated_delta_scan_backward, tile, *inputs, dresiduals, problem.wanted(dinitial), dstates)

    scanned = bounds, states, dstates, dresiduals
    for_keys = problem.scratch(sizes.width), solved.scores, problem.scratch(sizes.chunk)  # the scores are spent
    inputs = queries, keys, values, grads, beta, *scanned, solved.factors, inverses
    results: tuple[Any, ...] = rooms.of_rows(dv, sizes.width), dg, dbeta, *for_keys
    problem.by_chunk(tw_gated_delta_value_gradients, tiles.values, v.shape[2], *inputs, *results)
    inputs = queries, keys, grads, *scanned, *for_keys, solved.factors
    results = rooms.of_rows(dq, sizes.key_width), rooms.of_rows(dk, sizes.key_width)
    problem.by_chunk(tw_gated_delta_key_gradients, tiles.keys, k.shape[2], *inputs, *results)
    problem.finish(dq, dk, dv, dg, dbeta)
