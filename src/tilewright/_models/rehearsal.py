"""The one way in which a model's kernels are compiled ahead, for training and for generation."""

from collections.abc import Callable

import torch

from tilewright._runtime import checks, scope, targets
from tilewright._runtime.registry import HAS_TRITON


def compile_ahead(rehearse: Callable[[], None], device: torch.device) -> None:
    """Compiles the kernels that `rehearse` would launch on this GPU, if it can, and runs none."""
    # Under `debugging`, ops would read what no kernel has written.
    if HAS_TRITON and not (targets.unknown_triton() or checks.debugging()):
        from tilewright._kernels.gpu.compiling import compile_launches_of

        with torch.cuda.device(device), scope.unexplained():
            compile_launches_of(rehearse)
