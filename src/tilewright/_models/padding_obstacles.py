"""Why a backbone's layers must get the padded batch: they could not take a `Packing`, or someone would notice."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright._models.attention import Attention, has_stock_rotary
from tilewright._models.observers import forward_origin, origin
from tilewright._models.sdpa import is_stock_sdpa, why_stock
from tilewright._models.settling import settled
from tilewright._models.swapping import Settings, active_role, has_only_device_hook, stock_class
from tilewright._runtime.torch_internals import (
    children_of,
    has_backward_or_global_hooks,
    is_compiled,
    own_forward_hooks,
)

MASK_FUNCTIONS = ("create_causal_mask", "create_sliding_window_causal_mask")
_MASKING = "transformers.masking_utils"
# Where the modules come from that treat each token alike, wherever it is in the batch.
_TOKENWISE = (
    *(f"torch.nn.modules.{name}." for name in ("module", "container", "linear", "dropout", "activation")),
    "torch.nn.modules.normalization.",
    "torch.distributed.algorithms._checkpoint.",
    "transformers.",
    "peft.tuners.lora.",
    "peft.tuners.ia3.",
    "peft.utils.",
    "bitsandbytes.",
    "tilewright.",
)
_BLIND_HOOKS = ("torch.distributed.fsdp.", "torch.distributed._composable.", "transformers.utils.output_capturing")
_NOT_OURS = "the attention is not ours"

_Path = tuple[str, ...]


class _Survey(NamedTuple):
    """What follows from a backbone's structure."""

    unable: str
    watched: str
    attentions: list[_Path]
    hooked: list[_Path]  # a fingerprint counts hooks, and does not say whose they are


def why_by_config(config: Any, settings: Settings) -> str:
    if settings.padding == "keep":
        return 'padding is "keep"'
    if config._attn_implementation != "sdpa" or not settings.skip.isdisjoint(("attention", "attention_varlen")):
        return _NOT_OURS
    causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    return "" if causal else "the attention is not causal"


def why_padded(backbone: Any, modeling: Any, tokens: Tensor, options: dict[str, Any]) -> str:
    """Empty if this call's layers can run on packed sequences."""
    settings, config = backbone.__dict__["_tilewright"], backbone.config
    if why := why_by_config(config, settings):
        return why
    if tokens.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    if options.get("is_causal") is False or options.get("encoder_hidden_states") is not None:
        return "the attention is not causal"
    if not (is_stock_sdpa(modeling.ALL_ATTENTION_FUNCTIONS.get("sdpa")) and has_stock_masks(modeling)):
        return "transformers' attention or mask functions are replaced"
    softcap = getattr(config, "attn_logit_softcapping", None)
    if why := why_stock(tokens, {"softcap": softcap} | options):
        return why

    survey, strict = _surveyed(backbone), settings.padding == "auto"
    if why := survey.unable or (survey.watched if strict else ""):
        return why
    for path in survey.attentions:
        attention = vars(_at(backbone, path))
        if "attention" in attention["_tilewright"].skip or not attention.get("is_causal"):
            return _NOT_OURS
    for path in survey.hooked:
        for hook in own_forward_hooks(_at(backbone, path)):
            home = getattr(getattr(hook, "func", hook), "__module__", None) or ""
            if home.startswith("peft."):
                return "PEFT treats the rows differently"
            if strict and not home.startswith(_BLIND_HOOKS):
                return f"{_name(path)} has a hook"
    if strict and hasattr(modeling, "rotate_half") and not has_stock_rotary(modeling):
        return "apply_rotary_pos_emb or rotate_half is wrapped or replaced"
    return ""


def has_stock_masks(modeling: Any) -> bool:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    functions = {name: vars(modeling)[name] for name in MASK_FUNCTIONS if name in vars(modeling)}
    functions["sdpa_mask"] = ALL_MASK_ATTENTION_FUNCTIONS["sdpa"]
    return all(origin(function) == f"{_MASKING}.{name}" for name, function in functions.items())


def _at(module: nn.Module, path: _Path) -> Any:
    return functools.reduce(lambda owner, name: children_of(owner)[name], path, module)


def _name(path: _Path) -> str:
    return ".".join(path) or "the backbone"


def _tree(module: nn.Module | None, path: _Path, above: tuple[nn.Module, ...] = ()) -> Iterator[tuple[_Path, Any]]:
    if module is not None and module not in above:
        yield path, module
        for name, child in children_of(module).items():
            if name != "parametrizations":  # they see weights only
                yield from _tree(child, (*path, name), (*above, module))


def _is_tokenwise(module: Any) -> bool:
    kind = type(module)
    sharded = any(base.__name__ == "FSDPModule" for base in kind.__bases__)
    forward = origin(stock_class(module).forward) if sharded else forward_origin(module)
    origins = forward, *(origin(getattr(kind, name)) for name in ("__call__", "_call_impl"))
    return all(each.startswith(_TOKENWISE) for each in origins) and not _has_own_forward(module)


def _has_own_forward(module: Any) -> bool:
    return "forward" in vars(module) and not has_only_device_hook(module)


def _survey(backbone: Any) -> _Survey:
    """The embeddings and the rotary tables are left out: they get the padded batch either way."""
    role, children = backbone._tilewright_role, children_of(backbone)
    if role.layers not in children or role.norm not in children:
        return _Survey("its layers or its last norm are not modules", "", [], [])
    inside = [entry for name in (role.layers, role.norm) for entry in _tree(children[name], (name,))]
    modules = [((), backbone), *inside]
    attentions = [path for path, each in inside if active_role(each, Attention) and not _has_own_forward(each)]

    unable = watched = ""
    if len({path[1] for path in attentions}) < len(children_of(children[role.layers])):
        unable = _NOT_OURS
    for path, module in reversed(modules):
        if is_compiled(module):
            unable = f"{_name(path)} is compiled"
        elif has_backward_or_global_hooks(module):
            watched = f"{_name(path)} has a hook"
        elif not _is_tokenwise(module):
            watched = f"{_name(path)} is wrapped, or of a kind that we do not know"
    return _Survey(unable, watched, attentions, [path for path, module in modules if own_forward_hooks(module)])


_surveyed = settled(_survey)
