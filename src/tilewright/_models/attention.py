"""Attention modules. The stock `forward` runs as written, and finds our functions under the names that it calls."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._models.swapping import Forward, Role, Settings, StandIn, stock_class, with_globals
from tilewright._ops.attention import attention
from tilewright._ops.rope import rope
from tilewright._runtime.registry import PLAIN_TYPES

_ROTARY, _INTERFACES = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS"


@dataclass(frozen=True)
class Attention(Role):
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("rope", "attention") if module.config._attn_implementation == "sdpa" else ("rope",)

    def skipped(self, module: Any, settings: Settings) -> bool:
        return False  # the layer's fusion of its norm with these projections needs our forward

    def describe(self, module: Any, settings: Settings) -> str:
        description = super().describe(module, settings) or "only its projections, fused with the norm"
        chosen = module.config._attn_implementation
        return (
            description if chosen == "sdpa" else f"{description}; attention stays {chosen!r}, as ours replaces 'sdpa'"
        )

    def obstacle(self, module: Any, settings: Settings) -> str:
        body = inspect.unwrap(stock_class(module).forward)
        if _ROTARY not in body.__code__.co_names:
            return f"its forward does not call {_ROTARY}"
        if not _is_stock(body.__globals__[_ROTARY]):
            return f"another library has replaced {_ROTARY}"
        return super().obstacle(module, settings)

    def build(self, stock: Forward) -> Forward:
        names = inspect.unwrap(stock).__globals__
        rotary, interfaces = {_ROTARY: _rotary_like(names[_ROTARY])}, {_INTERFACES: _Interfaces(names[_INTERFACES])}
        with_both = with_globals(stock, **rotary, **interfaces)
        with_rope, with_attention = with_globals(stock, **rotary), with_globals(stock, **interfaces)

        def forward(module: Any, *args: Any, tilewright_projected: Any = None, **kwargs: Any) -> Any:
            skip = module.__dict__["_tilewright"].skip
            if "attention" in skip:
                body = stock if "rope" in skip else with_rope
            else:
                body = with_attention if "rope" in skip else with_both
            if tilewright_projected is not None:  # the layer computed these together with its norm
                known = zip(self.inputs, tilewright_projected, strict=True)
                module = StandIn(module, **{name: lambda _, result=result: result for name, result in known})
            return body(module, *args, **kwargs)

        return forward


def _rotary_like(stock: Forward) -> Forward:
    def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The stock function broadcasts more freely, and widens q and k to the tables' dtype.
        if args or kwargs or cos.ndim != 3 or cos.shape[1] != q.shape[2]:
            return stock(q, k, cos, sin, *args, **kwargs)
        if q.dtype != cos.dtype:
            return tuple(x.to(torch.promote_types(x.dtype, cos.dtype)) for x in rope(q, k, cos, sin))
        return rope(q, k, cos, sin)

    return rotary


def _is_stock(rotary: Any) -> bool:
    # With the `kernels` package installed, transformers wraps the function in a module.
    function = inspect.unwrap(getattr(rotary, "forward", rotary))
    return getattr(function, "__module__", "").partition(".")[0] in ("transformers", "kernels")


class _Interfaces:
    """transformers' table of attention functions, with ours in place of its own "sdpa"."""

    def __init__(self, table: Any) -> None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        self._table, self._sdpa = table, sdpa_attention_forward

    def get_interface(self, name: str, default: Forward) -> Forward:
        function = self._table.get_interface(name, default)
        return self._attend if function is self._sdpa else function

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
        # A soft cap is refused by some releases and dropped by others; either way stock decides.
        unusual = options.get("softcap") is not None or options.get("position_bias") is not None
        if unusual or options.get("output_attentions") or not (q.is_cpu or q.is_cuda) or _is_sharded(q):
            return self._sdpa(module, q, k, v, mask, **options)
        causal = options.get("is_causal")
        # A mask holds the padding, the packing and the window, and the causal pattern too.
        is_causal = False
        if mask is None and q.shape[2] > 1 and (module.is_causal if causal is None else causal):
            is_causal = True
            if k.shape[2] > q.shape[2]:  # the empty end of a static cache
                k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        out = attention(q, k, v, mask, options.get("dropout", 0.0), is_causal, scale=options.get("scaling"))
        return out.transpose(1, 2).contiguous(), None


def _is_sharded(q: Tensor) -> bool:
    return type(q) not in PLAIN_TYPES and hasattr(q, "device_mesh")
