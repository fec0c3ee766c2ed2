"""Why a backbone's layers must get the padded batch: they could not take a `Packing`, or someone would notice."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright._models.attention import Attention, why_not_ours
from tilewright._models.expressions import Path
from tilewright._models.mixer import Mixer
from tilewright._models.observers import CAPTURING, FSDP, forward_origin, origin
from tilewright._models.padding_mixers import why_left_pads_count, why_not_mixers
from tilewright._models.padding_plan import Plan, plan_of
from tilewright._models.recognition import backbones
from tilewright._models.recognition.backbones import Signature
from tilewright._models.recognition.tokenwise import at, name_at
from tilewright._models.settling import settled
from tilewright._models.swapping import active_role, has_only_device_hook, stock_class
from tilewright._runtime.torch_internals import (
    children_of,
    has_backward_or_global_hooks,
    is_compiled,
    own_forward_hooks,
)

# Where a class's `__call__` may come from, if it is to show nobody the tokens.
_CALLS = ("torch.nn.modules.", "transformers.modeling_layers.")
_BLIND_HOOKS = (CAPTURING, FSDP, "torch.distributed._composable.")


class _Survey(NamedTuple):
    """What follows from a backbone's structure."""

    unable: str
    watched: str
    hooked: list[Path]  # a fingerprint counts hooks, and does not say whose they are


def why_by_structure(backbone: Any, left_padded: bool = False) -> str:
    """Empty if a training call on padded text would run on packed rows."""
    tokens = torch.empty(0, device=next(backbone.parameters()).device)
    tokens = torch.empty(0, device="cpu") if tokens.is_meta else tokens
    plan = plan_for(backbone, tokens, {}, backbones.text_call(backbone, use_cache=False))
    return plan if isinstance(plan, str) else why_left_pads_count(backbone, plan.mixers) if left_padded else ""


def plan_for(backbone: Any, tokens: Tensor, options: dict[str, Any], signature: Signature) -> Plan | str:
    """Or why this call's layers cannot run on packed sequences."""
    settings, config = backbone.__dict__["_tilewright"], backbone.config
    if settings.padding == "keep":
        return 'padding is "keep"'
    if not settings.skip.isdisjoint(("attention", "attention_varlen")):
        return "the attention is not ours"
    if not getattr(config, "is_causal", True) or options.get("is_causal") is False:
        return "the attention is not causal"
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    survey, strict = _surveyed(backbone), settings.padding == "auto"
    if why := survey.unable or (survey.watched if strict else ""):
        return why
    for path in survey.hooked:
        if why := why_hooked(at(backbone, path), name_at(path), strict):
            return why
    if isinstance(plan := plan_of(backbone, signature), str):
        return plan
    if why := _why_not_attentions(backbone, plan, tokens, options) or why_not_mixers(backbone, plan.mixers):
        return why
    return plan if backbones.has_stock_masks(backbone) else "transformers' mask functions are replaced"


def why_hooked(module: nn.Module, name: str, strict: bool = True) -> str:
    for hook in own_forward_hooks(module):
        home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
        if home.startswith("peft."):
            return "PEFT treats the rows differently"
        if strict and not home.startswith(_BLIND_HOOKS):
            return f"{name} has a hook"
    return ""


def _why_not_attentions(backbone: Any, plan: Plan, tokens: Tensor, options: dict[str, Any]) -> str:
    asked = set()
    for path, traced in plan.attentions:
        attention = at(backbone, path)
        state = vars(attention)
        if not state.get("is_causal", True):
            return "the attention is not causal"
        if "forward" in state and not has_only_device_hook(attention):
            return f"{name_at(path)} is wrapped"
        # Under "sdpa", layers of one kind give one answer.
        kind = type(attention), id(state.get("config")), id(state.get("_tilewright")), *traced
        if kind not in asked or backbone.config._attn_implementation != "sdpa":
            asked.add(kind)
            if why := why_not_ours(attention, tokens, {"softcap": None} | options | dict.fromkeys(traced, True)):
                return why
    return ""


def _tree(module: nn.Module | None, path: Path, above: tuple[nn.Module, ...] = ()) -> Iterator[tuple[Path, Any]]:
    if module is not None and module not in above:
        yield path, module
        for name, child in children_of(module).items():
            if name != "parametrizations":  # they see weights only
                yield from _tree(child, (*path, name), (*above, module))


def is_wrapped(module: Any) -> bool:
    """Whether code that no trace follows stands around its `forward`."""
    kind = type(module)
    sharded = any(base.__name__ == "FSDPModule" for base in kind.__bases__)
    forward = origin(stock_class(module).forward) if sharded else forward_origin(module)
    calls = all(origin(getattr(kind, name)).startswith(_CALLS) for name in ("__call__", "_call_impl"))
    return not (forward and calls) or ("forward" in vars(module) and not has_only_device_hook(module))


def _survey(backbone: Any) -> _Survey:
    """The embeddings and the rotary tables are left out: they get the padded batch either way."""
    role, children = backbone._tilewright_role, children_of(backbone)
    parts = [name for name in (role.layers, role.norm) if name]
    if not all(name in children for name in parts):
        return _Survey("its layers or its last norm are not modules", "", [])
    modules = [((), backbone), *(entry for name in parts for entry in _tree(children[name], (name,)))]
    attending = {path[1] for path, each in modules if len(path) > 1 and active_role(each, Attention | Mixer)}
    others = [name for name in children_of(children[role.layers]) if name not in attending]

    unable, watched = f"{role.layers}.{others[0]} has no attention that is ours" if others else "", ""
    for path, module in reversed(modules):
        if is_compiled(module):
            unable = f"{name_at(path)} is compiled"
        elif has_backward_or_global_hooks(module):
            watched = f"{name_at(path)} has a hook"
        elif is_wrapped(module):
            watched = f"{name_at(path)} is wrapped"
    return _Survey(unable, watched, [path for path, module in modules if own_forward_hooks(module)])


_surveyed = settled(_survey)
