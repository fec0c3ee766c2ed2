"""How one module instance is patched: its class becomes a subclass of the same name with another `forward`.

Unlike a `forward` set on the instance, a subclass survives `deepcopy`, pickling and `DataParallel`, and receives the
wrappers that transformers and FSDP2 add at class level. Subclasses are shared; the options are on the instance.
"""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.observers import forward_origin, without_wrappers
from tilewright._runtime import scope
from tilewright._runtime.boundary import with_own_code
from tilewright._runtime.torch_internals import jit_trace

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Settings:
    skip: frozenset[str]
    keep_logits: bool
    skip_logits: bool | None = None  # a trainer's choice, for as long as one of its calls lasts
    padding: str = "auto"
    precision: str | None = None
    float8_rows: int = 0  # only for a module whose own products run in float8: the fewest that gain on a GPU


@dataclass(frozen=True)
class Role:
    """What a kind of module does once patched. Stock code runs while something that it `assumes` has changed."""

    keywords: ClassVar[tuple[str, ...]] = ()  # that users may give our `forward`, and the stock one must not get
    assumes: tuple[Assumption, ...] = field(default=(), kw_only=True, repr=False)

    def build(self, stock: Forward) -> Forward:
        """The new `forward`, given the stock one. It runs only while the module is patched."""
        raise NotImplementedError

    def methods(self, base: Any) -> dict[str, Any]:
        """What else the subclass of `base` overrides. These are called after `unpatch` too."""
        return {}

    def ops(self, module: Any) -> tuple[str, ...]:
        """The ops that the module will call."""
        raise NotImplementedError

    def float8_shapes(self, module: Any) -> list[tuple[int, ...]]:
        """Of the module's own matrices, or stacks of them, if it can multiply by them in float8."""
        return []

    def skipped(self, module: Any, settings: Settings) -> bool:
        return settings.skip.issuperset(self.ops(module))

    def describe(self, module: Any, settings: Settings) -> str:
        return ", ".join(op for op in self.ops(module) if op not in settings.skip)

    def note(self, module: Any, settings: Settings) -> str:
        return ""

    def works_under_its_wrappers(self, module: Any, settings: Settings) -> bool:
        """Whether there is a gain although the instance has a `forward` of its own."""
        return has_only_device_hook(module)

    def obstacle(self, module: Any, settings: Settings) -> str:
        """Why this module must be left alone; empty if it can be patched."""
        replaced = "forward" in vars(module) and settings_of(module) is None
        if replaced and not self.works_under_its_wrappers(module, settings):
            advice = "; it is a Hub kernel, so load the model with use_kernels=False" * ("_kernel_repo" in vars(module))
            return f"another library has replaced its forward{advice}"
        if is_parametrized(module) and settings_of(module) is None:
            return "it is parametrized"  # removing a parametrization would take off our class in place of its own
        stock = without_wrappers(stock_class(module).forward)
        if stock is None or not all(_wrapped_cell(wrapper) is not None for wrapper in _wrappers(stock)):
            return "another library has wrapped its class's forward"
        return "named in skip" if self.skipped(module, settings) else ""


def settings_of(module: Any) -> Settings | None:
    return module.__dict__.get("_tilewright")


def settings_in(model: Any) -> Settings | None:
    """The options that `model`, or a part of it, was patched with."""
    found = next((settings for module in model.modules() if (settings := settings_of(module))), None)
    return found and Settings(found.skip, found.keep_logits, padding=found.padding, precision=found.precision)


def stock_class(module: nn.Module) -> Any:
    """The class that defines the module's own `forward`, under ours and under FSDP2's."""
    for base in type(module).__mro__:
        forward = vars(base).get("forward")
        inherited = (
            len(base.__mro__) > 2 and forward is not None and "FSDPModule" in (b.__name__ for b in base.__bases__)
        )
        if forward is not None and "_tilewright_role" not in vars(base) and not inherited:
            return base
    return nn.Module


def body_of(module: nn.Module) -> Any:
    """Its own `forward`, without decorators and wrappers."""
    return inspect.unwrap(vars(stock_class(module))["forward"])


def patched_class(module: nn.Module, role: Role) -> type:
    current: Any = type(module)
    if "_tilewright_role" in vars(current) and current.forward is current._tilewright_forward:
        current = current._tilewright_base
    # A class that was derived from ours, as FSDP2 does, needs only its settings back.
    if hasattr(current, "_tilewright_role"):
        return current
    return _subclass(current, role, without_wrappers(current.forward))


@functools.cache
def _subclass(base: Any, role: Role, known: Forward) -> type:
    """Ours stands in for `known`, and steps aside whenever `base` has another `forward`."""
    ours, assumes = role.build(known), role.assumes

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Someone's wrapper may still hold this function after unpatch.
        if "_tilewright" in self.__dict__:
            if base.forward is not known:
                scope.note(f"{base.__name__} ran stock code, since its class's forward is wrapped or replaced")
            elif assumes and (name := changed(assumes, self)):
                scope.note(f"{base.__name__} ran stock code, since its {name} is wrapped or replaced")
            elif jit_trace():
                scope.note("stock code ran under torch.jit.trace, so that the trace loads without Tilewright")
            else:
                return ours(self, *args, **kwargs)
        return base.forward(self, *args, **{name: value for name, value in kwargs.items() if name not in role.keywords})

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _restore, (base,), self.__getstate__()

    def set_state(self: Any, state: dict[str, Any]) -> None:
        base.__setstate__(self, state)
        if _has_its_state(self):
            _recognise_again(self)

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members: dict[str, Any] = {"forward": functools.update_wrapper(with_own_code(forward), known)}
    members |= {"__reduce_ex__": reduce, "__setstate__": set_state}
    marks = {"_tilewright_role": role, "_tilewright_base": base, "_tilewright_known": known}
    kind = type(base)(base.__name__, (base,), names | role.methods(base) | members | marks)
    kind._tilewright_class, kind._tilewright_forward = kind, kind.forward
    return kind


@dataclass(frozen=True)
class _Loading(Role):
    """Of a copy, until it has its state; or until its first call, if a module inside it got its state later."""

    def build(self, stock: Forward) -> Forward:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            kind = type(module)
            _recognise_again(module)
            return (stock if type(module) is kind else type(module).forward)(module, *args, **kwargs)

        return forward


def _has_its_state(module: nn.Module) -> bool:
    """Not where the copy began at a module inside it, which refers back to it."""
    try:
        list(module.modules())
    except AttributeError:
        return False
    return True


def _restore(stock: Any, role: Role | None = None) -> Any:
    """Models that were saved whole name this function and `Settings`. Older ones name their roles too."""
    known = without_wrappers(stock.forward)
    return object.__new__(stock if known is None else _subclass(stock, _Loading(), known))


def _recognise_again(module: nn.Module) -> None:
    """The model may have been saved under a transformers whose code does something else."""
    from tilewright._models import late_adapters  # these import this module
    from tilewright._models.families import role_of

    late_adapters.watch()  # perhaps nothing has been patched in this process
    settings = settings_of(module)
    swap_out(module)
    if settings is not None and isinstance(role := role_of(module), Role):
        swap_in(module, patched_class(module, role), settings)


def is_suspended(kind: Any) -> bool:
    """Whether a wrapper on the stock class keeps this patched class from running our `forward`."""
    return kind._tilewright_base.forward is not kind._tilewright_known


def swap_in(module: nn.Module, patched: type, settings: Settings) -> None:
    _set_class(module, patched)
    module.__dict__["_tilewright"] = settings


def swap_out(module: nn.Module) -> None:
    module.__dict__.pop("_tilewright", None)
    kind: Any = type(module)
    if "_tilewright_role" in vars(kind) and kind.forward is kind._tilewright_forward:  # or it holds someone's wrapper
        _set_class(module, kind._tilewright_base)


def change_settings(module: nn.Module, **changes: Any) -> None:
    """Nothing happens to a module that is not patched."""
    if (settings := settings_of(module)) is not None:
        module.__dict__["_tilewright"] = replace(settings, **changes)


def drop_leftover_forward(module: nn.Module) -> None:
    """Libraries undo a wrapper by binding the class's `forward` to the instance, where it would hide another class's.

    accelerate's `unwrap_model` goes further down, and binds the function that is inside the decorators and ours.
    """
    bound = vars(module).get("forward")
    if type(bound) is types.MethodType and bound.__self__ is module:
        forward = type(module).forward
        if bound.__func__ is forward or (bound.__func__ is inspect.unwrap(forward) and forward_origin(module)):
            del module.forward


def has_only_device_hook(module: Any) -> bool:
    """Whether accelerate's `device_map` hook is all that stands around the `forward` of the module's class."""
    hook, outer, inner = (vars(module).get(name) for name in ("_hf_hook", "forward", "_old_forward"))
    return (
        type(hook).__name__ == "AlignDevicesHook"
        and getattr(getattr(outer, "func", None), "__module__", "") == "accelerate.hooks"
        and getattr(inner, "__func__", None) is type(module).forward
    )


def _set_class(module: Any, kind: Any) -> None:
    if has_only_device_hook(module):  # it looks this up on each call
        module._old_forward = types.MethodType(kind.forward, module)
    module.__class__ = kind


def _wrappers(function: Any) -> list[Any]:
    """The decorators' functions around the one that was written, outermost first."""
    return [function, *_wrappers(function.__wrapped__)] if hasattr(function, "__wrapped__") else []


def _wrapped_cell(wrapper: Any) -> int | None:
    cells = getattr(wrapper, "__closure__", None) or ()
    return next((i for i, cell in enumerate(cells) if cell.cell_contents is wrapper.__wrapped__), None)


def _copy(function: Any, names: dict[str, Any], closure: Any) -> Forward:
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_body(stock: Forward, body: Forward) -> Forward:
    """`body` inside copies of the decorators that `stock` has, which differ between transformers' releases."""
    for wrapper in reversed(_wrappers(stock)):
        position = _wrapped_cell(wrapper)
        closure = tuple(types.CellType(body) if i == position else cell for i, cell in enumerate(wrapper.__closure__))
        body = _copy(wrapper, wrapper.__globals__, closure)
    return body


def with_globals(stock: Forward, **replacements: Any) -> Forward:
    """A copy of `stock` that sees `replacements` in place of those names of its module."""
    return with_body(stock, with_names(inspect.unwrap(stock), replacements))


def with_names(function: Any, replacements: dict[str, Any]) -> Forward:
    """The same for a function's own code, whatever that wraps."""
    # With a __name__, torch.compile would look the names up in the real module.
    names = {name: value for name, value in function.__globals__.items() if name != "__name__"} | replacements
    return _copy(function, names, function.__closure__)


class StandIn:
    """Passed as `self` to a stock `forward`, to replace some attributes of the module for one call and one thread."""

    def __init__(self, module: Any, **replacements: Any) -> None:
        self._module, self._replacements = module, replacements

    def __getattr__(self, name: str) -> Any:
        return self._replacements[name] if name in self._replacements else getattr(self._module, name)


def module_behind(module: Any) -> Any:
    return module._module if type(module) is StandIn else module


def active_role(module: Any, kind: type | types.UnionType) -> Any:
    """The module's role, if it is patched as a `kind` and our `forward` is all that its class would run."""
    current = type(module)
    # Not from its `__dict__`, which the compiler cannot read once the traced code has changed any dict.
    role = current._tilewright_role if getattr(current, "_tilewright_class", None) is current else None
    if not (isinstance(role, kind) and "_tilewright" in module.__dict__):
        return None
    return role if current.forward is current._tilewright_forward and not is_suspended(current) else None
