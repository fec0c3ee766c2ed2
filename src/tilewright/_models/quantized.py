"""A model's packed weights.

Modules keep their classes. A packed weight is a frozen parameter, a `PackedWeight`, under the name and with the shape
and dtype of the dense one. So `named_parameters` and `state_dict` hold it as one entry, whose `quantized()` is the
`QuantizedTensor`. Stock code runs on it unchanged: an op that has no packed form reads the expanded values, and
autograd saves only the packed ones. Writing to it raises, so initialisers must be kept away.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from tilewright._models.quantized_weight import Holding, PackedWeight
from tilewright._models.swapping import stock_class
from tilewright._ops.quantize.tensor import QuantizedTensor, check_consistent
from tilewright._runtime import checks
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import children_of, own_parameters, parameter_of, pytree

HEAD = "lm_head"
_SHORTEST_ROW = 5  # Gemma 3n mixes its four streams with layers whose weights it clamps in place
_ROUTERS = ("gate", "router", "shared_expert_gate")
_UNDER_ADAPTERS = ("base_layer", "original_module")


def set_packed(model: nn.Module, name: str, q: QuantizedTensor, *, activations: str | None = None) -> None:
    """Puts `q` in place of the parameter of this qualified name, and of every other name that is tied to it.

    `q` is (N, K) or (E, N, K), whichever way round the module holds it. It keeps its device, and reads as the
    parameter's dtype. The parameter may be on the meta device.
    """
    check_consistent(name, q)
    checks.one_of(name, "activations", activations, (None, "int8"))
    path, _, attribute = name.rpartition(".")
    old = own_parameters(module := model.get_submodule(path)).get(attribute)
    if old is None or old.ndim not in (2, 3) or not old.is_floating_point():
        raise ValueError(f"{name} must be a matrix of floats, or a stack of them; got {checks.describe(old)}")
    transposed = _is_transposed(module)
    if tuple(q.shape) != (shape := (*old.shape[:-2], *old.shape[-2:][:: -1 if transposed else 1])):
        raise ValueError(f"{name}: the packed weight must have shape {shape}; got {tuple(q.shape)}")
    with torch.inference_mode(False):  # or no backward could save it
        q = pytree.tree_map_only(Tensor, lambda part: (part.clone() if part.is_inference() else part).contiguous(), q)
        replace_parameter(model, old, nn.Parameter(PackedWeight(q, Holding(old.dtype, transposed, activations)), False))


def replace_parameter(model: nn.Module, old: Tensor, new: nn.Parameter) -> None:
    for table in map(own_parameters, model.modules()):
        table.update({name: new for name, each in table.items() if each is old})


def packed_weights(model: nn.Module) -> dict[str, QuantizedTensor]:
    """By the names of `named_parameters`, which has a tied weight once. Each is packed along K, and is no copy."""
    return {name: each.quantized() for name, each in model.named_parameters() if isinstance(each, PackedWeight)}


def packed_of(module: nn.Module, name: str) -> PackedWeight | None:
    """The module's own parameter, if it is packed.

    Its `quantized()` and its cached `operand` are (..., N, K), and its `holding` has the rest.
    """
    weight = parameter_of(module, name)
    return weight if type(weight) is PackedWeight else None


def weights_to_quantize(model: nn.Module, skip: Iterable[str] | str = (HEAD,)) -> list[str]:
    """The names of the weights of linear layers and the stacks of experts that can be packed, a tied one once."""
    return [each.name for each in survey(model, skip) if not each.why_left]


def along_k(model: nn.Module, name: str, values: Tensor) -> Tensor:
    """These `values` for the parameter of that name, as (..., N, K)."""
    return values.mT if _is_transposed(model.get_submodule(name.rpartition(".")[0])) else values


def _is_conv1d(module: nn.Module) -> bool:
    kind = stock_class(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _is_transposed(module: nn.Module) -> bool:
    return _is_conv1d(module) or bool(vars(module).get("is_transposed"))


class Candidate(NamedTuple):
    name: str
    why_left: str  # empty if it can be packed


class _Holder(NamedTuple):
    """One of the names that a parameter has."""

    name: str
    module: nn.Module
    why_left: str
    is_head: bool


def survey(model: nn.Module, skip: Iterable[str] | str) -> list[Candidate]:
    """Each matrix and stack of matrices among the parameters, but for those of adapters."""
    skipped = [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    paths = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for each in skipped:
        if not isinstance(each, str):
            raise TypeError(f"quantize_model: skip must be a list of module names; got {checks.describe(each)}")
        if each != HEAD and not any(_is_inside(path, each) for path in paths):
            raise ValueError(f"quantize_model: each name in skip must be a module's or a weight's; got {each!r}")

    holders: dict[int, list[_Holder]] = {}
    for weight, holder in _holders(model, "", router=False, head=False):
        if any(_is_inside(holder.name, each) or (each == HEAD and holder.is_head) for each in skipped):
            holder = holder._replace(why_left="named in skip")
        holders.setdefault(id(weight), []).append(holder)
    return list(map(_decide, holders.values()))


def _is_inside(path: str, name: str) -> bool:
    return f".{name}." in f".{path}." or f".{name}." in f".{path}.".replace(".base_layer.", ".")


def _decide(holders: list[_Holder]) -> Candidate:
    """An embedding follows the layer that it is tied to."""
    deciding = [each for each in holders if each.why_left != "an embedding"] or holders
    return Candidate(deciding[0].name, next((each.why_left for each in deciding if each.why_left), ""))


def _holders(module: nn.Module, prefix: str, *, router: bool, head: bool) -> Iterator[tuple[Tensor, _Holder]]:
    for name, weight in own_parameters(module).items():
        if weight is not None and weight.ndim in (2, 3):
            yield weight, _Holder(prefix + name, module, "a router" if router else _why_left(module, name), head)
    children = children_of(module)
    adapted = type(module).__module__.startswith("peft.") and not children.keys().isdisjoint(_UNDER_ADAPTERS)
    backbone = getattr(type(module), "base_model_prefix", None)  # transformers' heads stand beside it
    for name, child in children.items():
        if child is not None and (not adapted or name in _UNDER_ADAPTERS):
            routes = router or (name in _ROUTERS and "experts" in children)
            beside = backbone in children and name != backbone and not _is_tower(child)
            yield from _holders(child, f"{prefix}{name}.", router=routes, head=head or beside)


def _is_tower(module: nn.Module) -> bool:
    """Such as a vision encoder beside the backbone. A head has no list of layers."""
    return any(isinstance(each, nn.ModuleList) for each in module.modules())


def _why_left(module: Any, name: str) -> str:
    weight = own_parameters(module)[name]
    if type(weight) is PackedWeight:
        return f"packed already, in {weight.quantized().format}"
    if isinstance(module, nn.Embedding):
        return "an embedding"
    is_layer = name == "weight" and weight.ndim == 2 and (stock_class(module) is nn.Linear or _is_conv1d(module))
    is_stack = weight.ndim == 3 and "is_transposed" in vars(module)  # transformers' experts say how they lie
    if type(weight) not in PLAIN_TYPES or weight.dtype not in checks.FLOAT_DTYPES:
        return f"quantized or sharded already: a {type(weight).__name__} of {weight.dtype}"
    if not (is_layer or is_stack) or is_parametrized(module):
        return "no weight of a plain linear layer, nor a stack of experts that we know"
    if not weight.numel():
        return "it is empty"
    if is_layer and weight.shape[0 if _is_conv1d(module) else 1] < _SHORTEST_ROW:
        return "its rows are too short to repay their scales"
    return "offloaded" if getattr(vars(module).get("_hf_hook"), "offload", False) else ""
