"""Attention modules. The stock `forward` runs as written, and finds our functions under the names that it calls."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._models.swapping import Forward, Role, Settings, StandIn, with_globals
from tilewright._ops.rope import rope

_ROTARY = "apply_rotary_pos_emb"


@dataclass(frozen=True)
class Attention(Role):
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("rope",)

    def obstacle(self, module: Any, settings: Settings) -> str:
        body = inspect.unwrap(type(module).forward)
        if _ROTARY not in body.__code__.co_names:
            return f"its forward does not call {_ROTARY}"
        if not _is_stock(body.__globals__[_ROTARY]):
            return f"another library has replaced {_ROTARY}"
        return super().obstacle(module, settings)

    def build(self, stock: Forward) -> Forward:
        stock_rotary = inspect.unwrap(stock).__globals__[_ROTARY]

        def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
            # The stock function broadcasts more freely, and widens q and k to the tables' dtype.
            if args or kwargs or cos.ndim != 3 or cos.shape[1] != q.shape[2]:
                return stock_rotary(q, k, cos, sin, *args, **kwargs)
            if q.dtype != cos.dtype:
                return tuple(x.to(torch.promote_types(x.dtype, cos.dtype)) for x in rope(q, k, cos, sin))
            return rope(q, k, cos, sin)

        with_our_functions = with_globals(stock, **{_ROTARY: rotary})

        def forward(module: Any, *args: Any, tilewright_projected: Any = None, **kwargs: Any) -> Any:
            if tilewright_projected is not None:  # the layer computed these together with its norm
                known = zip(self.inputs, tilewright_projected, strict=True)
                module = StandIn(module, **{name: lambda _, result=result: result for name, result in known})
            return with_our_functions(module, *args, **kwargs)

        return forward


def _is_stock(rotary: Any) -> bool:
    # With the `kernels` package installed, transformers wraps the function in a module.
    function = inspect.unwrap(getattr(rotary, "forward", rotary))
    return getattr(function, "__module__", "").partition(".")[0] in ("transformers", "kernels")
