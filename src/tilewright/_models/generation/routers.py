"""Whether a block of experts is the step's `Mixture`, by tracing it and its router."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from tilewright._models.expressions import Expr, Path, apply, callee, hole, is_op, match, name_of
from tilewright._models.generation.structure import WEIGHT, Factor
from tilewright._models.recognition import backbones
from tilewright._models.recognition.backbones import Given
from tilewright._models.recognition.token_axes import per_token
from tilewright._models.recognition.tokenwise import Follower, RefusedError, remembered
from tilewright._models.tracing import argument

_LAST = (-1, 1)  # of (tokens, experts)
_OTHER = "the MLP routes its tokens in a way that the step does not"


class Routing(NamedTuple):
    """Paths start at the block."""

    routers: tuple[Path, ...]  # that it calls; the last holds the weight
    is_linear: bool  # that one is a linear layer, and not the owner of a bare `weight`
    top_k: Factor
    normalizes: bool
    shared: str = ""  # the child that every token goes through
    shared_gate: str = ""  # and the one whose sigmoid weighs its result


def routing_of(block: nn.Module, first_of_pair: bool) -> Routing | str:
    return remembered(block, (Routing, first_of_pair, block.training), lambda it: _read(it, first_of_pair))


def _result(follower: Follower, path: Path, module: nn.Module) -> tuple[Any, Expr]:
    first = backbones.parameters_of(module)[0]
    trace = backbones.follow(follower, path, ((first, Given(Tensor)),), training=module.training).trace
    if trace.effects:
        raise RefusedError(_OTHER)
    return trace.result, argument(first)


def _without(value: Any, *ops: str) -> Any:
    while is_op(value, *ops):
        value = value.args[0]
    return value


def _rows(value: Any) -> Any:
    return _without(value, "view", "reshape", "flatten")


def _item(value: Any) -> tuple[Any, Any]:
    value = _without(value, "to")
    return value.args if is_op(value, "getitem") else (None, None)


def _child_on(value: Any, x: Expr) -> str:
    """The name of the child whose result on the tokens of `x` it is; empty for anything else."""
    found = match(apply("call", hole("child"), hole("x")), _rows(value))
    return name_of(found["child"]) if found and _rows(found["x"]) == x else ""


def _without_shared(total: Any, x: Expr) -> tuple[Any, tuple[str, str]]:
    """The other term of a sum with a shared expert, and the names of that and its gate."""
    if is_op(total, "add", "add_") and len(total.args) == 2 and not total.options:
        for routed, shared in (total.args, total.args[::-1]):
            gated = match(apply("mul", apply("sigmoid", hole("gate")), hole("expert")), _rows(shared))
            names = (
                (_child_on(gated["expert"], x), _child_on(gated["gate"], x)) if gated else (_child_on(shared, x), "")
            )
            if names[0] and (names[1] or not gated):
                return _rows(routed), names
    return total, ("", "")


def _read(follower: Follower, first_of_pair: bool) -> Routing:
    block = follower.root
    result, x = _result(follower, (), block)
    mixed, shared = _without_shared(_rows(result[0] if first_of_pair and type(result) is tuple else result), x)
    if callee(mixed) != ("experts",) or len(mixed.args) != 4 or mixed.options or _rows(mixed.args[1]) != x:
        raise RefusedError("the MLP does more than call its router, its experts and a shared one, or adds noise")
    try:
        follower.call((), (per_token(),), {})  # so its reshapes keep the tokens apart
    except RefusedError:
        raise RefusedError(_OTHER) from None

    path: Path = ()
    chosen, weights = mixed.args[2:]
    (router, first), (other, second) = _item(chosen), _item(weights)
    if router == other and len(callee(router)) == 1 and len(router.args) == 2 and _rows(router.args[1]) == x:
        result, x = _result(follower, path := callee(router), block.get_submodule(path[0]))
        if type(result) is not tuple:
            raise RefusedError(_OTHER)
        chosen, weights = result[first], result[second]

    logits, k, normalizes = _top_of_softmax(chosen, weights)
    if is_op(logits, "linear") and logits.args[1:] in ((WEIGHT,), (WEIGHT, None)) and _rows(logits.args[0]) == x:
        return Routing((path,), False, Factor(path, k), normalizes, *shared)
    if callee(logits) and len(logits.args) == 2 and _rows(logits.args[1]) == x:
        return Routing((path, (*path, *callee(logits))), True, Factor(path, k), normalizes, *shared)
    raise RefusedError(_OTHER)


def _softmax_of(value: Any) -> Any:
    value = _without(value, "to")
    return _without(value.args[0], "to") if is_op(value, "softmax") and value.option("dim") in _LAST else None


def _top_of_softmax(chosen: Any, weights: Any) -> tuple[Any, Any, bool]:
    """The logits, how many experts a token takes, and whether their weights are brought to a sum of one."""
    top, place = _item(chosen)
    if not (
        is_op(top, "topk") and place == 1 and top.option("dim", -1) in _LAST and top.option("largest", True) is True
    ):
        raise RefusedError(_OTHER)
    weights, k = _without(weights, "to"), top.option("k")
    if (logits := _softmax_of(top.args[0])) is None:
        if _item(_softmax_of(weights)) == (top, 0):
            return _without(top.args[0], "to"), k, True
    elif _item(weights) == (top, 0):
        return logits, k, False
    elif is_op(weights, "div", "div_") and _item(weights.args[0]) == (top, 0):
        total = weights.args[1]
        if (
            is_op(total, "sum")
            and total.args == weights.args[:1]
            and total.option("dim") in _LAST
            and total.option("keepdim") is True
        ):
            return logits, k, True
    raise RefusedError(_OTHER)
