"""The products of attention's primitives, from their arguments."""

import math
from typing import Any

from torch import Tensor

from tilewright._runtime.registry import PLAIN_TYPES


def _pairs(q: Tensor, k: Tensor, cu_q: Tensor | None, cu_k: Any) -> int:
    """Of a query and a key in one sequence, over all heads. Like PyTorch's count, it takes no notice of masks."""
    if cu_q is None:
        return math.prod(q.shape[:3]) * k.shape[2]
    if type(cu_q) not in PLAIN_TYPES:  # a fake tensor has no lengths to read
        return q.shape[0] * q.shape[1] * k.shape[0] // max(cu_q.shape[0] - 1, 1)
    return q.shape[1] * int((cu_q.long().diff() * cu_k.long().diff()).sum())


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, slopes: Any, sinks: Any, seed: Any, cu_q: Any, cu_k: Any, *_: Any
) -> int:
    return 2 * _pairs(q, k, cu_q, cu_k) * (q.shape[-1] + v.shape[-1])


def backward(
    dout: Any,
    dlse: Any,
    out: Any,
    lse: Any,
    residue: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Any,
    slopes: Any,
    sinks: Any,
    seed: Any,
    cu_q: Any,
    cu_k: Any,
    *_: Any,
) -> int:
    return 2 * _pairs(q, k, cu_q, cu_k) * (3 * q.shape[-1] + 2 * v.shape[-1])


def paged(q: Tensor, k: Tensor, v: Tensor, table: Tensor, kv_lens: Tensor, cu_q: Any, *_: Any) -> int:
    pairs = q.shape[0] * table.shape[1] * k.shape[1]
    if type(kv_lens) in PLAIN_TYPES:
        pairs = int((kv_lens.long() * (1 if cu_q is None else cu_q.diff())).sum())
    return 2 * pairs * q.shape[1] * (q.shape[-1] + v.shape[-1])
