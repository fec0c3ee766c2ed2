"""The spectral ops in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime import checks
from tilewright._runtime.primitive import runs_directly
from tilewright._runtime.torch_internals import functorch_active

_SMALLEST_ENVELOPE = 1e-11  # PyTorch's


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def norm_factor(n: int, norm: str | None, inverse: bool) -> float:
    return n**-0.5 if norm == "ortho" else 1 / n if (norm == "forward") != inverse else 1.0


def vendor_fft(name: str, x: Tensor, n: int, dim: int, norm: str | None) -> Tensor:
    """One of `torch.fft`'s transforms, also for the empty tensors that its libraries refuse."""
    if x.numel():
        return getattr(torch.fft, name)(x, n, dim, norm)
    shape = list(x.shape)
    shape[dim] = n // 2 + 1 if name == "rfft" else n
    zeros = x.sum(dim, keepdim=True).expand(shape).to(torch.promote_types(x.dtype, torch.complex64))
    return (zeros.real if name == "irfft" else zeros).clone()


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return vendor_fft("fft", _widened(input), n or input.shape[dim], dim, norm)


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return vendor_fft("ifft", _widened(input), n or input.shape[dim], dim, norm)


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    return vendor_fft("rfft", _widened(input), n or input.shape[dim], dim, norm)


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    x, n = _widened(input).movedim(dim, -1), n or 2 * (input.shape[dim] - 1)
    if x.is_complex():
        x = torch.complex(x.real, torch.where(2 * torch.arange(x.shape[-1], device=x.device) % n == 0, 0.0, x.imag))
    return vendor_fft("irfft", x, n, -1, norm).movedim(-1, dim)


def end_weights(x: Tensor, first: float, last: float) -> Tensor:
    """Ones along `x`'s last axis, but for these two."""
    index = torch.arange(x.shape[-1], device=x.device)
    ones = x.new_ones(x.shape[-1], dtype=torch.promote_types(x.dtype, torch.float32))
    return ones.masked_fill(index == x.shape[-1] - 1, last).masked_fill(index == 0, first)


def inverse_cosine(kind: int, norm: str | None) -> tuple[int, str]:
    """The type and norm of the DCT that undoes this one."""
    return {2: 3, 3: 2}.get(kind, kind), "backward" if norm == "forward" else "ortho" if norm == "ortho" else "forward"


def dct(x: Tensor, type: int = 2, dim: int = -1, norm: str | None = None) -> Tensor:
    """Every type is `2 Σ x[n] cos(2π (n + a)(k + b) / period)` with its own weights at the ends."""
    wide = _widened(x).movedim(dim, -1)
    n = wide.shape[-1]
    a, b, period = 0.5 * (type in (2, 4)), 0.5 * (type in (3, 4)), 2 * (n - 1 if type == 1 else n)
    inner, outer = (math.sqrt(0.5), math.sqrt(0.5)) if norm == "ortho" else (0.5, 1.0)
    wide = wide * end_weights(wide, 1.0 if a else inner, inner if type == 1 else 1.0)
    angles = torch.arange(n, dtype=wide.dtype, device=x.device) * (-2 * math.pi / period)
    spectrum = vendor_fft("fft", wide * torch.exp(1j * b * angles), period, -1, None)[..., :n]
    y = (spectrum * torch.exp(1j * a * (angles - 2 * math.pi * b / period))).real * 2 * norm_factor(period, norm, False)
    return (y * end_weights(y, 1.0 if b else outer, outer if type == 1 else 1.0)).movedim(-1, dim).to(x.dtype)


def idct(x: Tensor, type: int = 2, dim: int = -1, norm: str | None = None) -> Tensor:
    kind, norm = inverse_cosine(type, norm)
    return dct(x, kind, dim, norm)


def stft_padding(n_fft: int, win_length: int, center: bool, align_to_window: bool | None) -> int:
    """The samples added at each end."""
    return n_fft // 2 if center else (n_fft - win_length) // 2 if align_to_window else 0


def padded(x: Tensor, amount: int, mode: str) -> Tensor:
    rows = x.reshape(math.prod(x.shape[:-1]), 1, x.shape[-1])
    return F.pad(rows, (amount, amount), mode).view(*x.shape[:-1], x.shape[-1] + 2 * amount)


def full_window(window: Tensor | None, win_length: int, n_fft: int, beside: Tensor, dtype: torch.dtype) -> Tensor:
    """The window, rectangular by default, at the centre of `n_fft` samples and no coarser than `dtype`."""
    window = beside.new_ones(win_length, dtype=dtype) if window is None else window
    window, spare = window.to(torch.promote_types(window.dtype, dtype)), n_fft - win_length
    return F.pad(window, (spare // 2, spare - spare // 2)) if spare else window


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    win_length = win_length or n_fft
    amount = stft_padding(n_fft, win_length, center, align_to_window)
    frames = padded(_widened(input), amount, pad_mode if center else "constant").unfold(
        -1, n_fft, hop_length or n_fft // 4
    )
    frames = frames * full_window(window, win_length, n_fft, input, torch.float32)
    onesided = not frames.is_complex() if onesided is None else onesided
    spectrum = vendor_fft("rfft" if onesided else "fft", frames, n_fft, -1, "ortho" if normalized else None).mT
    return spectrum if return_complex is None or return_complex else torch.view_as_real(spectrum)


def checked_envelope(envelope: Tensor) -> Tensor:
    """The windows' summed squares, with NaN where they vanish. That raises wherever it is cheap to see."""
    vanishes = envelope.abs() < _SMALLEST_ENVELOPE
    visible = runs_directly([envelope]) and (envelope.is_cpu or (envelope.is_cuda and checks.debugging()))
    if visible and not functorch_active() and vanishes.any():
        sample = int(vanishes.nonzero()[0])
        raise ValueError(f"istft: window must overlap to cover every sample; got no weight at sample {sample}")
    return envelope.masked_fill(vanishes, math.nan)


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    signals = (ifft if return_complex else irfft)(input.mT, n_fft, -1, "ortho" if normalized else None)
    window = full_window(window, win_length or n_fft, n_fft, input, signals.real.dtype)
    hop, frames, offset = hop_length or n_fft // 4, input.shape[-1], n_fft // 2 if center else 0
    total = n_fft + hop * (frames - 1)
    length = total - 2 * offset if length is None else length

    def overlap_add(pieces: Tensor) -> Tensor:
        summed = torch.ops.aten.unfold_backward(pieces, (*pieces.shape[:-2], total), pieces.ndim - 2, n_fft, hop)
        return summed[..., offset : offset + length]

    y = overlap_add(signals * window) / checked_envelope(overlap_add(window.square().expand(frames, n_fft)))
    return F.pad(y, (0, length - y.shape[-1]))


def spectral_filter(xf: Tensor, hf: Tensor) -> Tensor:
    return _widened(xf) * _widened(hf)


def spectral_conv(x: Tensor, w: Tensor) -> Tensor:
    length = x.shape[-1] + w.shape[-1] - 1
    period, wide = 1 << (length - 1).bit_length(), torch.promote_types(_widened(x).dtype, w.dtype)
    product = rfft(x.to(wide), period) * rfft(w.to(wide), period)
    return vendor_fft("irfft", product, period, -1, None)[..., :length].to(x.dtype)
