"""Attention modules. The stock `forward` runs as written, and finds our functions under the names that it calls."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._models.norm import Norm
from tilewright._models.sdpa import Interfaces
from tilewright._models.swapping import (
    Forward,
    Role,
    Settings,
    StandIn,
    active_role,
    stock_class,
    unobserved,
    with_globals,
)
from tilewright._ops.rope import rope

_ROTARY, _INTERFACES, _EAGER = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"


@dataclass(frozen=True)
class Attention(Role):
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    rotary: bool = True
    promotes: bool = True  # the stock rotation widens q and k to its tables' dtype

    def ops(self, module: Any) -> tuple[str, ...]:
        rotation = ("rope",) if self.rotary and getattr(module, "use_rope", True) else ()
        return (*rotation, "attention") if module.config._attn_implementation == "sdpa" else rotation

    def skipped(self, module: Any, settings: Settings) -> bool:
        return False  # the layer's fusion of its norm with these projections needs our forward

    def describe(self, module: Any, settings: Settings) -> str:
        description = super().describe(module, settings) or "no op of its own"
        chosen = module.config._attn_implementation
        return description if chosen == "sdpa" else f"{description}; attention stays {chosen!r}: ours replaces 'sdpa'"

    def obstacle(self, module: Any, settings: Settings) -> str:
        body = inspect.unwrap(stock_class(module).forward)
        for name in (_INTERFACES, _ROTARY) if self.rotary else (_INTERFACES,):
            if name not in body.__code__.co_names:
                return f"its forward does not use {name}"
        if self.rotary and not _is_stock(body.__globals__[_ROTARY]):
            return f"another library has replaced {_ROTARY}"
        return super().obstacle(module, settings)

    def build(self, stock: Forward) -> Forward:
        modeling = inspect.getmodule(inspect.unwrap(stock))
        # The copies hold a snapshot of the module's names, and people do replace these two later.
        live = {name: _looked_up(modeling, name) for name in (_ROTARY, _EAGER)}
        rotations = {"stock": live}
        if self.rotary:
            rotations["narrow"] = live | {_ROTARY: _our_rotary(modeling, promotes=False)}
            rotations["wide"] = live | {_ROTARY: _our_rotary(modeling, promotes=True)}
        interfaces = {_INTERFACES: Interfaces(getattr(modeling, _INTERFACES))}
        with_ours = {key: with_globals(stock, **names, **interfaces) for key, names in rotations.items()}
        with_theirs = {key: with_globals(stock, **names) for key, names in rotations.items()}

        def forward(module: Any, *args: Any, tilewright_projected: Any = None, **kwargs: Any) -> Any:
            skip, parts, rotation = module.__dict__["_tilewright"].skip, {}, "stock"
            if self.rotary and "rope" not in skip:
                rotation = "wide" if self.promotes else "narrow"
                if _narrowed_again(module, args, kwargs):
                    rotation, parts = "narrow", _narrow_head_norms(module)
            if tilewright_projected is not None:  # the layer computed these together with its norm
                for name, result in zip(self.inputs, tilewright_projected, strict=True):
                    parts[name] = lambda _, result=result: result
            body = (with_theirs if "attention" in skip else with_ours)[rotation]
            return body(StandIn(module, **parts) if parts else module, *args, **kwargs)

        return forward


def _looked_up(modeling: Any, name: str) -> Forward:
    return lambda *args, **kwargs: getattr(modeling, name)(*args, **kwargs)


def _narrow_head_norms(module: Any) -> dict[str, Forward]:
    """The norms of q and k, without their widening to a float32 weight's dtype."""
    parts: dict[str, Forward] = {}
    for name in ("q_norm", "k_norm"):
        norm = getattr(module, name, None)
        role = active_role(norm, Norm)
        if role is not None and unobserved(norm):
            parts[name] = functools.partial(role.normalize, norm)
    return parts


def _narrowed_again(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the rotated q and k go only to an attention that autocast will narrow them for."""
    if args or not torch._C._is_any_autocast_enabled() or module.config._attn_implementation != "sdpa":
        return False
    uncached = kwargs.get("cache") is None and kwargs.get("past_key_values") is None
    return uncached and not (x := kwargs["hidden_states"]).is_meta and torch.is_autocast_enabled(x.device.type)


def _our_rotary(modeling: Any, *, promotes: bool) -> Forward:
    known = getattr(modeling, _ROTARY)

    def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        current = getattr(modeling, _ROTARY)  # the stock one broadcasts more freely than ours
        if current is not known or args or kwargs or cos.ndim != 3 or cos.shape[1] != q.shape[2]:
            return current(q, k, cos, sin, *args, **kwargs)
        if promotes and q.dtype != cos.dtype:
            return tuple(x.to(torch.promote_types(x.dtype, cos.dtype)) for x in rope(q, k, cos, sin))
        return rope(q, k, cos, sin)

    return rotary


def _is_stock(rotary: Any) -> bool:
    # With the `kernels` package installed, transformers wraps the function in a module.
    function = inspect.unwrap(getattr(rotary, "forward", rotary))
    return getattr(function, "__module__", "").partition(".")[0] in ("transformers", "kernels")
