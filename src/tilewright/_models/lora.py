"""PEFT's LoRA layers."""

from typing import Any

from tilewright._models.observers import forward_origin, origin, unobserved
from tilewright._models.settling import child_of, settled
from tilewright._ops.lora.reference import Adapter
from tilewright._runtime import scope
from tilewright._runtime.torch_internals import children_of, parameter_of

WATCHED = "a part of it is hooked, wrapped or no plain layer"
_LAYERS = ("peft.tuners.lora.layer.Linear.forward", "peft.tuners.lora.bnb.Linear4bit.forward")
_LINEAR = "torch.nn.modules.linear.Linear.forward"
_DROPOUT, _IDENTITY = "torch.nn.modules.dropout.Dropout.forward", "torch.nn.modules.linear.Identity.forward"
_TABLES = ("lora_A", "lora_B", "lora_dropout")
_HELPERS = ("_cast_input_dtype", "_check_forward_args")


def is_lora(layer: Any) -> bool:
    return forward_origin(layer) in _LAYERS


def has_plain_parts(layer: Any) -> bool:
    """Whether nobody could tell if a LoRA layer's adapters were not called."""
    a, b, dropouts = tables = [child_of(layer, name) for name in _TABLES]
    if any(table is None for table in tables):
        return False
    if any(
        name in vars(layer) or not origin(getattr(type(layer), name, None)).startswith("peft.") for name in _HELPERS
    ):
        return False
    matrices, dropouts = [*children_of(a).values(), *children_of(b).values()], children_of(dropouts).values()
    return (
        all(forward_origin(each) == _LINEAR and not children_of(each) for each in matrices)
        and all(forward_origin(each) in (_DROPOUT, _IDENTITY) for each in dropouts)
        and all(map(unobserved, (*matrices, *dropouts)))
    )


_settled_parts = settled(has_plain_parts)


def note_peft_ran(why: str) -> None:
    scope.note(f"PEFT ran an adapter, since {why}")


def adapters_of(layer: Any) -> tuple[Adapter, ...] | None:
    """Those that act now in a LoRA layer; None if PEFT must run it."""
    if _settled_parts(layer):
        return read_adapters(layer)
    note_peft_ran(WATCHED)
    return None


def read_adapters(layer: Any) -> tuple[Adapter, ...] | None:
    """As `adapters_of`, for a layer that `has_plain_parts`."""
    if is_idle(layer):
        return None if would_unmerge(layer) else ()
    parts, found = children_of(layer), []
    for name in layer.active_adapters:
        if name in (first := children_of(parts["lora_A"])):
            second, dropout = children_of(parts["lora_B"])[name], children_of(parts["lora_dropout"])[name]
            scale, dropout_p = layer.scaling[name], vars(dropout).get("p", 0.0) if dropout.training else 0.0
            if why := why_peft_runs(layer, name):
                note_peft_ran(why)
                return None
            a, b = parameter_of(first[name], "weight"), parameter_of(second, "weight")
            found.append(Adapter(a, b, float(scale), float(dropout_p)))
    return tuple(found)


def is_idle(layer: Any) -> bool:
    """Whether no adapter of this PEFT layer adds anything to what its base gives."""
    return layer.disable_adapters or layer.merged


def would_unmerge(layer: Any) -> bool:
    """Whether PEFT's forward must run, to take disabled adapters out of the base again."""
    return layer.disable_adapters and layer.merged


def why_not_scale(layer: Any, name: str) -> str:
    return "" if type(layer.scaling[name]) in (float, int) else "the adapter's scale is no plain number"


def why_peft_runs(layer: Any, name: str) -> str:
    """Why this adapter is more than two matrices, a scale and a dropout; empty if it is not."""
    if name in layer.lora_variant:
        return f"it is a {type(layer.lora_variant[name]).__name__}"
    parts = children_of(layer)
    for table in ("lora_A", "lora_B"):
        if parameter_of(children_of(parts[table])[name], "bias") is not None:
            return "it has a bias of its own"
    return why_not_scale(layer, name)
