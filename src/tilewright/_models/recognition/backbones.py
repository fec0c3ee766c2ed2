"""What a backbone, such as `LlamaModel`, does around its layers in one kind of call."""

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from tilewright._models import recognition
from tilewright._models.expressions import Expr, Path, apply, callee, global_called, hole, is_op, match
from tilewright._models.observers import origin
from tilewright._models.recognition.tokenwise import Follower, UnknownError, at, is_library
from tilewright._models.swapping import body_of
from tilewright._models.tracing import Trace, argument, results_of, trace_forward
from tilewright._runtime.torch_internals import children_of

CAUSAL, SLIDING = MASK_FUNCTIONS = "create_causal_mask", "create_sliding_window_causal_mask"
RECURRENT = "create_recurrent_attention_mask"  # of the padding alone, for convolutions and linear attention
CACHES = "cache", "past_key_values"  # by the release
_MASK = argument("attention_mask")
_MASKING = "transformers.masking_utils"
_CONFIG, _TRAINING = Expr("attribute", ("config",)), Expr("attribute", ("training",))
# The others lay something over the causal mask.
_PLAIN_OPTIONS = frozenset(("config", "inputs_embeds", "attention_mask", "position_ids", "layer_idx", *CACHES))


class Given(NamedTuple):
    """An argument, as far as code that is traced may branch on it."""

    kind: type
    ndim: int | None = None


Signature = tuple[tuple[str, Any], ...]  # a call's keywords, each with a constant, a `Given` or a container of those


def signature_of(options: dict[str, Any]) -> Signature:
    return tuple((name, _described(value)) for name, value in options.items())


def _described(value: Any) -> Any:
    if value is None or type(value) is bool or (type(value) is int and not value):
        return value
    if isinstance(value, Tensor):
        return Given(Tensor, value.ndim)
    if type(value) is dict:
        return dict, signature_of(value)
    return (list, tuple(map(_described, value))) if type(value) in (tuple, list) else Given(type(value))


class Traced(NamedTuple):
    trace: Trace
    given: dict[Expr, Given]  # for each input


def trace_call(
    module: nn.Module, signature: Signature, opaque: Any = is_library, training: bool | None = None, **ways: Any
) -> Traced | str:
    given: dict[Expr, Given] = {}

    def stand_in(name: str, value: Any) -> Any:
        if type(value) is Given:
            given[argument(name)] = value
            return argument(name)
        if type(value) is not tuple:
            return value
        if value[0] is dict:
            return {key: stand_in(f"{name}[{key}]", each) for key, each in value[1]}
        return [stand_in(f"{name}[{number}]", each) for number, each in enumerate(value[1])]

    def decide(condition: Expr) -> bool | None:
        if condition == _TRAINING:
            return training
        args: Any = condition.args or [None]
        first, *rest = args
        if condition.op == "isinstance" and is_op(first, "input"):
            return issubclass(given[first].kind, rest[0])
        if condition.op == "isinstance" and is_op(first, "call") and is_op(first.args[0], "global"):
            return any(first.args[0].args == (each.__name__,) for each in rest[0]) or None
        ranked = is_op(first, "dim") or (is_op(first, "getattr") and first.args[1] == "ndim")
        if (
            ranked
            and is_op(first.args[0], "input")
            and condition.op in ("eq", "ne", "lt", "gt")
            and type(rest[0]) is int
        ):
            return getattr(operator, condition.op)(given[first.args[0]].ndim, rest[0])
        if condition.op == "eq" and type(rest[0]) is int and type(size := _of_expanded(first)) is int and size > 0:
            return size == rest[0]
        return False if condition.op.endswith(".is_tracing") else None

    options = {name: stand_in(name, value) for name, value in signature}
    found = trace_forward(
        module, **options, **ways, opaque=opaque, decide=decide, allow_effects=True, allow_errors=True
    )
    return found if isinstance(found, str) else Traced(found, given)


def _of_expanded(value: Any) -> Any:
    """The number of axes, or the first size, that `value` asks of an `expand`'s result."""
    if (found := match(apply("getattr", hole("x"), "ndim"), value)) and is_op(found["x"], "expand"):
        return (
            None
            if any(is_op(each, "starred") for each in found["x"].args) or len(found["x"].args) < 3
            else len(found["x"].args) - 1
        )
    found = match(apply("getitem", apply("getattr", hole("x"), "shape"), 0), value)
    return found["x"].args[1] if found and is_op(found["x"], "expand") else None


def are_given_positions(value: Any) -> bool:
    """Whether it is the call's `position_ids`, perhaps as the first of several copies that serve an image's axes."""
    given = argument("position_ids")
    rows = apply("getitem", apply("getattr", given, "shape"), 0)
    copies = apply("expand", apply("getitem", given, (None, ...)), hole("count"), rows, -1)
    return value == given or match(apply("getitem", copies, 0), value) is not None


def follow(follower: Follower, path: Path, signature: Signature, *args: Any, **options: Any) -> Traced:
    """`trace_call` of a descendant. Raises `UnknownError`."""
    module, assume = at(follower.root, path), functools.partial(follower.assume, path)
    if isinstance(found := trace_call(module, signature, *args, **options, assume=assume), str):
        raise UnknownError(f"we cannot follow {type(module).__name__}: {found}")
    return found


def parameters_of(module: nn.Module) -> list[str]:
    return [each.name for each in recognition.parameters_of(module)]


def text_call(module: nn.Module, **options: Any) -> Signature:
    """Of a call with tokens and a mask, and with those `options` that the module names."""
    named = parameters_of(module)
    options = {name: value for name, value in ({"return_dict": True} | options).items() if name in named}
    return ("input_ids", Given(Tensor, 2)), ("attention_mask", Given(Tensor, 2)), *options.items()


def whole(value: Any) -> Any:
    """Without slices that take everything."""
    while is_op(value, "getitem") and all(map(_takes_all, _items(value.args[1]))):
        value = value.args[0]
    return value


def _items(index: Any) -> tuple[Any, ...]:
    return index if type(index) is tuple else (index,)


def _takes_all(index: Any) -> bool:
    return is_op(index, "slice") and index.args in ((None, None, None), (0, None, None))


def operands(expr: Expr) -> Iterator[tuple[int | str, Any]]:
    """Of a call, by place or by name."""
    yield from enumerate(expr.args[1:])
    yield from expr.options


def plain_mask(value: Any, given: Any = _MASK) -> str:
    """Which of `MASK_FUNCTIONS` made it, if it `has_plain_options`; else empty."""
    name = global_called(value := whole(value))
    return (
        name if name in MASK_FUNCTIONS and has_plain_options(value, given) and value.option("config") == _CONFIG else ""
    )


def is_recurrent_mask(value: Any, given: Any = _MASK) -> bool:
    return global_called(value := whole(value)) == RECURRENT and has_plain_options(value, given)


def has_plain_options(call: Expr, given: Any = _MASK) -> bool:
    """Whether a mask is made from the `given` one, with nothing laid over it."""
    mask = call.option("attention_mask")
    mask = mask.args[0] if is_op(mask, "view") and mask.args[2:] == (-1,) else mask
    plain = len(call.args) == 1 and all(name in _PLAIN_OPTIONS or each is None for name, each in call.options)
    return plain and mask == given


def is_stock_mask(module: nn.Module, name: str) -> bool:
    """Whether the module's `forward` finds transformers' function under that name, or none."""
    names = body_of(module).__globals__
    return name not in names or origin(names[name]) == f"{_MASKING}.{name}"


def has_stock_masks(backbone: Any) -> bool:
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

    chosen = backbone.config._attn_implementation
    stock = origin(ALL_MASK_ATTENTION_FUNCTIONS.get(chosen)) == f"{_MASKING}.{chosen}_mask"
    return stock and all(is_stock_mask(backbone, name) for name in (*MASK_FUNCTIONS, RECURRENT))


def find_parts(module: nn.Module) -> tuple[str, str] | str | None:
    """The names of its list of layers and of its last norm, which may be empty; or why not; None for no backbone."""
    written = body_of(module)
    lists = [name for name, child in children_of(module).items() if isinstance(child, nn.ModuleList)]
    if not (lists and CAUSAL in getattr(written, "__globals__", ()) and "input_ids" in parameters_of(module)):
        return None
    if isinstance(found := trace_call(module, text_call(module, use_cache=False)), str):
        return f"we cannot follow {type(module).__name__}: {found}" if CAUSAL in written.__code__.co_names else None
    calls = [each for each in found.trace.steps if callee(each)]
    masked = {
        callee(call)[0]
        for call in calls
        if len(callee(call)) == 2 and any(global_called(whole(each)) in MASK_FUNCTIONS for _, each in operands(call))
    }
    if len(masked) != 1 or not masked <= set(lists):
        return None
    (layers,) = masked
    after = {
        callee(call)
        for call in calls
        if len(callee(call)) == 1 and len(call.args) == 2 and not call.options and callee(call.args[1])[:1] == (layers,)
    }
    norm = after.pop()[0] if len(after) == 1 else ""
    # A method that called them would get the module itself, and not our stand-in.
    return (layers, norm) if {layers, norm or layers} <= set(written.__code__.co_names) else None


def last_hidden_states(trace: Trace) -> list[Any]:
    """On each way; None where the result has none."""
    return [each.option("last_hidden_state") if global_called(each) else None for each in results_of(trace)]
