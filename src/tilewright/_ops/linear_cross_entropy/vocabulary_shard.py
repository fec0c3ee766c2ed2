"""The linear loss on one rank's share of the vocabulary, through the ordinary row kernels.

With a_c the weight that the target puts on class c, a rank measures Σ a_c (logsumexp - z_c) and Σ a_c over its own
classes, against its own logsumexp. Those two and the logsumexp's two halves are all that the ranks exchange.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright._kernels.cross_entropy import (
    Formula,
    Statistics,
    Targets,
    kernel_targets,
    new_losses,
    new_statistics,
    write_gradients,
    write_losses,
)
from tilewright._ops.linear_cross_entropy.chunks import Head, float16_grad_scale, sweep, target_mass, wanted_gradients
from tilewright._runtime import boundary
from tilewright._runtime.primitive import backward_once
from tilewright._runtime.sharding import arrived

_OP = "linear_cross_entropy"
_IGNORED = -1


class VocabularyShard:
    """One call's targets as the rank that holds the classes `own` sees them, and each token's loss once measured."""

    def __init__(
        self, kernels: Any, group: Any, own: slice, classes: int, target: Tensor, weight: Any, formula: Formula
    ) -> None:
        self.kernels, self._group, self._classes, self._formula = kernels, group, classes, formula
        index: Any
        index, _, weight = kernel_targets(_OP, kernels, arrived(target), arrived(weight), classes, formula.ignore_index)
        self._valid = index != formula.ignore_index
        self._owned = self._valid & (index >= own.start) & (index < own.stop)
        # The kernels need a class for every row that counts, so another rank's target stands at our first class.
        self._index = torch.where(self._valid, torch.where(self._owned, index - own.start, 0), _IGNORED)
        self._weight = weight if weight is None else weight[own].clone()
        self._hard_weight = self._owned * (1 - formula.smoothing)
        inside = index.clamp(0, classes - 1)
        self._hard_weight = self._hard_weight.float() if weight is None else self._hard_weight * weight[inside]
        self._out_of_range = inside != index  # unchecked on a GPU, where it gives NaN
        self._all_weights = weight
        self.losses, self._statistics = new_losses(index, len(index)), new_statistics(index, len(index))

    def grad_scale(self, head: Head, incoming: Tensor | None) -> Tensor | None:
        """As `float16_grad_scale`. Another rank may hold the largest logit, so a z-loss takes the ranks' smallest."""
        grad_scale = float16_grad_scale(head, self._formula, incoming, target_mass(head.dtype, None, self._all_weights))
        if grad_scale is not None and self._formula.z_loss:
            dist.all_reduce(grad_scale, dist.ReduceOp.MIN, self._group)
        return grad_scale

    def measure(self, logits: Tensor, chunk: slice) -> None:
        """Finds these tokens' losses and statistics over the whole vocabulary, in one collective."""
        smoothing, z_loss, width = self._formula.smoothing, self._formula.z_loss, logits.shape[1]
        statistics, at_target = self._forward(logits, chunk, None, 0.0)
        mass = self._hard_weight[chunk]
        loss = torch.where(self._owned[chunk], mass * at_target, 0.0)
        if smoothing:
            uniform, uniform_loss = self._forward(logits, chunk, self._weight, 1.0)
            share = smoothing * width / self._classes
            loss, mass = loss + share * uniform_loss, mass + share * uniform.softmax_factor

        mass = torch.where(self._out_of_range[chunk], torch.nan, mass)
        mine = torch.stack((statistics.largest, statistics.log_sum, loss, mass))
        everyone = [torch.empty_like(mine) for _ in range(self._group.size())]
        dist.all_gather(everyone, mine, group=self._group)
        maxima, log_sums, losses, masses = torch.stack(everyone, 1)

        largest = maxima.amax(0)
        below = maxima - largest + log_sums
        log_sum = below.logsumexp(0)
        z_loss_factor = z_loss * (largest + log_sum)
        total = (losses + masses * (log_sum - below)).sum(0) + z_loss_factor * (largest + log_sum)
        self.losses[chunk] = torch.where(self._valid[chunk], total, 0.0)
        merged = Statistics(largest, log_sum, masses.sum(0) + 2 * z_loss_factor, statistics.row_weight)
        self._statistics[chunk] = torch.where(self._valid[chunk, None], torch.stack(merged, 1), 0.0)

    def write_gradient(self, logits: Tensor, chunk: slice, dlosses: Tensor, grad_scale: Tensor | None) -> None:
        """Replaces measured logits with their gradient."""
        index, weight = self._index[chunk], self._weight
        # The first class's gradient if it is not the target: that of a row of two whose target is the other one.
        pair = logits[:, :1].repeat(1, 8)[:, :2]  # rows that a kernel overwrites must be padded to 8
        pair_weight = weight if weight is None else weight[:1].repeat(2)
        self._backward(pair, chunk, torch.where(self._valid[chunk], 1, _IGNORED), pair_weight, dlosses, grad_scale)
        self._backward(logits, chunk, index, weight, dlosses, grad_scale)
        logits[:, 0] = torch.where(self._owned[chunk], logits[:, 0], pair[:, 0])

    def _forward(
        self, logits: Tensor, chunk: slice, weight: Tensor | None, smoothing: float
    ) -> tuple[Statistics, Tensor]:
        statistics, losses = new_statistics(logits, len(logits)), new_losses(logits, len(logits))
        formula = Formula(_IGNORED, smoothing, softcap=self._formula.softcap)
        write_losses(self.kernels, logits, Targets(self._index[chunk], None, weight), formula, statistics, losses)
        return Statistics(*statistics.unbind(1)), losses

    def _backward(
        self,
        logits: Tensor,
        chunk: slice,
        index: Tensor,
        weight: Tensor | None,
        dlosses: Tensor,
        grad_scale: Tensor | None,
    ) -> None:
        # The kernel spreads its smoothing over the classes that it sees. Give it their share, rescaled to sum to 1.
        soft_mass = self._formula.smoothing * logits.shape[1] / self._classes
        scale = 1 - self._formula.smoothing + soft_mass
        statistics = self._statistics[chunk].clone()
        Statistics(*statistics.unbind(1)).softmax_factor.div_(scale)
        formula = Formula(_IGNORED, soft_mass / scale, softcap=self._formula.softcap)
        targets, dlosses = Targets(index, None, weight), dlosses[chunk] * scale
        write_gradients(self.kernels, logits, targets, formula, statistics, dlosses, factor=grad_scale, dlogits=logits)


class ShardLoss(torch.autograd.Function):
    """Each token's loss, or their sum. The input's gradient is this rank's term of it.

    As without shards, a sum's gradients are found while the forward has the logits, if `eager` says to.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, layer, bias, shard, dtype, chunk_size, per_token, eager = arguments
        head = Head(arrived(input), arrived(layer), arrived(bias), dtype, chunk_size)
        wanted = [eager and needed for needed in wanted_gradients(ctx)]
        grad_scale, ones = shard.grad_scale(head, None), torch.ones_like(shard.losses)

        def visit(logits: Tensor, chunk: slice) -> None:
            shard.measure(logits, chunk)
            if any(wanted):
                shard.write_gradient(logits, chunk, ones, grad_scale)

        sums = sweep(_OP, shard.kernels, head, wanted, visit)
        loss = shard.losses.view(input.shape[:-1]).clone() if per_token else shard.losses.sum()
        boundary.save(ctx, (input, layer, bias, grad_scale, *sums), loss)
        ctx.shard, ctx.products, ctx.per_token = shard, (dtype, chunk_size), per_token
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Any, ...]:
        return *backward_once(_OP, _gradients, ctx, (dloss,)), *[None] * 5


def _gradients(ctx: Any, saved: tuple[Any, ...], dloss: Tensor) -> tuple[Any, ...]:
    input, layer, bias, grad_scale, *sums = map(arrived, saved)
    shard, factor = ctx.shard, arrived(dloss)
    if ctx.per_token:
        head, dlosses, factor = Head(input, layer, bias, *ctx.products), factor.reshape(-1), factor.new_ones(())
        grad_scale = shard.grad_scale(head, dlosses)

        def visit(logits: Tensor, chunk: slice) -> None:
            shard.write_gradient(logits, chunk, dlosses, grad_scale)

        sums = list(sweep(_OP, shard.kernels, head, wanted_gradients(ctx), visit))

    def scaled(total: Tensor, like: Tensor) -> Tensor:
        result = torch.empty_like(total, dtype=like.dtype)
        shard.kernels.scale_and_round(total, factor if grad_scale is None else factor / grad_scale, result)
        return result

    pairs = zip(sums, (input, layer, bias), strict=True)
    return tuple(total if total is None else scaled(total, like) for total, like in pairs)
