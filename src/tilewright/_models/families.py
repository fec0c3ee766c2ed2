"""The modules that we know, and the role of each. A module is known by the `forward` that it runs, not by its name."""

import inspect

from torch import nn

from tilewright._models import attention, head
from tilewright._models.lora_role import LoRALinear
from tilewright._models.padding_backbone import Backbone
from tilewright._models.quantized_bnb import FourBitLinear
from tilewright._models.recognition import UNKNOWN, experts, layers, mlps, norms
from tilewright._models.swapping import Role, stock_class
from tilewright._models.torch_modules import Linear, TorchNorm

# The end of a class's name, and its role. None marks a module that we know to have nothing to gain.
_Roles = dict[str, Role | None]

_LLAMA: _Roles = {
    "Model": Backbone(),
}
_GEMMA3 = {"TextModel" if suffix == "Model" else suffix: role for suffix, role in _LLAMA.items()}
_GPT2: _Roles = {
    "Model": Backbone("h", "ln_f"),
}

# transformers' name for the family, the prefix of its classes, and their roles.
_FAMILIES = [
    ("llama", "Llama", _LLAMA),
    ("mistral", "Mistral", _LLAMA),
    ("qwen2", "Qwen2", _LLAMA),
    ("qwen3", "Qwen3", _LLAMA),
    ("smollm3", "SmolLM3", _LLAMA),
    ("gemma", "Gemma", _LLAMA),
    ("gemma2", "Gemma2", _LLAMA),
    ("gemma3", "Gemma3", _GEMMA3),
    ("phi3", "Phi3", _LLAMA),
    ("olmo2", "Olmo2", _LLAMA),
    ("granite", "Granite", _LLAMA),
    ("gpt2", "GPT2", _GPT2),
    ("mixtral", "Mixtral", _LLAMA),
    ("qwen3_moe", "Qwen3Moe", _LLAMA),
]

_ROLES = {
    (f"transformers.models.{family}.modeling_{family}", f"{prefix}{suffix}.forward"): role
    for family, prefix, roles in _FAMILIES
    for suffix, role in roles.items()
} | {
    ("transformers.pytorch_utils", "Conv1D.forward"): Linear(transposed=True),
    ("peft.tuners.lora.layer", "Linear.forward"): LoRALinear(),
    ("peft.tuners.lora.bnb", "Linear4bit.forward"): LoRALinear(),
    ("bitsandbytes.nn.modules", "Linear4bit.forward"): FourBitLinear(),
    ("torch.nn.modules.linear", "Linear.forward"): Linear(),
    ("torch.nn.modules.normalization", "RMSNorm.forward"): TorchNorm("rms_norm"),
    ("torch.nn.modules.normalization", "LayerNorm.forward"): TorchNorm("layer_norm"),
    ("torch.nn.modules.normalization", "GroupNorm.forward"): TorchNorm("group_norm"),
}
_RECOGNISERS = (
    experts.recognise,
    attention.recognise,
    norms.recognise,
    mlps.recognise,
    layers.recognise,
    experts.recognise_holder,
)
# Users expect a word about modules with such names.
_EXPECTED_SUFFIXES = ("Norm", "MLP", "Attention", "Experts", "CausalLM", "LMHeadModel", "Generation")


def role_of(module: nn.Module) -> Role | str | None:
    """The module's role; or why it has none; or None where nobody would expect one."""
    body = inspect.unwrap(vars(stock_class(module))["forward"])
    source, name = getattr(body, "__globals__", {}).get("__name__", ""), getattr(body, "__qualname__", "")
    if (source, name) in _ROLES:
        return _ROLES[source, name]
    if found := head.recognise(module):
        return found
    if source.startswith("peft.tuners.") and hasattr(module, "base_layer"):
        return "PEFT's own code runs this kind of adapter"
    if source.partition(".")[0] in ("tilewright", "peft"):
        return None
    reasons = []
    for recognise in () if source.startswith("torch.") else _RECOGNISERS:
        if isinstance(found := recognise(module), Role):
            return found
        reasons += [] if found is None else [found]
    if reasons:
        return next(filter(None, reasons), None)
    return UNKNOWN if type(module).__name__.endswith(_EXPECTED_SUFFIXES) else None
