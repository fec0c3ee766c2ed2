"""Whether a module treats each token alike, but for the attention that it asks of transformers' interface, and a
mixer's convolution and delta rule.

Its trace, and those of the modules that it calls, are run on `Axes` in place of tensors.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from tilewright._models import mixer as mixers
from tilewright._models.assumptions import Assumption, changed
from tilewright._models.declared_kernels import SILU, Kind, declared
from tilewright._models.experts import Experts
from tilewright._models.experts_interface import is_eager, keeps_the_interface
from tilewright._models.expressions import Expr, Path, global_called, is_op, value_at
from tilewright._models.mixer import Mixer
from tilewright._models.observers import origin, without_wrappers
from tilewright._models.recognition.expert_loops import check_loop
from tilewright._models.recognition.token_axes import (
    Axes,
    Count,
    Fixed,
    MixesError,
    Opaque,
    Pieces,
    has_tokens,
    result_of,
)
from tilewright._models.rotary import written_function
from tilewright._models.settling import settled
from tilewright._models.swapping import active_role, stock_class
from tilewright._models.tracing import argument, trace, trace_forward
from tilewright._runtime.torch_internals import DISTRIBUTED_WRAPPERS, children_of

_Found = TypeVar("_Found")
_MOST_CALLS = 64

MASK = Opaque()  # a causal one
RECURRENT_MASK = Opaque()  # that of the padding alone, for a mixer
CACHE = Opaque()
SHARED = Opaque()  # a dict in which a layer leaves its keys and values for later ones
LIKE = Opaque()  # a tensor of which only the dtype and the device may be read
_INTERFACE = Opaque()
_RAISES = Opaque()
_HEADS = Count.BATCH, None, Count.LENGTH, None
_CHANNELS = Count.BATCH, None, Count.LENGTH
# These work on the last axis of their one argument.
_LINEAR_LAYERS = (
    "torch.nn.modules.linear.Linear.",
    "transformers.pytorch_utils.Conv1D.",
    "bitsandbytes.nn.modules.Linear",
)
_QUANTIZERS = "transformers.integrations."  # whose linear layers call kernels that no trace follows
_IMPLEMENTATION = "config", "_experts_implementation"
# These do to tokens what their child of that name does.
_WRAPPERS = {
    "peft.tuners.lora.": "base_layer",
    "peft.tuners.ia3.": "base_layer",
    "peft.utils.": "original_module",
    **DISTRIBUTED_WRAPPERS,
}


class RefusedError(BaseException):
    """Says why. It passes through the traced code, and the tracer."""


class UnknownError(RefusedError):
    """Some code could not be traced."""


class Attending(NamedTuple):
    """A module's call of the attention interface."""

    path: Path
    options: tuple[str, ...]  # the keywords that it adds, and that are not None


def at(module: nn.Module, path: Path) -> Any:
    return functools.reduce(lambda owner, name: children_of(owner)[name], path, module)


def name_at(path: Path) -> str:
    return ".".join(path) or "the backbone"


def is_library(value: Any) -> bool:
    """Whether it is a function or an object of transformers' that belongs to no model, or a logger."""
    home = getattr(value, "__globals__", {}).get("__name__") or type(value).__module__
    shared = home.startswith("transformers.") and not home.startswith(("transformers.models.", "transformers.activ"))
    return shared or isinstance(value, logging.Logger)


class Follower:
    """Follows calls of the descendants of `root`, and gathers what they assumed and where they attend."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.assumptions: dict[Path, dict[Assumption, None]] = {}
        self.attentions: list[Attending] = []
        self.mixers: list[Path] = []

    def assume(self, path: Path, assumptions: tuple[Assumption, ...]) -> None:
        for each in assumptions:  # those about globals are checked once for all the layers
            self.assumptions.setdefault(path if each.holder is None else (), {})[each] = None

    def call(self, path: Path, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """What the module returns. Raises `RefusedError`."""
        try:
            module = at(self.root, path)
        except KeyError:
            raise RefusedError(f"{name_at(path)} is not a module") from None
        written = origin(without_wrappers(stock_class(module).forward))
        for home, inner in _WRAPPERS.items():
            if written.startswith(home) and inner in children_of(module):
                return self.call((*path, inner), args, options)
        if self._has_known_experts(module, path):
            return _experts(path, *args, *options.values())
        if role := active_role(module, Mixer):
            return self.mixer(module, role, path, args, options)
        if written.startswith(_LINEAR_LAYERS):
            return _linear(module, path, *args, *options.values())
        try:
            return _Call(self, module, path).run(args, options)
        except UnknownError:
            if not (written.startswith(_QUANTIZERS) and hasattr(module, "out_features")) or children_of(module):
                raise
        return _linear(module, path, *args, *options.values())

    def mixer(self, module: Any, role: Mixer, path: Path, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """As our `forward` calls its code for a `Packing`: without a cache, and with a flag for each token or none."""
        if options.get(mixers.MASK) is not RECURRENT_MASK or len(args) > 1 or not role.sees_every_call:
            raise RefusedError(f"{name_at(path)} cannot be told where its sequences begin")
        options = options | dict.fromkeys(name for name in mixers.CACHES if options.get(name) is CACHE)
        results = []
        for mask in (None, Axes((Count.BATCH, Count.LENGTH))):
            mixing = _Mixing(dict(role.kernels), [])
            results.append(_Call(self, module, path, mixing).run(args, options | {mixers.MASK: mask}))
            if len(mixing.called) > len(set(mixing.called)):  # a cache has one state of each kind for it
                raise RefusedError(f"{name_at(path)} has several convolutions or delta rules")
        self.mixers.append(path)
        return results[0]

    def _has_known_experts(self, module: Any, path: Path) -> bool:
        if not keeps_the_interface(module):
            return bool(active_role(module, Experts))
        self.assume(path, (Assumption(None, _IMPLEMENTATION, module.config._experts_implementation, True),))
        return not (is_eager(module) and isinstance(check_loop(module), str))


class _Entry(NamedTuple):
    found: Any
    assumptions: tuple[tuple[Path, tuple[Assumption, ...]], ...]


_entries: Callable[[nn.Module], dict[Any, _Entry]] = settled(lambda module: {})


def remembered(module: nn.Module, key: Any, find: Callable[[Follower], _Found]) -> _Found | str:
    """What `find` gives, or why it refuses. It runs again once the module's structure or an assumption changes."""
    entries = _entries(module)
    entry = entries.get(key)
    if entry is None or any(changed(each, at(module, path)) for path, each in entry.assumptions):
        follower = Follower(module)
        try:
            found: Any = find(follower)
        except RefusedError as refusal:
            found = str(refusal)
        except Exception as error:  # anyone's modules, in shapes that no rule foresees
            return f"we cannot follow {type(module).__name__} ({type(error).__name__}: {error})"
        if len(entries) >= _MOST_CALLS:
            entries.clear()
        assumptions = tuple((path, tuple(each)) for path, each in follower.assumptions.items() if each)
        entry = entries[key] = _Entry(found, assumptions)
    return entry.found


def _linear(module: Any, path: Path, x: Any, *others: Any) -> Any:
    weight = Axes((Fixed(getattr(module, "out_features", 0)), Fixed()))
    try:
        return result_of("linear", (x, weight, *others), {})
    except MixesError:
        raise RefusedError(f"{name_at(path)} may mix tokens") from None


def _experts(path: Path, *args: Any) -> Any:
    if [getattr(each, "kinds", None) for each in args] != [(Count.ROWS, None)] * 3:
        raise RefusedError(f"{name_at(path)} may mix tokens")
    return args[0]


class Evaluation:
    """The values of a trace's expressions."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Expr, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) is tuple:
            starred = [(is_op(each, "starred"), self(each)) for each in value]
            return tuple(item for is_starred, each in starred for item in (each if is_starred else [each]))
        if type(value) is not Expr:
            return value
        if id(value) not in self._known:
            self._known[id(value)] = value, slice(*self(value.args)) if value.op == "slice" else self.of(value)
        return self._known[id(value)][1]

    def options(self, expr: Expr) -> dict[str, Any]:
        return {name: self(each) for name, each in expr.options}

    def of(self, expr: Expr) -> Any:
        raise NotImplementedError


class _Mixing(NamedTuple):
    """The kernels that will be told of the sequences, by their names; and the calls of them so far."""

    kernels: dict[str, Kind]
    called: list[Kind]


class _Call(Evaluation):
    def __init__(self, follower: Follower, module: Any, path: Path, mixing: _Mixing | None = None) -> None:
        super().__init__()
        self._follower, self._module, self._path, self._mixing = follower, module, path, mixing
        self._inputs: dict[str, Any] = {}
        self._globals: dict[str, Any] = {}

    def run(self, args: tuple[Any, ...], options: dict[str, Any], function: Any = None) -> Any:
        """The module's `forward`, or a `function` that it calls."""
        given = {name: self._given(each) for name, each in options.items()}
        ways: dict[str, Any] = {
            "opaque": is_library,
            "decide": self._decide,
            "allow_effects": True,
            "allow_errors": True,
            "assume": functools.partial(self._follower.assume, self._path),
        }
        follow = functools.partial(trace, function) if function else functools.partial(trace_forward, self._module)
        if isinstance(found := follow(*self._given(args), **given, **ways, loops=True), str):
            raise UnknownError(f"we cannot tell what {name_at(self._path)} does with its tokens: {found}")
        self._globals = {each.path[0]: each.value for each in found.assumptions if type(each.holder) is dict}
        for step in found.steps:
            self(step)
        return self(found.result)

    def _given(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._given, value))
        if value is None or type(value) in (bool, int, float, str):
            return value
        self._inputs[name := str(len(self._inputs))] = value
        return argument(name)

    def _decide(self, condition: Expr) -> bool | None:
        if has_tokens(value := self(condition)):
            raise UnknownError(f"{name_at(self._path)} branches on its tokens")
        return value if type(value) is bool else None

    def of(self, expr: Expr) -> Any:
        if expr.op == "input":
            return self._inputs[expr.args[0]]
        if expr.op == "attribute":
            value = value_at(self._module, expr.args)
            if isinstance(value, Tensor):
                return Axes(tuple(map(Fixed, value.shape)))
            return Fixed(value if type(value) is int else 0)
        if expr.op == "global":
            return Fixed()
        if expr.op == "call" and is_op(expr.args[0], "attribute"):
            return self._follower.call((*self._path, *expr.args[0].args), self(expr.args[1:]), self.options(expr))
        args, options = self(expr.args), self.options(expr)
        called = self._globals.get(name := global_called(expr))
        kernel = declared(called) if self._mixing and name in self._mixing.kernels else None
        if not kernel and (function := written_function(called)) is not called and function:
            return _Call(self._follower, self._module, self._path, self._mixing).run(args[1:], options, function)
        try:
            if kernel and self._mixing:
                self._mixing.called.append(kernel.kind)
                return _mixed(kernel.kind, kernel.bound(args[1:], options))
            rule: Callable[..., Any] | None = _RULES.get(expr.op)
            if expr.op == "call" and args[0] is _INTERFACE:
                return self._attend(expr, args[2:], options)
            if rule and (result := rule(*args)) is not NotImplemented:
                return result
            return result_of(expr.op, args, options)
        except MixesError:
            masked = any(each is MASK or each is RECURRENT_MASK for each in args)
            what = "its mask" if masked else "its cache" * any(each is CACHE for each in args)
            why = f"reads {what}" if what else f"may mix tokens, or read their places ({expr.op})"
            raise RefusedError(f"{name_at(self._path)} {why}") from None

    def _attend(self, expr: Expr, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Axes, None]:
        named = dict(zip(("query", "key", "value", "attention_mask"), args, strict=False)) | options
        heads = [named.pop(name, None) for name in ("query", "key", "value")]
        named.pop("position_ids", None)  # only flash attention reads them
        causal = named.pop("attention_mask", None) is MASK and named.get("is_causal", True) in (True, None)
        if not (causal and _are_heads(heads) and expr.args[1] == Expr("attribute") and len(args) <= 4):
            raise RefusedError(f"{name_at(self._path)} does not attend causally to its own tokens")
        if biased := [name for name, each in named.items() if type(each) is not Opaque and has_tokens(each)]:
            raise RefusedError(f"{name_at(self._path)} gives its attention {biased[0]}")
        added = [name for name, each in named.items() if type(each) in (Axes, Fixed)]
        self._follower.attentions.append(Attending(self._path, tuple(added)))
        return Axes((Count.BATCH, Count.LENGTH, Fixed(), Fixed())), None


def _mixed(kind: Kind, given: dict[str, Any]) -> Any:
    """The result of a kernel that starts each sequence from no state."""
    tokens = Count.BATCH, Count.LENGTH
    if kind is Kind.DELTA_RULE:
        layouts = [getattr(given[name], "kinds", None) for name in ("query", "key", "value", "g", "beta")]
        stateless = given["initial_state"] is None and given["output_final_state"] is False
        if stateless and layouts == [(*tokens, None, None)] * 3 + [(*tokens, None)] * 2:
            return given["value"], None
    elif kind is Kind.CONVOLUTION and getattr(given["hidden_states"], "kinds", None) == _CHANNELS:
        plain = given["activation"] in (None, *SILU) and given.get("dilation", 1) == 1
        if plain and not has_tokens((given["weight"], given["bias"])):
            return given["hidden_states"]
    raise MixesError


def _are_heads(values: Any) -> bool:
    return type(values) in (tuple, list) and all(type(each) is Axes and each.kinds == _HEADS for each in values)


def _either(condition: Any, first: Any, second: Any) -> Any:
    if first is _RAISES or second is _RAISES:
        return second if first is _RAISES else first
    if type(first) is type(second) is tuple and len(first) == len(second):
        return tuple(map(_either, first, first, second))
    if type(first) is type(second) is Axes and first.kinds == second.kinds:
        return result_of("add", (first, second), {})
    return first if first == second else NotImplemented


def _starred(value: Any) -> Any:
    if type(value) is not tuple:
        raise MixesError
    return value


def _turn(value: Any, turn: int) -> Any:
    """Of a loop, which is traced as if it had two."""
    if type(value) is not Pieces:
        raise MixesError
    return value.each


def _is_instance(value: Any, kinds: tuple[Any, ...]) -> Any:
    """A layer's cache is one of ours, of no class that the code knows."""
    return issubclass(Tensor, kinds) if type(value) is Axes else False if value is CACHE else NotImplemented


def _update(cache: Any, *args: Any) -> Any:
    return args[:2] if cache is CACHE and len(args) > 1 and _are_heads(args[:2]) else NotImplemented


def _read_shared(owner: Any, key: Any) -> Any:
    heads = Axes(tuple(kind or Fixed() for kind in _HEADS))
    return (heads, heads) if owner is SHARED and not has_tokens(key) else NotImplemented


def _share(owner: Any, key: Any, value: Any) -> Any:
    return SHARED if owner is SHARED and not has_tokens(key) and _are_heads(value) else NotImplemented


_RULES: dict[str, Callable[..., Any]] = {
    "if": _either,
    "starred": _starred,
    "isinstance": _is_instance,
    "getattr": lambda owner, name: Fixed() if owner is LIKE and name in ("dtype", "device") else NotImplemented,
    "each": _turn,
    "raise": lambda: _RAISES,
    "dict": lambda *pairs: Opaque(),
    "get_interface": lambda *args: _INTERFACE,
    "update": _update,
    "getitem": _read_shared,
    "setitem_": _share,
}
