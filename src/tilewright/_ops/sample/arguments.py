"""The checks that the ops on rows of logits share."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.sample.records import Options
from tilewright._runtime import checks

_MOST_TOKENS = 2**30  # the kernels hold an id in 32 bits


def check_logits(op: str, logits: Any, name: str = "logits") -> None:
    checks.floating(op, name, logits)
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"{op}: {name} must have shape (B, V), with V at least 1; got {tuple(logits.shape)}")


def too_wide(logits: Tensor) -> str:
    """Why the kernels cannot take this vocabulary; empty if they can."""
    return "the vocabulary has over 2^30 tokens" if logits.shape[-1] > _MOST_TOKENS else ""


def check_exact(op: str, name: str, value: Any, beside: Tensor, dtype: torch.dtype, *shape: int) -> None:
    """`value` is a contiguous tensor of this dtype and shape, in which -1 is any size."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a {dtype} tensor; got {checks.describe(value)}")
    checks.dtype(op, name, value, dtype)
    if value.ndim == len(shape):
        shape = tuple(found if size == -1 else size for size, found in zip(shape, value.shape, strict=True))
    checks.shape(op, name, value, shape)
    if value.device != beside.device:
        raise checks.wrong_device(op, name, value, beside)
    if not value.is_contiguous():
        raise ValueError(f"{op}: {name} must be contiguous; got strides {value.stride()}")


def check_seeds(op: str, seeds: Any, beside: Tensor, draws: int) -> None:
    shape = (draws, 2) if isinstance(seeds, Tensor) and seeds.ndim == 2 else (2,)
    check_exact(op, "seeds", seeds, beside, torch.int64, *shape)


def options_of(op: str, logits: Tensor, temperature: Any, top_k: Any, top_p: Any, min_p: Any, **rest: Any) -> Options:
    """Each is None, a number, or a tensor with one value or one a row. `rest` is more fields of the record."""
    temperatures, temperature = _real(op, "temperature", temperature, logits, 1.0, checks.LARGEST)
    top_ps, top_p = _real(op, "top_p", top_p, logits, 1.0, 1.0)
    min_ps, min_p = _real(op, "min_p", min_p, logits, 0.0, 1.0)
    top_ks = None
    if isinstance(top_k, Tensor):
        checks.indices(op, "top_k", top_k, logits)
        top_ks, top_k = _by_row(op, "top_k", top_k if top_k.itemsize >= 4 else top_k.int(), logits), None
    top_k = 0 if top_k is None else min(checks.integer(op, "top_k", top_k, 0), _MOST_TOKENS)
    return Options(temperatures, top_ks, top_ps, min_ps, temperature, top_k, top_p, min_p, **rest)


def _real(op: str, name: str, value: Any, logits: Tensor, default: float, most: float) -> tuple[Tensor | None, float]:
    if not isinstance(value, Tensor):
        return None, default if value is None else checks.number(op, name, value, 0.0, most)
    (checks.indices if value.dtype in checks.INDEX_DTYPES else checks.floating)(op, name, value, logits)
    return _by_row(op, name, value.detach().float(), logits), default


def _by_row(op: str, name: str, value: Tensor, logits: Tensor) -> Tensor:
    if value.ndim:
        checks.shape(op, name, value, logits.shape[:1])
    return value.expand(logits.shape[0]).contiguous()


def check_values(op: str, options: Options) -> None:
    """Reads the tensors, so it is only for those on a CPU, or for debugging."""
    limits = {"temperature": checks.LARGEST, "top_k": math.inf, "top_p": 1.0, "min_p": 1.0}
    for (name, most), values in zip(limits.items(), options, strict=False):
        if isinstance(values, Tensor) and values.numel() and (values.is_cpu or (values.is_cuda and checks.debugging())):
            for extreme in values.aminmax():
                checks.number(op, name, extreme.item(), 0.0, most)
