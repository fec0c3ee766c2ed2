"""The paged KV cache."""

__all__: list[str] = []
