"""The modules that we know, and the role of each. A module is known by the `forward` that it runs, not by its name."""

import inspect

from torch import nn

from tilewright._models.attention import Attention
from tilewright._models.head import CausalLM
from tilewright._models.layer import PreNormLayer
from tilewright._models.mlp import GatedMLP
from tilewright._models.norm import Norm
from tilewright._models.swapping import Role, stock_class
from tilewright._models.torch_modules import Linear, TorchNorm

_LLAMA: dict[str, Role] = {
    "RMSNorm": Norm(),
    "MLP": GatedMLP(),
    "Attention": Attention(),
    "DecoderLayer": PreNormLayer(),
    "ForCausalLM": CausalLM(),
}

# transformers' name for the family, the prefix of its classes, and their roles.
_FAMILIES = [("llama", "Llama", _LLAMA)]

_ROLES = {
    (f"transformers.models.{family}.modeling_{family}", f"{prefix}{suffix}.forward"): role
    for family, prefix, roles in _FAMILIES
    for suffix, role in roles.items()
} | {
    ("torch.nn.modules.linear", "Linear.forward"): Linear(),
    ("torch.nn.modules.normalization", "RMSNorm.forward"): TorchNorm("rms_norm"),
    ("torch.nn.modules.normalization", "LayerNorm.forward"): TorchNorm("layer_norm"),
    ("torch.nn.modules.normalization", "GroupNorm.forward"): TorchNorm("group_norm"),
}
# Users expect a word about modules with such names.
_EXPECTED_SUFFIXES = ("Norm", "MLP", "Attention", "Layer", "Block", "ForCausalLM", "LMHeadModel")


def role_of(module: nn.Module) -> Role | str | None:
    """The module's role; or why it has none; or None where nobody would expect one."""
    body = inspect.unwrap(stock_class(module).forward)
    source = getattr(body, "__globals__", {}).get("__name__", "")
    role = _ROLES.get((source, getattr(body, "__qualname__", "")))
    if role is None and source != "tilewright.nn" and type(module).__name__.endswith(_EXPECTED_SUFFIXES):
        return "its forward is not one that we know"
    return role
