"""Where a head's result goes in a traced `forward`, and in the modules and helpers that get it."""

import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from tilewright._models.assumptions import Assumption
from tilewright._models.expressions import Expr, Path, is_op, value_at, walk
from tilewright._models.head_logits import QUERIES
from tilewright._models.head_recipe import STEPS
from tilewright._models.observers import origin
from tilewright._models.tracing import Trace, argument, results_of, trace_forward

_ARITHMETIC: dict[str, Any] = {"mul": operator.mul, "div": operator.truediv, "pow": operator.pow, "neg": operator.neg}
LOSS_FUNCTION = Expr("global", ("loss_function",))


class Flow:
    """Where the head's result goes in one trace, and in those of the modules that lie between."""

    def __init__(self, module: Any, head: Path, found: Trace, logits: set[Expr]) -> None:
        self.module, self.head, self.trace, self.assumptions = module, head, found, found.assumptions
        self.steps = list(dict.fromkeys(found.steps))
        self.logits = set(logits)
        self.capped: set[Expr] = set()
        self.heads: list[Expr] = []
        self.losses: list[Expr] = []
        self.helpers: set[str] = set()  # that were not followed, and get logits or make the head's input
        self.why, self.complete = "", True
        self.makes_loss_module = self.hides_loss_module = False  # here, and in a child
        for step in self.steps:
            callee: Any = step.args[0] if step.op == "call" else None
            if is_op(callee, "attribute") and callee.args and callee.args == head[: len(callee.args)]:
                self._enter(step)
            elif any(map(self.holds_logits, operands_of(step))):
                self._use(step)
            elif Expr("attribute") in operands_of(step):  # the module itself
                self.helpers.add(_helper(step))

    def holds_logits(self, value: Any) -> bool:
        if is_op(value, "getattr"):
            return value.args[1] in ("logits", "data", "T", "mT") and self.holds_logits(value.args[0])
        return type(value) is Expr and value in self.logits

    def _enter(self, call: Expr) -> None:
        path = call.args[0].args
        self.logits.add(call)
        if path == self.head:
            self.heads.append(call)
            self.helpers.update(_helper(sources_of(self.module, each)[-1]) for each in call.args[1:])
            return
        if (inner := self._inside(call, self.head[len(path) :])) is None:
            self.complete = False
        elif not inner.logits:
            self.logits.remove(call)

    def _inside(self, call: Expr, head: Path) -> "Flow | None":
        """The flow in a child that `call` calls."""
        path = call.args[0].args
        names: dict[Any, Any] = dict((*enumerate(call.args[1:]), *call.options))
        given = {name: argument(str(name)) if type(each) is Expr else each for name, each in names.items()}
        logits = {given[name] for name, each in names.items() if self.holds_logits(each)}
        args = tuple(given.pop(place) for place in range(len(call.args) - 1))
        if (inner := follow(value_at(self.module, path), head, args, given, logits)) is not None:
            self.why, self.losses = self.why or inner.why, self.losses + inner.losses
            self.hides_loss_module |= inner.makes_loss_module or inner.hides_loss_module
            self.assumptions += tuple(
                each if each.holder is not None else Assumption(None, path + each.path, each.value, each.plain)
                for each in inner.assumptions
            )
        return inner

    def _use(self, step: Expr) -> None:
        direct = [each for each in step.args if self.holds_logits(each)]
        if step.op in QUERIES or (step.op == "add" and not direct) or makes_record(self.module, step):
            return
        callee: Any = step.args[0] if step.op == "call" else None
        if self._is_loss(step):
            self.losses.append(step)
            self.makes_loss_module |= is_op(callee, "call")
        elif len(direct) == 1 and self._is_notable(step, direct[0]):
            self.logits.add(step)
            if step.op.startswith("tanh") or direct[0] in self.capped:
                self.capped.add(step)
        elif is_op(callee, "attribute") and isinstance(value_at(self.module, callee.args), nn.Module):
            if (inner := self._inside(step, ())) is None:
                self.complete = False
            elif inner.holds_logits(inner.trace.result):
                self.logits.add(step)
        else:
            self.helpers.add(_helper(step))
            self.why = self.why or f"uses them in {_helper(step) or step.op}"

    def _is_notable(self, step: Expr, logits: Expr) -> bool:
        """Whether deferred logits stay so, as far as a trace can tell."""
        op = step.op.removesuffix("_")
        other: Any = next((each for each in step.args if each != logits), None)
        if op in ("mul", "div", "add") and any(each.op == "input" for each in walk(other)):
            return is_op(other, "to") and not any(each.op == "input" for each in walk(other.args[0]))
        if op in ("mul", "div"):
            is_number = not is_op(other, "attribute") or bool(number_of(self.module, other))
            return is_number and (op == "mul" or step.args[0] == logits)
        if op == "add":
            return step.op == op and logits not in self.capped and number_of(self.module, other) is None
        return (op in STEPS or op == "getitem") and not (op == "tanh" and logits in self.capped)

    def _is_loss(self, step: Expr) -> bool:
        if step.op != "call":
            return step.op == "cross_entropy" and not _has_class_weights(step, 2)
        callee = step.args[0]
        if is_op(callee, "attribute"):
            return type(value_at(self.module, callee.args)) is nn.CrossEntropyLoss
        made = is_op(callee, "call") and callee.args[0] == Expr("global", ("CrossEntropyLoss",))
        return callee == LOSS_FUNCTION or (made and not _has_class_weights(callee, 1))


def follow(module: Any, head: Path, args: tuple[Any, ...], options: dict[str, Any], logits: set[Expr]) -> Flow | None:
    """Helpers are looked into only if they matter, since many cannot be traced."""
    config = type(getattr(module, "config", None))

    def run(skipped: Callable[[str], bool]) -> Flow | None:
        def opaque(value: Any) -> bool:
            name = value.__name__ if inspect.isfunction(value) else "forward"
            if name == "forward" or getattr(config, name, None) is value:
                return False
            return skipped(name) or origin(value).startswith("transformers.loss.")

        found = trace_forward(module, *args, opaque=opaque, allow_effects=True, allow_errors=True, **options)
        if isinstance(found, str) or not results_of(found):
            return None
        flow = Flow(module, head, found, logits)
        return flow if flow.complete else None

    first = run(lambda name: True)
    if first is None or not any(first.helpers):
        return first
    others = {_helper(step) for step in first.steps} - first.helpers
    return run(others.__contains__) or (first if first.losses and not first.why else None)


def number_of(module: Any, value: Any) -> Any:
    """None if it is none."""
    if is_op(value, *_ARITHMETIC):
        operands = [number_of(module, each) for each in value.args]
        return None if None in operands else _ARITHMETIC[value.op](*operands)
    value = value_at(module, value.args) if is_op(value, "attribute") else value
    return value if isinstance(value, (int, float)) else None


def _has_class_weights(step: Expr, place: int) -> bool:
    return step.option("weight", *step.args[place : place + 1]) is not None


def _helper(step: Any) -> str:
    """The name of what a step calls; empty if it is no call."""
    named = is_op(step, "call") and is_op(step.args[0], "global", "attribute") and step.args[0].args
    return step.args[0].args[-1] if named else ""


def operands_of(value: Any) -> Iterator[Any]:
    for each in (*value.args, *(option for _, option in value.options)) if type(value) is Expr else value:
        if type(each) is tuple or is_op(each, "dict", "slice"):
            yield from operands_of(each)
        else:
            yield each


def global_of(module: Any, callee: Any) -> Any:
    """As the `forward` of the module's class or of one of its bases sees it."""
    if not is_op(callee, "global"):
        return None
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    homes = (getattr(forward, "__globals__", {}) for forward in forwards)
    return next((home[callee.args[0]] for home in homes if callee.args[0] in home), None)


def makes_record(module: Any, step: Any) -> bool:
    kind = global_of(module, step.args[0]) if is_op(step, "call") else None
    return isinstance(kind, type) and issubclass(kind, dict)


def sources_of(module: Any, hidden: Any) -> list[Any]:
    """`hidden`, and what it was made from by steps that treat each token alike."""
    return [hidden, *sources_of(module, hidden.args[0])] if _keeps_tokens(module, hidden) else [hidden]


def _keeps_tokens(module: Any, step: Any) -> bool:
    if is_op(step, "getitem"):
        key = step.args[1] if type(step.args[1]) is tuple else (step.args[1],)
        return all(
            each is ... or (is_op(each, "slice") and not any(each.args[::2]) and each.args[1] is None) for each in key
        )
    return is_op(step, "to", "contiguous") or (is_op(step, "mul", "div") and bool(number_of(module, step.args[1])))
