"""What an attention module's `forward` calls. It runs as written: this says what is worth standing in for."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright._models.expressions import Expr, global_called, is_op, name_of, outcomes, walk
from tilewright._models.function_copies import attributes_read, globals_read, writes
from tilewright._models.recognition import parameters_of
from tilewright._models.swapping import body_of
from tilewright._models.tracing import Trace, argument, trace_forward
from tilewright._runtime.torch_internals import children_of

INTERFACES = "ALL_ATTENTION_FUNCTIONS"
HIDDEN = argument("hidden state")


class Calls(NamedTuple):
    inputs: tuple[str, ...]  # as `projections_of` gives them
    helpers: frozenset[str]  # the functions of its file
    viewed: tuple[str, ...]  # those whose results it calls `view` on, which depends on their layout
    attention: Expr | None  # the call of the function from the table


def splits_without_writing(code: types.CodeType) -> bool:
    """Whether it is a tower that attends to each image in turn. In inference mode a write to one would not show."""
    return {"split", "tolist"} <= attributes_read(code) and not writes(code)


def beyond_torch(module: Any) -> Callable[[Any], bool]:
    """For `opaque`: the attention's table, and every function but PyTorch's."""
    table = body_of(module).__globals__[INTERFACES]

    def opaque(value: Any) -> bool:
        home = getattr(value, "__module__", None) or "torch"
        return value is table or (callable(value) and home.partition(".")[0] not in ("torch", "math"))

    return opaque


def trace_attention(module: Any) -> Trace | str:
    """Of self-attention without a cache. No function or method is followed but PyTorch's."""
    parameters = parameters_of(module)[1:]
    options = {
        each.name: argument(each.name)
        for each in parameters
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
        and (each.default is each.empty or "position" in each.name or "mask" in each.name)
    }
    return trace_forward(module, HIDDEN, **options, opaque=beyond_torch(module), allow_effects=True)


def calls_of(module: Any) -> Calls:
    found = trace_attention(module)
    if isinstance(found, str):
        return Calls((), globals_read(body_of(module).__code__), (), None)
    calls = [each for each in found.steps if is_op(each, "call")]
    helpers = frozenset(filter(None, map(global_called, calls)))
    attending = [each for each in calls if is_op(each.args[0], "get_interface")]
    return Calls(
        projections_of(module, found),
        helpers,
        tuple(sorted({_viewed_helper(each.args[0]) for each in found.steps if each.op == "view"} - {""})),
        attending[0] if attending else None,
    )


def projections_of(module: Any, found: Trace) -> tuple[str, ...]:
    """The projections that get the hidden state as it came, on every way through the code."""
    written = (each.args[0] for each in found.steps if each.op.endswith("_"))
    if any(map(_projects, walk(tuple(written)))):  # autograd forbids that for a fusion's results
        return ()
    ways = [{each.args[0] for each in walk(way) if _projects(each)} for way in outcomes(found.result)]
    inputs = dict.fromkeys(each.args[0] for each in found.steps if _projects(each))
    names = [name_of(child) for child in inputs if all(child in way for way in ways)]
    return tuple(name for name in names if _is_projection(children_of(module).get(name)))


def _is_projection(child: Any) -> bool:
    """Not a norm, say. Which projections a fusion may bypass is asked on each call."""
    return child is not None and any(hasattr(child, name) for name in ("in_features", "nf"))


def _projects(each: Expr) -> bool:
    return is_op(each, "call") and bool(name_of(each.args[0])) and each.args[1:] == (HIDDEN,) and not each.options


def _viewed_helper(value: Any) -> str:
    while is_op(value, "getitem", "transpose", "permute", "to", "squeeze", "unsqueeze", "mul", "div"):
        value = value.args[0]
    return global_called(value)
