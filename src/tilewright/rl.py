"""Policy losses."""

__all__: list[str] = []
