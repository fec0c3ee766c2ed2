"""Low-precision formats."""

__all__: list[str] = []
