"""The patterns by which a traced `forward` is known.

Each `recognise` gives the module's role; or why a module of that kind has none, which is empty where there is nothing
to gain; or None for a module of another kind.
"""

import inspect
from typing import Any

from tilewright._models.assumptions import is_plain
from tilewright._models.expressions import Expr, apply, hole, is_op
from tilewright._models.swapping import body_of
from tilewright._models.tracing import Trace

UNKNOWN = "its forward is not one that we know"


def parameters_of(module: Any) -> list[inspect.Parameter]:
    """Of its stock `forward`, after `self`. None are known of one that is not written in Python."""
    body = body_of(module)
    return list(inspect.signature(body).parameters.values())[1:] if inspect.isfunction(body) else []


def why_unknown(found: Trace) -> str:
    helpers = [each.path[-1] for each in found.assumptions if not is_plain(each.value)]
    return f"its forward, with {', '.join(helpers)}, is not one that we know" if helpers else UNKNOWN


def child_call(name: str, x: Any) -> Expr:
    """A pattern, with a hole of that name for the child."""
    return apply("call", hole(name), x)


def calls_in(found: Trace) -> list[Expr]:
    """Those of the module's children. An expression does not tell a second call from a result that is used twice."""
    return [each for each in found.steps if is_op(each, "call") and is_op(each.args[0], "attribute")]
