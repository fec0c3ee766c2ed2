"""The FFT inside the spectral ops: the vendor's, unless `use_backend` asks for our kernels.

Ours is Cooley and Tukey's method with a matrix product for each radix, and Bluestein's for lengths that have no small
factor. It serves any length, and is not tuned for speed.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._kernels.product import differentiable
from tilewright._ops.spectral import reference
from tilewright._ops.spectral.product import SPECTRAL_FILTER, multiply
from tilewright._ops.spectral.signals import from_pairs, to_pairs
from tilewright._runtime import scope
from tilewright._runtime.layout import next_power_of_2
from tilewright._runtime.registry import OPS

_LARGEST_RADIX = 64


def transform(op: str, name: str, x: Tensor, n: int) -> Tensor:
    """`torch.fft`'s "fft", "ifft", "rfft" or "irfft" of `n` points along the last axis, with no normalisation."""
    backend = scope.forced_kernels()
    if backend is None or not x.numel():
        if x.numel():
            scope.record_vendor(op, "FFT", "the vendor's is faster")
        return reference.vendor_fft(name, x, n, -1, "forward" if name.startswith("i") else "backward")
    if name == "irfft":
        x = torch.cat((x, x[..., 1 : (n + 1) // 2].flip(-1).conj()), -1)
    spectrum = _dft(backend, x.to(torch.complex64), 1 if name.startswith("i") else -1)
    return (spectrum[..., : n // 2 + 1] if name == "rfft" else spectrum.real if name == "irfft" else spectrum).clone()


def _dft(backend: str, x: Tensor, sign: int) -> Tensor:
    n = int(x.shape[-1])
    if n == 1:
        return x
    radix = max(factor for factor in range(1, _LARGEST_RADIX + 1) if n % factor == 0)
    if radix == 1:
        return _bluestein(backend, x, sign)
    rest, digit = n // radix, torch.arange(radix, device=x.device)
    roots = _roots(sign * digit[:, None] * digit, radix)
    matrix = torch.stack((to_pairs(roots), to_pairs(1j * roots)), 1).flatten(0, 1)  # for the real and imaginary parts
    columns = to_pairs(x.unflatten(-1, (radix, rest)).mT.contiguous())
    route = getattr(OPS["matmul"], backend)  # not the public function, which would obey autocast and show in explain
    terms = from_pairs(differentiable.multiply(route, columns, matrix, None, False, False))
    if rest > 1:
        twiddles = _roots(sign * torch.arange(rest, device=x.device)[:, None] * digit, n)
        terms = _dft(backend, _times(backend, terms, twiddles).mT, sign).mT
    return terms.flatten(-2)


def _bluestein(backend: str, x: Tensor, sign: int) -> Tensor:
    n = x.shape[-1]
    period, index = next_power_of_2(2 * n - 1), torch.arange(n, device=x.device)
    chirp = _roots(sign * index * index, 2 * n)
    taps = torch.cat((chirp, chirp.new_zeros(period - 2 * n + 1), chirp[1:].flip(0))).conj() / period
    padded = from_pairs(F.pad(to_pairs(_times(backend, x, chirp)), (0, 2 * (period - n))))
    circular = _dft(backend, _times(backend, _dft(backend, padded, -1), _dft(backend, taps, -1)), 1)
    return _times(backend, circular[..., :n], chirp)


def _roots(exponents: Tensor, order: int) -> Tensor:
    """exp(2πi exponents / order), rounded once."""
    angles = (exponents % order).double() * (2 * math.pi / order)
    return torch.complex(angles.cos().float(), angles.sin().float())


def _times(backend: str, a: Tensor, b: Tensor) -> Tensor:
    return from_pairs(multiply(getattr(SPECTRAL_FILTER, backend), to_pairs(a.contiguous()), to_pairs(b), False))
