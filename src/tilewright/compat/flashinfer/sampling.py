"""Draws and filters on rows of logits or probabilities, (B, V).

A filter is a number or has a value for each row. Top-k and top-p both keep every token that equals their last one.
`indices[i]` is the row that draw i is from. Every result is deterministic, and a row's bits never depend on its batch.
The random streams are ours, so a seed does not give FlashInfer's tokens.
"""

import threading

import torch
from torch import Tensor

from tilewright._ops.sample import distribution, draw_tokens, verify_drafts
from tilewright._ops.sample.arguments import check_logits, options_of
from tilewright._runtime import checks
from tilewright._runtime.layout import ceil_div
from tilewright.compat.flashinfer._sampling import (
    Draw,
    as_rows,
    filled,
    filters_of,
    refuse_greedy,
    seeds_of,
    signed,
    whole_rows,
)

__all__ = [
    "chain_speculative_sampling",
    "log_probs",
    "log_softmax",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softcap_sampling_from_logits",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]

_Real = Tensor | float
_Whole = Tensor | int
_RESERVING = threading.Lock()


def get_seed_and_offset(
    increment: int, generator: torch.Generator | None = None, device: torch.device | None = None
) -> tuple[int, int]:
    """A `seed` and an `offset` that no other call on this generator gets."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if generator is None and device.type == "cuda":
        current = torch.cuda.current_device()  # which also makes the generators
        generator = torch.cuda.default_generators[current if device.index is None else device.index]
    generator = generator or torch.default_generator
    seed = signed(generator.initial_seed())
    if generator.device.type == "cpu":  # it has no offset
        return seed, 4 * int(torch.randint(2**60, (), generator=generator, device="cpu"))
    with _RESERVING:
        offset = generator.get_offset()
        generator.set_offset(offset + ceil_div(increment, 4) * 4)
    return seed, offset


def softmax(
    logits: Tensor,
    temperature: _Real | None = None,
    enable_pdl: bool | None = None,
    *,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Of `logits / temperature`, over the last axis. It is float32 by default, unless `batch_invariant`."""
    dtype = out_dtype or (None if batch_invariant else torch.float32)
    return whole_rows("softmax", logits, temperature, "probabilities", dtype, out)


def log_softmax(
    logits: Tensor,
    temperature: _Real | None = None,
    *,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Of `logits / temperature`, over the last axis. It is float32 by default."""
    return whole_rows("log_softmax", logits, temperature, "logarithms", out_dtype or torch.float32, out)


def log_probs(
    logits: Tensor,
    token_ids: Tensor,
    temperature: _Real | None = None,
    *,
    return_lse: bool = False,
    enable_pdl: bool | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    lse_out: Tensor | None = None,
    top_k: _Whole | None = None,
    top_p: _Real | None = None,
    min_p: _Real | None = None,
    filter_apply_order: str = "top_k_first",
) -> Tensor | tuple[Tensor, Tensor]:
    """`log_softmax` at one token or several of each row, among those that the filters keep. A bad id gives NaN."""
    op, rows = "log_probs", as_rows("log_probs", logits)
    checks.indices(op, "token_ids", token_ids, logits)
    several = token_ids.shape[-1:] if token_ids.ndim == logits.ndim else ()
    checks.shape(op, "token_ids", token_ids, (*logits.shape[:-1], *several))
    refuse_greedy(op, temperature)
    options = filters_of(op, rows, temperature, top_k, top_p, min_p, filter_apply_order)
    tokens = token_ids.reshape(len(rows), *several or (1,))
    values, log_totals, _ = distribution(rows, options, "logarithms", torch.float32, tokens)
    values = filled(op, "out", out, values.view(token_ids.shape))
    return (values, filled(op, "lse_out", lse_out, log_totals.view(logits.shape[:-1]))) if return_lse else values


def sampling_from_logits(
    logits: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
    *,
    batch_invariant: bool = False,
    temperature: _Real | None = None,
    return_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """A draw from the softmax of each row."""
    draw = Draw("sampling_from_logits", indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_logits(logits, temperature, {}, (return_logprob, logprob_out), (False, None))


def top_k_top_p_sampling_from_logits(
    logits: Tensor,
    top_k: _Whole,
    top_p: _Real,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    temperature: _Real | None = None,
    return_logprob: bool = False,
    return_kept_logprob: bool = False,
    out: Tensor | None = None,
    logprob_out: Tensor | None = None,
    kept_logprob_out: Tensor | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """Top-p measures what top-k left, or with `filter_apply_order="joint"` the whole row."""
    draw = Draw("top_k_top_p_sampling_from_logits", indices, generator, check_nan, seed, offset, batch_invariant, out)
    filters = {"top_k": top_k, "top_p": top_p, "order": filter_apply_order}
    scores = (return_logprob, logprob_out), (return_kept_logprob, kept_logprob_out)
    return draw.from_logits(logits, temperature, filters, *scores)


def sampling_from_probs(
    probs: Tensor,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A draw from each row, in proportion to its values. `return_valid` adds whether the row was a distribution."""
    draw = Draw("sampling_from_probs", indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid)


def top_p_sampling_from_probs(
    probs: Tensor,
    top_p: _Real,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A draw from the likeliest tokens that have `top_p` of the row."""
    draw = Draw("top_p_sampling_from_probs", indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, top_p=top_p)


def top_k_sampling_from_probs(
    probs: Tensor,
    top_k: _Whole,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A draw from the `top_k` likeliest tokens."""
    draw = Draw("top_k_sampling_from_probs", indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, top_k=top_k)


def min_p_sampling_from_probs(
    probs: Tensor,
    min_p: _Real,
    indices: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
    return_valid: bool = False,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """A draw from the tokens that have at least `min_p` times the largest probability."""
    draw = Draw("min_p_sampling_from_probs", indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, min_p=min_p)


def top_k_top_p_sampling_from_probs(
    probs: Tensor,
    top_k: _Whole,
    top_p: _Real,
    indices: Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
    return_valid: bool = False,
    top_k_max: int | None = None,
    *,
    batch_invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Top-p measures what top-k left, or with `filter_apply_order="joint"` the whole row."""
    draw = Draw("top_k_top_p_sampling_from_probs", indices, generator, check_nan, seed, offset, batch_invariant, out)
    return draw.from_probs(probs, return_valid, top_k=top_k, top_p=top_p, order=filter_apply_order)


def top_p_renorm_probs(probs: Tensor, top_p: _Real, is_deterministic: bool = False) -> Tensor:
    """The float32 distribution that `top_p_sampling_from_probs` draws from."""
    options = filters_of("top_p_renorm_probs", probs, top_p=top_p, probabilities=True)
    return distribution(probs, options, "probabilities", torch.float32)[0]


def top_k_renorm_probs(probs: Tensor, top_k: _Whole, is_deterministic: bool = False) -> Tensor:
    """The distribution that `top_k_sampling_from_probs` draws from."""
    options = filters_of("top_k_renorm_probs", probs, top_k=top_k, probabilities=True)
    return distribution(probs, options, "probabilities")[0]


def top_k_mask_logits(logits: Tensor, top_k: _Whole) -> Tensor:
    """`logits`, with -inf for all but the `top_k` largest."""
    return distribution(logits, filters_of("top_k_mask_logits", logits, top_k=top_k), "logits")[0]


def chain_speculative_sampling(
    draft_probs: Tensor,
    draft_token_ids: Tensor,
    target_probs: Tensor,
    maybe_output_accepted_token_num: Tensor | None = None,
    maybe_output_emitted_draft_token_num: Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: _Whole | None = None,
    offset: _Whole | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The draft's tokens that stand, one more from the target and then -1; how many passed; and how many stand.

    draft_probs: (B, L, V); draft_token_ids: (B, L); target_probs: (B, L + 1, V). The counts are added to those given.
    """
    op = "chain_speculative_sampling"
    checks.floating(op, "target_probs", target_probs, min_axes=3)
    totals = maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num
    for name, total in zip(("accepted", "emitted_draft"), totals, strict=True):
        if total is not None:
            checks.indices(op, f"maybe_output_{name}_token_num", total, target_probs)
            checks.shape(op, f"maybe_output_{name}_token_num", total, target_probs.shape[:1])
    seeds = seeds_of(op, target_probs, len(target_probs), generator, seed, offset)
    chain, *counts = verify_drafts(target_probs, draft_probs, draft_token_ids, seeds)
    accepted, emitted = (new if total is None else total.add_(new) for total, new in zip(totals, counts, strict=True))
    return chain, accepted, emitted


def softcap_sampling_from_logits(
    logits: Tensor,
    temperature: Tensor,
    seed: _Whole,
    softcap: float,
    *,
    out: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """The first largest of `softcap * tanh(logits / softcap)`; and a draw from its softmax, its entropy, and itself.

    Each temperature serves an equal run of rows. The softmax is bfloat16.
    """
    op = "softcap_sampling_from_logits"
    check_logits(op, logits)
    checks.floating(op, "temperature", temperature, logits)
    if temperature.ndim != 1 or not len(temperature) or len(logits) % len(temperature):
        got = tuple(temperature.shape)
        raise ValueError(f"{op}: temperature must have one axis, whose length divides {len(logits)}; got shape {got}")
    by_row = temperature[:, None].expand(-1, len(logits) // len(temperature)).flatten()
    options = options_of(op, logits, by_row, None, None, None, softcap=checks.positive(op, "softcap", softcap))
    seeds = seeds_of(op, logits, 1, None, *((seed[:1],) * 2 if isinstance(seed, Tensor) else (seed, seed)))
    warm = options._replace(temperatures=by_row.float().clamp(min=1e-10))
    probs, _, entropy = distribution(logits, warm, "probabilities", torch.bfloat16)
    results = draw_tokens(logits, None, options)[0], draw_tokens(logits, seeds, options)[0], entropy, probs
    return tuple(filled(op, "out", given, result) for given, result in zip(out or (None,) * 4, results, strict=True))
