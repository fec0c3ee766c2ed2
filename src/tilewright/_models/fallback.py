"""Stock code broadcasts and converts more freely than our ops do, and a patched model must run wherever it does."""

from collections.abc import Callable
from typing import Any

import torch

from tilewright._runtime import scope
from tilewright._runtime.boundary import StorageError


def or_stock(ours: Callable[..., Any], stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`ours` on these arguments, or `stock` if an op refuses them, which it does before it touches anything."""
    try:
        return ours(*args, **kwargs)
    except StorageError:
        raise
    except (TypeError, ValueError) as refusal:
        if scope.this_thread.backend:
            raise
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        try:
            result = stock(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:
            raise refusal from failure  # ours names the argument
        scope.note(f"stock code ran, since {refusal}")
        return result
