"""Fourier and cosine transforms, the STFT, and convolution."""

from tilewright._ops.spectral.convolution import spectral_conv
from tilewright._ops.spectral.cosine import dct, idct
from tilewright._ops.spectral.fourier import fft, ifft, irfft, rfft
from tilewright._ops.spectral.product import spectral_filter
from tilewright._ops.spectral.short_time import istft, stft

__all__ = ["dct", "fft", "idct", "ifft", "irfft", "istft", "rfft", "spectral_conv", "spectral_filter", "stft"]
