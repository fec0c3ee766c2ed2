import torch
from torch import Tensor


def product(a: Tensor, b: Tensor, out: Tensor, *, accumulate: bool = False, bias: Tensor | None = None) -> None:
    if a.is_meta:
        return
    if a.is_cpu:
        result = torch.mm(a.float(), b.float(), out=torch.empty(out.shape))
        out.copy_(result + (out if accumulate else 0 if bias is None else bias))
        return
    wider = {"out_dtype": out.dtype} if out.dtype != a.dtype else {}
    if accumulate or bias is not None:
        torch.addmm(out if accumulate else bias, a, b, out=out, **wider)
    else:
        torch.mm(a, b, out=out, **wider)
