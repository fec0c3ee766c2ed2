"""`quantize_model` and `dequantize_model`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tilewright._kernels.formats import NAMES
from tilewright._models.quantized import HEAD, along_k, replace_parameter, set_packed, survey
from tilewright._models.quantized_weight import PackedWeight
from tilewright._models.report import Report, check_model
from tilewright._ops.quantize import QuantizedTensor, check_groups, quantize
from tilewright._runtime import checks

_OP = "quantize_model"


@dataclass(repr=False)
class QuantizeReport(Report):
    """`packed` maps a weight's name to its format, and `left` to why it has none. The sizes are all parameters'."""

    packed: dict[str, str]
    left: dict[str, str]
    bytes_before: int
    bytes_after: int
    function = _OP

    def __repr__(self) -> str:
        sizes = f"The parameters took {self.bytes_before / 2**20:,.1f} MiB, and take {self.bytes_after / 2**20:,.1f}."
        left = {name: f"{_kind(name)}: {why}" for name, why in self.left.items()}
        lines = [] if self.packed else ["Nothing was packed."]
        return "\n".join([*lines, *self._tables({"Packed:": self.packed, "Left alone:": left}), sizes])


def _kind(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".base_layer").rpartition(".")[2]


def quantize_model(
    model: nn.Module,
    format: str,
    *,
    group_size: int | tuple[int, int] | None = None,
    symmetric: bool = True,
    activations: str | None = None,
    skip: Iterable[str] | str = (HEAD,),
) -> QuantizeReport:
    """Pack the weights of `model`'s linear layers and experts in `format`: in place, one at a time, and frozen.

    `group_size` and `symmetric` are `quantize`'s. `activations="int8"` lets a CPU use integer dot products. `skip`
    names modules or weights to leave, as "down_proj" or "layers.0"; "lm_head" is the head, whatever its name. An
    embedding is packed only with a head that is tied to it. Print the result to see what changed.
    """
    check_model(_OP, model)
    checks.one_of(_OP, "format", format, NAMES)
    group_size = check_groups(_OP, torch.empty(0, 0), format, None, group_size, symmetric)
    checks.one_of(_OP, "activations", activations, (None, "int8"))
    candidates, before = survey(model, skip), _size(model)
    names = [each.name for each in candidates if not each.why_left]
    for name in names:
        weight = model.get_parameter(name).detach()
        if weight.numel() and not weight.is_meta and not torch.stack(weight.aminmax()).isfinite().all():
            raise ValueError(f"{_OP}: {name} must be finite; got a NaN or an infinity. The model is unchanged")

    with _saying_how_far(_OP, model, names, packing=True):
        for name in names:
            values = along_k(model, name, model.get_parameter(name).detach())
            q = pack(values, format, group_size=group_size, symmetric=symmetric)
            set_packed(model, name, q, activations=activations)
            del values  # which frees the dense weight before the next is packed
    groups = "" if group_size is None else ", by rows" if group_size == -1 else f", in groups of {group_size}"
    scheme = format + groups + ", with zero points" * (not symmetric) + ", int8 activations" * bool(activations)
    left = {each.name: each.why_left for each in candidates if each.why_left}
    return QuantizeReport(dict.fromkeys(names, scheme), left, before, _size(model))


def dequantize_model(model: nn.Module) -> None:
    """Put its values in place of each packed weight, as a frozen parameter. Adapters can be merged into those."""
    check_model("dequantize_model", model)
    names = [name for name, each in model.named_parameters() if type(each) is PackedWeight]
    with _saying_how_far("dequantize_model", model, names, packing=False), torch.inference_mode(False):
        for name in names:
            weight: Any = model.get_parameter(name)
            replace_parameter(model, weight, nn.Parameter(weight.expanded().contiguous(), requires_grad=False))


def pack(values: Tensor, format: str, **options: Any) -> QuantizedTensor:
    """`quantize`, but each matrix of a stack gets a scale of its own, and needs only its own working memory."""
    if values.ndim == 2 or not len(values):
        return quantize(values, format, **options)
    each = [quantize(matrix, format, **options) for matrix in values]
    names = [name for name in ("data", "block_scales", "zero_points") if getattr(each[0], name) is not None]
    parts: Any = {name: torch.stack([getattr(q, name) for q in each]) for name in names}
    if each[0].group_size is None and not format.startswith("mx"):  # the others' scale is 1
        parts["scale"] = torch.stack([q.scale.expand(values.shape[1]) for q in each])
    return replace(each[0], **parts, shape=values.shape)


def _size(model: nn.Module) -> int:
    return int(sum(each.numel() * each.element_size() for each in model.parameters()))


@contextmanager
def _saying_how_far(op: str, model: nn.Module, names: Sequence[str], *, packing: bool) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        rest = [name for name in names if (type(model.get_parameter(name)) is PackedWeight) != packing]
        state = (
            f"{op} stopped {f'at {rest[0]}' if rest else 'at its end'}, with {len(names) - len(rest)} of {len(names)} "
            f"weights {'packed' if packing else 'expanded'}. The model runs as it is, and the same call does the rest"
        )
        error.args = (f"{error}\n{state}".lstrip(),)
        raise
