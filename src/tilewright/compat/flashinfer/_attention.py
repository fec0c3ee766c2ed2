"""FlashInfer's attention options in Tilewright's terms, and attention for one request."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import tilewright as tw
from tilewright._kernels.formats import float8
from tilewright._runtime import checks
from tilewright._runtime.layout import ceil_div
from tilewright._runtime.torch_internals import any_autocast

Function = TypeVar("Function", bound=Callable[..., Any])

_ALIBI_WITH_A_CAP = (
    "ALIBI with logits_soft_cap gives other results than FlashInfer's kernels, which cap the bias too and apply "
    "sm_scale twice; here the bias is added to the capped score"
)


def inference(function: Function) -> Function:
    """FlashInfer's kernels know of neither autograd nor autocast."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if not any_autocast():
                return function(*args, **kwargs)
            with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                return function(*args, **kwargs)

    return cast(Function, call)


def refuse(op: str, **options: Any) -> None:
    """Each of these would change the result, and Tilewright does not have it."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{op}: {name} is not supported, so it must be left out; got {checks.describe(value)}")


def as_dtype(op: str, name: str, value: str | torch.dtype | None) -> torch.dtype | None:
    dtype = getattr(torch, value, value) if isinstance(value, str) else value
    if dtype is not None and dtype not in checks.FLOAT_DTYPES:
        raise ValueError(f"{op}: {name} must be float16, bfloat16, float32 or float64; got {value!r}")
    return cast(torch.dtype | None, dtype)


@dataclasses.dataclass(frozen=True)
class Variant:
    """How scores are computed, in FlashInfer's words."""

    op: str
    causal: bool
    pos_encoding_mode: str
    sm_scale: float | None
    window_left: int
    logits_soft_cap: float | None
    rope_scale: float | None
    rope_theta: float | None
    window_right: int = -1  # without `causal`

    def __post_init__(self) -> None:
        checks.one_of(self.op, "pos_encoding_mode", self.pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
        checks.integer(self.op, "window_left", self.window_left)
        for name in ("sm_scale", "logits_soft_cap", "rope_scale", "rope_theta"):
            if getattr(self, name) is not None:
                checks.number(self.op, name, getattr(self, name))
        if self.alibi and self.softcap:
            warnings.warn(_ALIBI_WITH_A_CAP, stacklevel=4)

    @property
    def alibi(self) -> bool:
        return self.pos_encoding_mode == "ALIBI"

    @property
    def rope(self) -> bool:
        return self.pos_encoding_mode == "ROPE_LLAMA"

    @property
    def softcap(self) -> float | None:
        return self.logits_soft_cap if self.logits_soft_cap and self.logits_soft_cap > 0 else None

    def for_call(self, q: Tensor, q_scale: Any, k_scale: Any, window_left: int | None = None) -> "Variant":
        if q_scale is None and k_scale is None and window_left is None:
            return self
        scale = max(q.shape[-1], 1) ** -0.5 if self.sm_scale is None else self.sm_scale
        scale *= _factor(self.op, "q_scale", q_scale) * _factor(self.op, "k_scale", k_scale)
        return dataclasses.replace(
            self, sm_scale=scale, window_left=self.window_left if window_left is None else window_left
        )

    def options(self, q: Tensor, return_lse: bool) -> dict[str, Any]:
        """The keywords of Tilewright's attention. Its ALiBi is FlashInfer's only under a causal mask."""
        left, right = (side if side >= 0 else None for side in (self.window_left, self.window_right))
        return {
            "is_causal": bool(self.causal),
            "scale": self.sm_scale,
            "window": None if left is right is None else (left, right),
            "softcap": self.softcap,
            "alibi_slopes": alibi_slopes(q) if self.alibi and self.causal else None,
            "return_lse": bool(return_lse),
        }

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        theta = 1e4 if self.rope_theta is None else self.rope_theta
        scale = 1.0 if self.rope_scale is None else self.rope_scale
        return tw.rope_at(x, x[:, :0], positions, theta=theta, scale=scale)[0]


def alibi_slopes(q: Tensor) -> Tensor:
    """The ALiBi paper's slopes: a geometric series for a power of two of heads, and the rest in between those."""
    heads = q.shape[1]
    whole = 1 << max(heads.bit_length() - 1, 0)
    head = torch.arange(heads, dtype=torch.float32, device=q.device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))


def widened_queries(op: str, q: Any, out_dtype: torch.dtype | None) -> Tensor:
    """`q`, or for one in float8 a copy in the result's dtype."""
    if getattr(q, "dtype", None) in float8.DTYPES:
        if out_dtype not in checks.FLOAT_DTYPES:
            raise TypeError(f"{op}: q must be wider than float8, unless a wider output is asked for; got {q.dtype}")
        q = q.to(out_dtype)
    checks.floating(op, "q", q)
    return q


def readable(variant: Variant, k: Tensor, v: Tensor) -> bool:
    """Whether the kernels can take the keys and values as they are."""
    return not variant.rope and (k.dtype == v.dtype or not (k.dtype in float8.DTYPES or v.dtype in float8.DTYPES))


def widened(x: Tensor, q: Tensor) -> Tensor:
    return x.to(q.dtype) if x.dtype in float8.DTYPES else x


def unpack_mask(op: str, mask: Any, packed: Any, sizes: list[tuple[int, int]]) -> list[Tensor] | None:
    """Each request's (queries, keys) mask. A packed mask has its low bit first, and starts each request on a byte."""
    if mask is None and packed is None:
        return None
    name, given = ("custom_mask", mask) if packed is None else ("packed_custom_mask", packed)
    dtypes = (torch.bool, torch.uint8) if packed is None else (torch.uint8,)
    if not isinstance(given, Tensor) or given.dtype not in dtypes:
        expected = "boolean" if packed is None else "uint8"
        raise TypeError(f"{op}: {name} must be a {expected} tensor; got {checks.describe(given)}")
    bits = 1 if packed is None else 8
    lengths = [ceil_div(queries * keys, bits) for queries, keys in sizes]
    if given.numel() != sum(lengths):
        raise ValueError(f"{op}: {name} must have {sum(lengths)} elements; got shape {tuple(given.shape)}")
    if packed is not None:
        given = (given[..., None] >> torch.arange(8, dtype=torch.uint8, device=given.device)) & 1
    parts = (given != 0).flatten().split([length * bits for length in lengths])
    return [part[: queries * keys].view(queries, keys) for part, (queries, keys) in zip(parts, sizes, strict=True)]


def attend(variant: Variant, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, return_lse: bool) -> Any:
    """One request, with every tensor as (tokens, heads, D). The LSE is a natural logarithm."""
    queries, keys = q.shape[0], k.shape[0]
    if not readable(variant, k, v):
        k, v = widened(k, q), widened(v, q)
    if mask is not None:
        variant = dataclasses.replace(variant, causal=False)
    if variant.rope:
        q = variant.rotate(q, torch.arange(keys - queries, keys, device=q.device))
        k = variant.rotate(k, torch.arange(keys, device=q.device))
    if variant.alibi and not variant.causal:
        bias = alibi_slopes(q)[:, None, None] * torch.arange(1 - keys, 1, device=q.device)
        mask = bias if mask is None else torch.where(mask, bias, -math.inf)
    heads_first = q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    result = tw.attention(*heads_first, attn_mask=mask, causal_align="bottom_right", **variant.options(q, return_lse))
    out = (result[0] if return_lse else result)[0].transpose(0, 1).contiguous()
    if not return_lse:
        return out
    lse = result[1][0].T.contiguous()
    if variant.alibi:
        # FlashInfer's bias is slope * (key - query), which differs from the one above by a constant for each query.
        shift = keys - queries if variant.causal else keys - 1 - torch.arange(queries, device=q.device)[:, None]
        lse = lse + alibi_slopes(q) * shift
    return out, lse


@dataclasses.dataclass(frozen=True)
class Delivery:
    """How the caller wants the result."""

    op: str
    return_lse: bool
    v_scale: Any = None
    out: Tensor | None = None
    lse: Tensor | None = None
    sinks: Tensor | None = None
    lse_base: str = "log2"
    lse_layout: str = "NH"

    def __post_init__(self) -> None:
        checks.one_of(self.op, "lse_base", self.lse_base, ("log2", "ln"))
        checks.one_of(self.op, "lse_layout", self.lse_layout, ("NH", "HN"))

    @property
    def needs_lse(self) -> bool:
        return bool(self.return_lse) or self.sinks is not None

    def of(self, result: Any, dtype: torch.dtype | None = None) -> Any:
        """Tilewright's result as FlashInfer's: scaled, with its sinks, and in the caller's tensors if given."""
        op, out = self.op, self.out
        values, lse = result if isinstance(result, tuple) else (result, None)
        dtype, factor = dtype or values.dtype, _factor(op, "v_scale", self.v_scale)
        if out is not None:
            checks.shaped(op, "out", out, values, values.shape)
            checks.dtype(op, "out", out, dtype)
        if self.sinks is not None:  # a sink takes its share of the softmax, and has no value
            checks.shaped(op, "sinks", self.sinks, values, values.shape[-2:-1])
            share = torch.sigmoid(lse - self.sinks).masked_fill(lse == -math.inf, 0.0)
            values, lse = values * share[..., None], torch.logaddexp(lse, self.sinks.to(lse.dtype))
        if self.return_lse:
            lse = lse.T.contiguous() if self.lse_layout == "HN" else lse
            if self.lse is not None:
                checks.shaped(op, "lse", self.lse, lse, lse.shape)
                checks.dtype(op, "lse", self.lse, lse.dtype)
            lse = torch.mul(lse, math.log2(math.e) if self.lse_base == "log2" else 1.0, out=self.lse)
        if factor != 1.0:
            values = values * factor
        values = values.to(dtype) if out is None else out.copy_(values)
        return (values, lse) if self.return_lse else values


def _factor(op: str, name: str, scale: Any) -> float:
    if isinstance(scale, Tensor) and scale.numel() == 1:
        scale = scale.item()
    return 1.0 if scale is None else checks.number(op, name, scale)
