"""What `explain` is told of a product's plan."""

from torch import Tensor

from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.product import plan
from tilewright._runtime import scope


def note_unrounded(x: Tensor, weight: Operand) -> None:
    """Tells `explain` if a CPU may round the matrix `x` to int8 for this (K, N) weight, and will not."""
    if weight.int8_activations and scope.this_thread.records and x.is_cpu and scope.forced_kernels() != "triton":
        columns = len(weight.data) if weight.transposed else weight.width
        chosen = plan(x.new_empty((1, x.shape[1])), weight, x.new_empty((1, columns)))
        if not chosen.kernel.startswith("int8"):
            scope.note(f"with {weight.format} weights, {chosen.reason.rpartition('; ')[2]}")
