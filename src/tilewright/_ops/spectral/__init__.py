"""Spectral ops."""

__all__: list[str] = []
