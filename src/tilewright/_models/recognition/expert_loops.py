"""Whether the `forward` that a class of experts was written with, a loop over them, does what its flags say."""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tilewright._models.assumptions import Assumption
from tilewright._models.experts_interface import activated, flag, weight_names
from tilewright._models.expressions import Expr, apply, hole, is_op, match, outcomes, rewritten, walk
from tilewright._models.recognition import UNKNOWN
from tilewright._models.recognition.expert_gates import without_rounding
from tilewright._models.tracing import Trace, argument, trace, trace_forward

_X, _IDS, _WEIGHTS = _ARGUMENTS = argument("x"), argument("ids"), argument("weights")
_COUNT = Expr("attribute", ("num_experts",))
_NO_GRAD = Expr("call", (Expr("global", ("no_grad",)),))
_ENTER, _EXIT = Expr("enter", (_NO_GRAD,)), Expr("exit", (_NO_GRAD,))
_WITH_SPARE_ID = apply("one_hot", _IDS, num_classes=apply("add", _COUNT, 1))


class Loop(NamedTuple):
    assumptions: tuple[Assumption, ...] = ()
    skips_spare_id: bool = False  # a choice of expert `num_experts` adds nothing


def _loop(module: Any, x: Any, ids: Any, weights: Any) -> Any:
    """What we compute, as such loops spell it."""
    total, chosen = torch.zeros_like(x), F.one_hot(ids, num_classes=module.num_experts).permute(2, 1, 0)
    first, second = weight_names(module)
    for hit in torch.greater(chosen.sum(dim=(-1, -2)), 0).nonzero():
        choice, token = torch.where(chosen[expert := hit[0]])
        rows = _project(module, activated(module, _project(module, x[token], first, expert)), second, expert)
        if flag(module, "has_post_expert_norm"):
            rows = module._apply_post_expert_norm(rows, expert)
        total.index_add_(0, token, rows * weights[token, choice, None])
    return total


def _project(module: Any, rows: Any, name: str, expert: Any) -> Any:
    weight = getattr(module, name)[expert]
    rows = rows @ weight if flag(module, "is_transposed") else F.linear(rows, weight)
    return rows + getattr(module, f"{name}_bias")[expert] if flag(module, "has_bias") else rows


def check_loop(module: Any) -> Loop | str:
    """What makes the module's own `forward` the same as `_loop`; or why it is not."""
    kind = type(module)
    methods = [getattr(kind, name, None) for name in ("_apply_gate", "_apply_post_expert_norm")]
    why = ""
    # A method that both call need not be traceable. A loop may also spell out its gate.
    for opaque in (methods[1:], methods):
        options: Any = {"opaque": lambda value, known=opaque: any(value is each for each in known), "loops": True}
        ours = trace(_loop, module, *_ARGUMENTS, **options)
        theirs = trace_forward(module, *_ARGUMENTS, allow_effects=True, **options)
        if isinstance(ours, str) or isinstance(theirs, str):
            why = f"{UNKNOWN}: {theirs if isinstance(theirs, str) else ours}"
        elif match(*rewritten((ours.result, theirs.result), _one_spelling)) is None or not _does_no_more(theirs):
            return "its forward is not a loop over its experts that we know"
        else:
            assumed = dict.fromkeys((*theirs.assumptions, *(each for each in ours.assumptions if each.holder is None)))
            spare = any(match(_WITH_SPARE_ID, each) is not None for each in theirs.steps)
            return _why_not_dtypes(module, theirs) or Loop(tuple(assumed), spare)
    return why


def _why_not_dtypes(module: Any, found: Trace) -> str:
    """Of the casts that `_one_spelling` leaves out, those that do more than round."""
    stacks = [Expr("attribute", (name,)) for name in weight_names(module)]
    widened = [apply("float", apply("getitem", stack, hole("expert"))) for stack in stacks]
    if any(match(each, step) is not None for step in found.steps for each in widened):
        return "its forward multiplies in float32, whatever its weights' dtype"
    return "" if all(map(_has_dtype_of_x, outcomes(found.result))) else "its forward may return another dtype"


def _has_dtype_of_x(value: Any) -> bool:
    if is_op(value, "to"):
        return _has_dtype_of_x(value.args[1])
    if is_op(value, "zeros_like", "index_add_", "getattr", "getitem"):
        return _has_dtype_of_x(value.option("dtype") or value.args[0])
    return value == _X


def _one_spelling(expr: Expr) -> Any:
    if expr.op == "zeros_like":
        return (
            apply("zeros_like", *expr.args)
            if {name for name, _ in expr.options} <= {"dtype", "device"} and _holds_floats(expr)
            else expr
        )
    if match(_WITH_SPARE_ID, expr) is not None:
        return apply("one_hot", _IDS, num_classes=_COUNT)
    squeezed = apply("squeeze", apply("nonzero", hole("hit")), -1)
    if found := match(apply("item", apply("each", squeezed, hole("turn"))), expr):
        return apply("getitem", apply("each", apply("nonzero", found["hit"]), found["turn"]), 0)
    return expr.args[2] if expr.op == "if" and _never(expr.args[0]) else without_rounding(expr)


def _holds_floats(zeros: Expr) -> bool:
    return zeros.option("dtype") in (None, torch.float32, *(apply("getattr", each, "dtype") for each in (_X, _WEIGHTS)))


def _never(condition: Any) -> bool:
    """Whether it tests for an expert that does not exist, or that has no tokens although it was chosen."""
    expert = apply("getitem", apply("each", hole("chosen"), hole("turn")), 0)
    tokens = apply("getitem", apply("where", apply("getitem", hole("mask"), expert)), 1)
    return any(
        match(apply("eq", *each), condition) is not None for each in ((expert, _COUNT), (apply("numel", tokens), 0))
    )


def _does_no_more(found: Trace) -> bool:
    """Whether it takes an expert a turn, and its only effect is to turn gradients off while it reads the ids."""
    used, without_gradients = {*walk(found.result), _NO_GRAD, _ENTER, _EXIT}, False
    for previous, step in itertools.pairwise((_X, *found.steps)):
        if is_op(step, "each") and step.args[1] and not is_op(previous, "index_add_", "eq"):
            return False  # the turns are gathered, so their number could matter elsewhere
        without_gradients = step == _ENTER or (without_gradients and step != _EXIT)
        if without_gradients and any(
            is_op(each, "input", "attribute") and each not in (_IDS, _COUNT) for each in walk(step)
        ):
            return False
    return used.issuperset(found.effects)
