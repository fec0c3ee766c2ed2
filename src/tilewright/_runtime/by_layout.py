"""Decisions that follow from the layouts of tensors, made once for each. A GPU often waits for such Python."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tilewright._C import layout_signature
from tilewright._runtime import targets

Decide = TypeVar("Decide", bound=Callable[..., Any])

_MOST_LAYOUTS = 1024


def by_layout(decide: Decide) -> Decide:
    """`decide` takes constants, tensors and tuples of those. It may read each tensor's device, dtype, shape, strides
    and alignment to 16 bytes, and must return no tensor."""
    known: dict[bytes | None, Any] = {}

    @functools.wraps(decide)
    def look_up(*arguments: Any) -> Any:
        key = None if targets.override else layout_signature(arguments)
        try:
            return known[key]
        except KeyError:
            pass
        decision = decide(*arguments)
        if len(known) >= _MOST_LAYOUTS:
            known.clear()
        if key is not None:
            known[key] = decision
        return decision

    return cast(Decide, look_up)
