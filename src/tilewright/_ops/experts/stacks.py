"""The experts' weights, dense or packed, on their way through a primitive.

A primitive takes a packed stack's bytes in the weight's own place, and the rest among its `packing` arguments.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright._kernels.formats.operand import Operand, Parts
from tilewright._kernels.product.operands import one_dense_axis

_OTHER_PARTS = Parts._fields[1:]
_NO_PARTS = (None,) * len(_OTHER_PARTS)


class PackedStack(Operand):
    """Matrices of (E, K, N). They are packed along K if `transposed`, and along N otherwise."""

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, _ = self.data.shape
        return (experts, self.width, rows) if self.transposed else (experts, rows, self.width)

    @property
    def mT(self) -> Any:
        return self.T

    def of_experts(self, experts: int | slice) -> Operand:
        parts = self.parts._asdict().items()
        some: Any = {name: part[experts] for name, part in parts if part is not None and part.ndim}
        return Operand._make(self._replace(**some))


Stack = Tensor | PackedStack


def packing_schema(*names: str) -> str:
    parts = "".join(f"Tensor? {name}_{part}, " for name in names for part in _OTHER_PARTS)
    return f"{parts}str formats, SymInt[] layouts"


def flatten(*stacks: Tensor | Operand | None) -> tuple[list[Any], list[Any]]:
    """What stands in each weight's place, and the arguments of `packing_schema`."""
    heads: list[Any] = []
    parts: list[Any] = []
    formats, layouts = [], []
    for stack in stacks:
        if isinstance(stack, Operand):
            head, *others = stack.parts
            heads.append(head)
            parts += others
            formats.append(stack.format.name)
            layouts += [stack.width, stack.group_size, int(stack.int8_activations), int(stack.transposed)]
        else:
            heads.append(stack)
            parts += _NO_PARTS
            formats.append("")
    return heads, [*parts, ",".join(formats), layouts]


def unflatten(heads: Sequence[Tensor | None], packing: Sequence[Any], *, exact: bool = False) -> list[Any]:
    """The stacks, each with a dense axis. With `exact`, as for gradients, none allows int8 activations."""
    *parts, formats, layouts = packing
    stacks: list[Any] = []
    for head, format in zip(heads, formats.split(","), strict=True):
        others, parts = parts[: len(_OTHER_PARTS)], parts[len(_OTHER_PARTS) :]
        if head is None or not format:
            stacks.append(head if head is None else one_dense_axis(head))
            continue
        width, group_size, int8_activations, transposed, *layouts = layouts
        operand = Parts(head, *others).operand(format, width, group_size, bool(int8_activations) and not exact)
        stacks.append(PackedStack._make(operand.T if transposed else operand))
    return stacks
