"""Spectral ops. Kernels see a complex tensor as real, with (re, im) pairs along its last axis."""

from tilewright._ops.spectral.convolution import spectral_conv

__all__ = ["spectral_conv"]
