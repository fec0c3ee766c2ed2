"""The short-time Fourier transform and its inverse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._ops.spectral import reference
from tilewright._ops.spectral.fourier import hermitian_inverse
from tilewright._ops.spectral.frames import frame, overlap_add
from tilewright._ops.spectral.signals import PACKAGE, count, real_view, traced
from tilewright._ops.spectral.transform import transform
from tilewright._runtime import checks
from tilewright._runtime.registry import Op

STFT = Op("stft", PACKAGE, reference.stft, vendor_part="FFT")
ISTFT = Op("istft", PACKAGE, reference.istft, vendor_part="FFT")


@STFT.public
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
    """`torch.stft`: (..., L) to (..., frequencies, frames), complex unless `return_complex` is False.

    It also takes 16-bit input, which gives complex64, and any number of leading axes.
    """
    parts = real_view("stft", "input", input)
    n_fft, hop, win_length, window_parts = _check_frames("stft", input, n_fft, hop_length, win_length, window)
    checks.one_of("stft", "pad_mode", pad_mode, ("reflect", "constant", "replicate", "circular"))
    is_complex = input.is_complex() or (window is not None and window.is_complex())
    if is_complex and onesided:
        raise ValueError("stft: onesided must not be True for a complex input or window; got True")
    if center and align_to_window is not None:
        raise ValueError(f"stft: align_to_window must be None unless center is False; got {align_to_window}")
    length, offset = input.shape[-1], reference.stft_padding(n_fft, win_length, center, align_to_window)
    mode = pad_mode if center else "constant"
    shortest = max(n_fft - 2 * offset, {"reflect": offset + 1, "circular": offset}.get(mode, 1))
    if length < shortest:
        raise ValueError(f"stft: input must have at least {shortest} samples for these options; got {length}")

    route = STFT.choose(
        parts, window_parts, unsupported="the input or the window is complex" if is_complex else traced()
    )
    if route.fallback:
        options = (center, pad_mode, normalized, onesided, return_complex, align_to_window)
        return route.fallback(input, n_fft, hop, win_length, window, *options)
    hop = torch.sym_min(hop, length + 2 * offset)  # any longer gives the same one frame, and could overflow
    frames = 1 + (length + 2 * offset - n_fft) // hop
    if mode in ("replicate", "circular"):
        input, offset = reference.padded(input, offset, mode), 0
    window = reference.full_window(window, win_length, n_fft, input, torch.float32)
    scale = n_fft**-0.5 if normalized else 1.0
    windowed = frame(route, input, window, frames, n_fft, hop, offset, mode == "reflect", scale)
    spectrum = transform("stft", "rfft" if onesided is None or onesided else "fft", windowed, n_fft).mT
    return spectrum if return_complex is None or return_complex else torch.view_as_real(spectrum)


@ISTFT.public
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
    """`torch.istft`: complex (..., frequencies, frames) to (..., L).

    A sample that no window covers raises on a CPU; on a GPU or compiled, where checking would synchronise, it is NaN.
    """
    parts = real_view("istft", "input", input, None, 2)
    if not input.is_complex():
        raise TypeError(f"istft: input must be a complex tensor; got {checks.describe(input)}")
    n_fft, hop, win_length, window_parts = _check_frames("istft", input, n_fft, hop_length, win_length, window)
    terms, frames = input.shape[-2:]
    onesided = terms != n_fft if onesided is None else onesided
    expected = n_fft // 2 + 1 if onesided else n_fft
    if terms != expected or frames == 0:
        raise ValueError(f"istft: input must have {expected} frequencies and a frame; got shape {tuple(input.shape)}")
    if hop > win_length:
        raise ValueError(f"istft: hop_length must be at most win_length, {win_length}; got {hop}")
    if return_complex and onesided:
        raise ValueError("istft: return_complex must be False for a one-sided input; got True")
    if window is not None and window.is_complex() and not return_complex:
        raise TypeError(f"istft: window must be real unless return_complex is True; got {checks.describe(window)}")
    offset, total = n_fft // 2 if center else 0, n_fft + hop * (frames - 1)
    length = total - 2 * offset if length is None else count("istft", "length", length)

    route = ISTFT.choose(parts, window_parts, unsupported="the result is complex" if return_complex else traced())
    if route.fallback:
        options = (center, normalized, onesided, length, return_complex)
        return route.fallback(input, n_fft, hop, win_length, window, *options)
    window = reference.full_window(window, win_length, n_fft, input, torch.float32)
    covered = torch.sym_min(length, total - offset)
    envelope = overlap_add(route, window.expand(frames, n_fft), window, None, covered, hop, offset, 1.0, torch.float32)
    envelope = reference.checked_envelope(envelope)
    if covered < length:
        envelope = F.pad(envelope, (0, length - covered), value=1.0)
    signals = hermitian_inverse(route, parts.transpose(-3, -2), n_fft, n_fft**-0.5 if normalized else 1 / n_fft)
    return overlap_add(route, signals, window, envelope, length, hop, offset, 1.0, torch.float32)


def _check_frames(op: str, input: Tensor, n_fft: Any, hop: Any, win_length: Any, window: Any) -> tuple[Any, ...]:
    """The three lengths with their defaults, and the window's real view."""
    n_fft = count(op, "n_fft", n_fft)
    hop = count(op, "hop_length", n_fft // 4 if hop is None else hop)
    win_length = count(op, "win_length", n_fft if win_length is None else win_length)
    if win_length > n_fft:
        raise ValueError(f"{op}: win_length must be at most n_fft, {n_fft}; got {win_length}")
    if window is None:
        return n_fft, hop, win_length, None
    parts = real_view(op, "window", window, input)
    checks.shape(op, "window", window, (win_length,))
    return n_fft, hop, win_length, parts
