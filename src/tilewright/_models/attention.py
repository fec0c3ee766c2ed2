"""Attention modules. The stock `forward` runs as written, and finds our functions under the names that it calls."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._models.callers import warn_of_a_stock_reference
from tilewright._models.fallback import or_stock
from tilewright._models.lora_role import call_lora
from tilewright._models.norm import bypassable
from tilewright._models.observers import origin, unobserved
from tilewright._models.sdpa import Interfaces
from tilewright._models.swapping import (
    Forward,
    Role,
    Settings,
    StandIn,
    settings_of,
    stock_class,
    with_globals,
)
from tilewright._ops.rope import rope
from tilewright._runtime import scope
from tilewright._runtime.targets import lacks_matrix_units
from tilewright._runtime.torch_internals import any_autocast, children_of

_ROTARY, _INTERFACES, _EAGER = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"


@dataclass(frozen=True)
class Attention(Role):
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    rotary: bool = True
    promotes: bool = True  # the stock rotation widens q and k to its tables' dtype

    def ops(self, module: Any) -> tuple[str, ...]:
        rotation = ("rope",) if self.rotary and getattr(module, "use_rope", True) else ()
        return rotation if _why_attention_stays(module) else (*rotation, "attention")

    def skipped(self, module: Any, settings: Settings) -> bool:
        return False  # the layer's fusion of its norm with these projections needs our forward

    def describe(self, module: Any, settings: Settings) -> str:
        description = super().describe(module, settings) or "no op of its own"
        why = _why_attention_stays(module)
        return f"{description}; attention stays {module.config._attn_implementation!r}: {why}" if why else description

    def obstacle(self, module: Any, settings: Settings) -> str:
        body = inspect.unwrap(stock_class(module).forward)
        for name in (_INTERFACES, _ROTARY) if self.rotary else (_INTERFACES,):
            if name not in body.__code__.co_names:
                return f"its forward does not use {name}"
        if self.rotary and not has_stock_rotary(inspect.getmodule(body)):
            return f"another library has replaced {_ROTARY} or rotate_half"
        return super().obstacle(module, settings)

    def build(self, stock: Forward) -> Forward:
        modeling = inspect.getmodule(inspect.unwrap(stock))
        # The copies hold a snapshot of the module's names, and people do replace these later.
        live = {name: _looked_up(modeling, name) for name in (_ROTARY, _EAGER)}
        rotations = {"stock": live}
        if self.rotary:
            rotations["narrow"] = live | {_ROTARY: _our_rotary(modeling, promotes=False)}
            rotations["wide"] = live | {_ROTARY: _our_rotary(modeling, promotes=True)}
        ours, theirs = ({_INTERFACES: Interfaces(modeling, ours=choice)} for choice in (True, False))
        with_ours = {key: with_globals(stock, **names, **ours) for key, names in rotations.items()}
        with_theirs = {key: with_globals(stock, **names, **theirs) for key, names in rotations.items()}

        def forward(module: Any, *args: Any, tilewright_projected: Any = None, **kwargs: Any) -> Any:
            # Once a step, and here since TRL goes round the model's own forward.
            if module.training and not torch.compiler.is_compiling() and vars(module).get("layer_idx") == 0:
                warn_of_a_stock_reference()
            skip, parts, rotation = module.__dict__["_tilewright"].skip, {}, "stock"
            if self.rotary and "rope" not in skip:
                rotation = "wide" if self.promotes else "narrow"
                if _narrowed_again(module, args, kwargs):
                    rotation, parts = "narrow", _narrow_head_norms(module)
            if tilewright_projected is not None:  # the layer computed these together with its norm
                for name, result in zip(self.inputs, tilewright_projected, strict=True):
                    parts[name] = lambda _, result=result: result
            if _is_unpatched_lora(output := children_of(module).get("o_proj")) and "lora" not in skip:
                parts["o_proj"] = functools.partial(call_lora, output, type(output).__call__)
            body = (with_theirs if "attention" in skip else with_ours)[rotation]
            return body(StandIn(module, **parts) if parts else module, *args, **kwargs)

        return forward


def _is_unpatched_lora(layer: Any) -> bool:
    """As when PEFT wraps a model that is patched already."""
    return layer is not None and "lora_A" in children_of(layer) and settings_of(layer) is None and unobserved(layer)


def _why_attention_stays(module: Any) -> str:
    if module.config._attn_implementation != "sdpa":
        return "ours replaces 'sdpa'"
    return next(map(lacks_matrix_units, module.parameters()), "")


def _looked_up(modeling: Any, name: str) -> Forward:
    return lambda *args, **kwargs: getattr(modeling, name)(*args, **kwargs)


def _narrow_head_norms(module: Any) -> dict[str, Forward]:
    """The norms of q and k, without their widening to a float32 weight's dtype."""
    parts: dict[str, Forward] = {}
    for name in ("q_norm", "k_norm"):
        norm: Any = getattr(module, name, None)
        if role := bypassable(norm):
            parts[name] = functools.partial(or_stock, functools.partial(role.normalize, norm), norm)
    return parts


def _narrowed_again(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the rotated q and k go only to an attention that autocast will narrow them for."""
    if args or not any_autocast() or module.config._attn_implementation != "sdpa":
        return False
    uncached = kwargs.get("cache") is None and kwargs.get("past_key_values") is None
    return uncached and not (x := kwargs["hidden_states"]).is_meta and torch.is_autocast_enabled(x.device.type)


def _our_rotary(modeling: Any, *, promotes: bool) -> Forward:
    def ours(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if promotes and q.dtype != cos.dtype:
            return tuple(x.to(torch.promote_types(x.dtype, cos.dtype)) for x in rope(q, k, cos, sin))
        return rope(q, k, cos, sin)

    def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        stock = getattr(modeling, _ROTARY)
        if not has_stock_rotary(modeling):
            scope.note(f"stock code ran, since {_ROTARY} or rotate_half is wrapped or replaced")
        elif not (args or kwargs) and cos.ndim == 3 and cos.shape[1] == q.shape[2]:
            return or_stock(ours, stock, q, k, cos, sin)
        return stock(q, k, cos, sin, *args, **kwargs)

    return rotary


def has_stock_rotary(modeling: Any) -> bool:
    rotary, home = getattr(modeling, _ROTARY), modeling.__name__
    if isinstance(rotary, torch.nn.Module):  # as transformers wraps it where the `kernels` package is installed
        stock = origin(type(rotary).forward).startswith(("kernels.", "transformers."))
    else:
        stock = origin(rotary) == f"{home}.{_ROTARY}"
    return stock and origin(modeling.rotate_half) == f"{home}.rotate_half"
