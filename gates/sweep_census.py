"""Counts what a stock model computes, from the PyTorch functions that it calls, to set beside the ops that we ran."""

import hashlib
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ACTIVATIONS = {"silu", "gelu", "relu", "sigmoid", "tanh", "erf"}
_ELEMENTWISE = _ACTIVATIONS | {"mul", "add", "pow", "square", "clamp", "to", "float", "type_as"}
_MOVES = {
    "view",
    "view_as",
    "reshape",
    "flatten",
    "unflatten",
    "squeeze",
    "unsqueeze",
    "expand",
    "transpose",
    "permute",
}
_MOVES |= {"contiguous", "clone", "getitem", "get", "to", "float", "type", "type_as", "dropout"}
_COUNTED = {
    **dict.fromkeys(["layer_norm", "rms_norm", "rsqrt"], "norms"),
    **dict.fromkeys(["cos", "polar"], "rope"),
    "scaled_dot_product_attention": "attention",
    "topk": "choices",
    "linalg_solve_triangular": "delta rules",
}


class _Origin(NamedTuple):
    """Of a tensor that was made element by element."""

    sources: frozenset[int]
    activated: bool


class Census(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._functions: set[str] = set()
        self._origins: dict[int, _Origin] = {}
        self._alive: list[Any] = []  # so that no id is used again

    def structure(self) -> str:
        """The same for models that compute with the same functions."""
        return hashlib.sha256(repr(sorted(self._functions - _MOVES)).encode()).hexdigest()[:8]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not isinstance(result, Tensor | tuple):
            return result
        name = function.__name__.strip("_")
        self._alive += [args, result]
        if name in _COUNTED:
            self.counts[_COUNTED[name]] += 1
        elif name == "pow" and isinstance(args[-1], float) and args[-1] == -0.5:
            self.counts["norms"] += 1
        elif name == "conv1d" and (args[1] if len(args) > 1 else kwargs["weight"]).shape[1] == 1 < args[0].shape[1]:
            self.counts["convolutions"] += 1  # of each channel by itself
        elif name == "softmax" and result.ndim > 2 and result.shape[-1] > 6:  # not a router's
            self.counts["attention"] += 1
        if isinstance(result, Tensor) and result.requires_grad:
            self._functions.add(name)
            if name.removeprefix("r") in _ELEMENTWISE or name in _ELEMENTWISE:
                self._follow(name, [x for x in args if isinstance(x, Tensor) and x.shape == result.shape], result)
        return result

    def _follow(self, name: str, operands: list[Tensor], result: Tensor) -> None:
        """A gate multiplies one tensor by an activation of another."""
        origins = [self._origins.get(id(x), _Origin(frozenset([id(x)]), False)) for x in operands]
        activated = name in _ACTIVATIONS or any(origin.activated for origin in origins)
        if name == "mul" and activated and len(origins) == 2 and origins[0].sources.isdisjoint(origins[1].sources):
            self.counts["gates"] += 1
        self._origins[id(result)] = _Origin(frozenset().union(*(origin.sources for origin in origins)), activated)
