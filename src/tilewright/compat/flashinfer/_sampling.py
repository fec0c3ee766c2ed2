"""FlashInfer's sampling arguments, as our ops take them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.dropout import draw_seed
from tilewright._ops.sample import distribution, draw_tokens
from tilewright._ops.sample.arguments import check_logits, options_of
from tilewright._ops.sample.draws import check_generator
from tilewright._ops.sample.records import Options
from tilewright._runtime import checks

# Whether a result is asked for, and the tensor to put it in, which also asks for it.
_Wanted = tuple[bool, Tensor | None]


def as_rows(op: str, values: Any, name: str = "logits") -> Tensor:
    checks.floating(op, name, values, min_axes=1)
    rows = values if values.ndim == 2 else values.reshape(values.shape[:-1].numel(), values.shape[-1])
    check_logits(op, rows, name)
    return rows


def filters_of(
    op: str,
    rows: Tensor,
    temperature: Any = None,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    order: str = "top_k_first",
    probabilities: bool = False,
) -> Options:
    check_logits(op, rows, "probs" if probabilities else "logits")
    checks.one_of(op, "filter_apply_order", order, ("top_k_first", "joint"))
    # Engines pass -1 for no top-k. A GPU's kernels take it so.
    if isinstance(top_k, Tensor):
        top_k = top_k.clamp(min=0) if top_k.is_cpu or checks.debugging() else top_k
    elif top_k is not None:
        top_k = max(checks.integer(op, "top_k", top_k), 0)
    values = (v.flatten().squeeze() if isinstance(v, Tensor) else v for v in (temperature, top_k, top_p, min_p))
    return options_of(op, rows, *values, probabilities=probabilities, keeps_ties=True, joint=order == "joint")


def filled(op: str, name: str, out: Any, result: Tensor) -> Tensor:
    if out is None:
        return result
    (checks.floating if result.is_floating_point() else checks.indices)(op, name, out, result)
    checks.dtype(op, name, out, result.dtype)
    checks.shape(op, name, out, result.shape)
    return out.copy_(result)


def refuse_greedy(op: str, temperature: Any) -> None:
    """A softmax at temperature 0 is NaN. As in FlashInfer, a tensor's zeros give such rows."""
    if temperature is not None and not isinstance(temperature, Tensor):
        checks.positive(op, "temperature", temperature)


def whole_rows(op: str, logits: Tensor, temperature: Any, form: str, dtype: torch.dtype | None, out: Any) -> Tensor:
    rows = as_rows(op, logits)
    refuse_greedy(op, temperature)
    return filled(
        op, "out", out, distribution(rows, filters_of(op, rows, temperature), form, dtype)[0].view(logits.shape)
    )


def signed(word: int) -> int:
    return (word + 2**63) % 2**64 - 2**63


def seeds_of(
    op: str, beside: Tensor, draws: int, generator: Any, seed: Any, offset: Any, keyed: bool = False
) -> Tensor:
    """For `draw_tokens`. A `keyed` draw follows from its own seed and offset, and not from its place."""
    if seed is None or offset is None:
        if generator is not None:
            check_generator(op, generator, beside)
        return draw_seed(beside.device, generator)
    if isinstance(seed, Tensor) != isinstance(offset, Tensor):
        raise ValueError(f"{op}: seed and offset must both be tensors or both be scalars")
    words = torch.broadcast_tensors(_word(op, "seed", seed, beside, draws), _word(op, "offset", offset, beside, draws))
    if len(words[0]) == 1:
        return torch.cat(words)
    places = 0 if keyed else torch.arange(draws, device=beside.device) << 32
    return torch.stack([words[0], words[1] + places], 1)


def _word(op: str, name: str, value: Any, beside: Tensor, draws: int) -> Tensor:
    if not isinstance(value, Tensor):
        word = checks.integer(op, name, signed(value) if type(value) is int else value)
        return beside.new_full((1,), word, dtype=torch.int64)
    if value.dtype not in (torch.int64, torch.uint64) or value.device != beside.device:
        got = f"{checks.describe(value)} on {value.device}"
        raise ValueError(f"{op}: {name} must be an int64 or uint64 tensor on {beside.device}; got {got}")
    if value.shape not in ((1,), (draws,)):
        raise ValueError(f"{op}: {name} must have shape (1,) or ({draws},); got {tuple(value.shape)}")
    return value.view(torch.int64)


class Draw(NamedTuple):
    """The arguments that all samplers take."""

    op: str
    indices: Tensor | None
    generator: torch.Generator | None
    check_nan: bool
    seed: Any
    offset: Any
    batch_invariant: bool
    out: Tensor | None

    def from_probs(self, probs: Tensor, return_valid: bool, **filters: Any) -> Tensor | tuple[Tensor, Tensor]:
        rows = as_rows(self.op, probs, "probs")
        tokens, valid = self._tokens(
            probs, rows, filters_of(self.op, rows, probabilities=True, **filters), self.indices
        )
        return (tokens, valid) if return_valid else tokens

    def from_logits(
        self, logits: Tensor, temperature: Any, filters: dict[str, Any], logprob: _Wanted, kept_logprob: _Wanted
    ) -> Tensor | tuple[Tensor, ...]:
        rows, indices = as_rows(self.op, logits), self.indices
        options = filters_of(self.op, rows, **filters)
        wanted = [asked or out is not None for asked, out in (logprob, kept_logprob)]
        if any(wanted):
            refuse_greedy(self.op, temperature)
        if indices is not None and (any(wanted) or isinstance(temperature, Tensor)):  # these are for each draw
            rows, options, indices = *self._taken(rows, options, indices), None
        heat = filters_of(self.op, rows, temperature)
        options = options._replace(temperatures=heat.temperatures, temperature=heat.temperature)
        tokens = self._tokens(logits, rows, options, indices)[0]
        results = [tokens]
        for name, asked, out, among in (
            ("logprob_out", wanted[0], logprob[1], heat),
            ("kept_logprob_out", wanted[1], kept_logprob[1], options),
        ):
            if asked:
                values = distribution(rows, among, "logarithms", torch.float32, tokens.reshape(-1, 1))[0]
                results.append(filled(self.op, name, out, values.view(tokens.shape)))
        return tuple(results) if any(wanted) else tokens

    def _taken(self, rows: Tensor, options: Options, indices: Tensor) -> tuple[Tensor, Options]:
        """A row for each draw. An index outside them gives a row that is not valid."""
        checks.indices(self.op, "indices", indices, rows)
        checks.shape(self.op, "indices", indices, (indices.numel(),))
        inside = indices.long().clamp(0, len(rows) - 1)
        if indices.is_cpu and not torch.equal(inside, indices.long()):
            got = indices[inside != indices][0]
            raise IndexError(f"{self.op}: indices must be between 0 and {len(rows) - 1}; got {got}")
        taken = rows.detach()[inside].masked_fill_((inside != indices)[:, None], -torch.inf)
        return taken, Options._make(value[inside] if isinstance(value, Tensor) else value for value in options)

    def _tokens(self, given: Tensor, rows: Tensor, options: Options, indices: Tensor | None) -> tuple[Tensor, Tensor]:
        if self.check_nan and given.isnan().any():
            raise ValueError(f"{self.op}: {'probs' if options.probabilities else 'logits'} contains NaN")
        shape, dtype = given.shape[:-1], torch.int32
        if self.indices is not None:
            checks.indices(self.op, "indices", self.indices, given)
            shape, dtype = self.indices.shape, torch.promote_types(self.indices.dtype, dtype)
        seeds = seeds_of(self.op, given, shape.numel(), self.generator, self.seed, self.offset, self.batch_invariant)
        if self.batch_invariant and seeds.ndim == 1 and shape.numel() > 1:
            raise ValueError(f"{self.op}: batch_invariant needs a seed or an offset for each of {shape.numel()} draws")
        tokens, valid = draw_tokens(rows, seeds, options, indices)
        if self.batch_invariant:
            tokens = tokens.where(valid, -1)
        return filled(self.op, "out", self.out, tokens.to(dtype).view(shape)), valid.view(shape)
