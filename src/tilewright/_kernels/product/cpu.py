"""Hands a product to the C++, which plans it for itself."""

import torch
from torch import Tensor

from tilewright._kernels.formats.cpu_decode import packed_arguments
from tilewright._kernels.formats.operand import Operand
from tilewright._kernels.product.operands import STORE, Epilogue
from tilewright._kernels.product.plans import MatmulTile, Plan
from tilewright._runtime.cpu import kernels

# In the order of Kernel in product.h.
_KERNELS = ("panels", "dot", "axpy", "packed dot", "int8 dot", "int8 panels", "AMX panels", "AMX dot")


def decodes(a: Tensor, b: Operand, epilogue: Epilogue) -> bool:
    """Whether `multiply` should be given `b` as it is, and not expanded."""
    return True


def plan(a: Tensor, b: Tensor | Operand, out: Tensor, epilogue: Epilogue = STORE) -> Plan:
    found, reason = out.new_empty(4, dtype=torch.int64), out.new_zeros(256, dtype=torch.uint8)
    if isinstance(b, Operand):
        kernels.matmul_packed_plan(a, out, epilogue.bias, found, reason, b.transposed, *packed_arguments(b))
    else:
        kernels.matmul_plan(a, b, out, epilogue.bias, found, reason)
    kernel, *tile = found.tolist()
    return Plan(_KERNELS[kernel], bytes(reason.tolist()).rstrip(b"\0").decode(), MatmulTile(*tile))


def multiply(a: Tensor, b: Tensor | Operand, out: Tensor, epilogue: Epilogue = STORE) -> None:
    if isinstance(b, Operand):
        kernels.matmul_packed(a, out, epilogue.bias, epilogue.accumulate, b.transposed, *packed_arguments(b))
    else:
        kernels.matmul(a, b, out, epilogue.bias, epilogue.accumulate)
