"""When a call of an encoder, a tower or an encoder-decoder stays on PyTorch's kernel.

On an NVIDIA GPU that kernel is as fast as ours on the same work, and costs the host half as much. So ours must skip
most of a large call, or spare many launches.
"""

from typing import Any

import torch
from torch import Tensor

from tilewright._models.attention_masked import read_mask
from tilewright._models.attention_pieces import pieces_beside
from tilewright._ops.attention import ATTENTION
from tilewright._runtime import scope
from tilewright._runtime.layout import product_dtype

LEAST_WORK = 2**34  # batch × heads × queries × keys × head size; less takes an H100 no longer than its host
FEWEST_PIECES = 16
_WITH_DROPOUT, _IN_FLOAT32 = 2, 8  # how many times slower our kernels are for each pair that they visit
_WHY = "PyTorch's fused attention is faster in encoders and their decoders, unless most of a large call is masked"


def is_on_nvidia(q: Tensor) -> bool:
    return q.is_cuda and torch.version.hip is None


def may_choose(q: Tensor) -> bool:
    forced = scope.this_thread.backend if torch.compiler.is_dynamo_compiling() else scope.forced_backend()
    return forced is None and is_on_nvidia(q)


def goes_to_the_vendor(module: Any, q: Tensor, k: Tensor, mask: Any, dropout: float, biased: bool) -> bool:
    """It does not depend on whether there are gradients."""
    if not may_choose(q) or not q.ndim == k.ndim == 4 or q.shape[3] > 256:
        return False
    if not biased and _ours_gains(module, q, k, mask, dropout):
        return False
    return ATTENTION.choose(q, prefer_vendor=_WHY).backend == "vendor"  # which tells `explain`


def _ours_gains(module: Any, q: Tensor, k: Tensor, mask: Any, dropout: float) -> bool:
    if torch.compiler.is_compiling():
        return False
    cost = _IN_FLOAT32 if product_dtype(q) is torch.float32 else _WITH_DROPOUT if dropout else 1
    if mask is None:
        return cost < _IN_FLOAT32 and pieces_beside(q) >= FEWEST_PIECES
    if q.numel() * k.shape[2] < LEAST_WORK:
        return False
    pattern = read_mask(module, mask, q, k, "route")
    return pattern is not None and pattern.exact and cost * pattern.share <= 0.5
