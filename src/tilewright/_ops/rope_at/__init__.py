"""RoPE at given positions."""

__all__: list[str] = []
