"""What a module that calls a convolution or the delta rule does around them. It runs as written."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tilewright._models.assumptions import Assumption
from tilewright._models.declared_kernels import Kind, check, declared
from tilewright._models.expressions import (
    Expr,
    apply,
    callee,
    global_called,
    hole,
    is_op,
    match,
    rewritten,
    walk,
)
from tilewright._models.function_copies import (
    attributes_read,
    globals_read,
    sets_a_global,
    snapshot_of,
    takes_a_stand_in,
    writes,
)
from tilewright._models.mixer import MASK, Mixer
from tilewright._models.observers import origin, unobserved
from tilewright._models.recognition import parameters_of
from tilewright._models.recognition.attention_calls import HIDDEN, projections_of
from tilewright._models.recognition.token_axes import per_token
from tilewright._models.recognition.tokenwise import RECURRENT_MASK, Follower, RefusedError, is_library
from tilewright._models.rotary import written_function
from tilewright._models.swapping import body_of, stock_class
from tilewright._models.tracing import Trace, argument, trace, trace_forward
from tilewright._runtime.torch_internals import children_of

_WORDS = ("causal_conv1d", "delta_rule")  # users expect a word about functions with such names
_MASK = argument(MASK)
# These give zeros for a token's zeros in their first argument.
_KEEP_ZEROS = frozenset(
    (
        "to",
        "view",
        "reshape",
        "transpose",
        "contiguous",
        "getitem",
        "split",
        "chunk",
        "tensor_split",
        "repeat_interleave",
    )
)


def recognise(module: nn.Module) -> Mixer | str | None:
    if not inspect.isfunction(body := body_of(module)):
        return None
    names, kind = body.__globals__, stock_class(module)
    methods = {name: vars(kind)[name] for name in body.__code__.co_names if _is_in(names, vars(kind).get(name))}
    called = _globals(names, body, *methods.values())
    helpers = {name: each for name in called if _is_in(names, each := _unwatched(names[name]))}
    helpers = {name: each for name, each in helpers.items() if not hasattr(each, "__wrapped__")}

    kernels, stays = {}, {}
    assumes: list[Assumption] = []
    for name in _globals(names, body, *methods.values(), *helpers.values()):
        if kernel := declared(names[name]):
            if isinstance(found := check(kernel), str):
                stays[name] = found
            else:
                kernels[name] = kernel.kind
                assumes += found
        elif name not in helpers and callable(names[name]) and any(word in name for word in _WORDS):
            stays[name] = "it is wrapped or replaced, or is no kernel that transformers declares and we have"
    whys = tuple(f"{name} stays: {why}" for name, why in stays.items())
    if not kernels:
        return "; ".join(whys) or None

    helpers = {name: each for name, each in helpers.items() if kernels.keys() & _globals(names, each)}
    methods = {name: each for name, each in methods.items() if (kernels | helpers).keys() & _globals(names, each)}
    copied = [inspect.unwrap(each) for each in (body, *helpers.values(), *methods.values())]
    if any(sets_a_global(each.__code__) for each in copied):
        return "its forward sets a global"  # a copy would set its own
    stands_in = takes_a_stand_in(body.__code__)
    if methods and not stands_in:
        return "a method of it calls the kernel, and its forward sets an attribute"
    assumes += snapshot_of(body, frozenset(_globals(names, *copied)))
    assumes += [Assumption(None, (name,), each, False) for name, each in methods.items()]
    splits = "tensor_split" in body.__code__.co_names and names.get("torch") is torch
    role = Mixer(
        tuple(kernels.items()),
        tuple(helpers),
        tuple(methods),
        whys,
        stands_in,
        sees_every_call=not _calls_elsewhere(kind, body, helpers),
        uncopied=splits and not writes(body.__code__),
        assumes=tuple(dict.fromkeys(assumes)),
    )
    return _with_traces(module, role) if stands_in else role


def _is_in(names: dict[str, Any], function: Any) -> bool:
    """Whether it was written in the file with these globals, and has no wrapper but transformers' decorators."""
    return bool(origin(function)) and inspect.unwrap(function).__globals__ is names


def _unwatched(value: Any) -> Any:
    function = written_function(value)
    return function if function is value or unobserved(value) else None


def _globals(names: dict[str, Any], *functions: Any) -> list[str]:
    read = {name for each in functions for name in globals_read(inspect.unwrap(each).__code__)}
    return sorted(read & names.keys())


def _calls_elsewhere(kind: type, body: Any, helpers: dict[str, Any]) -> bool:
    """Whether any function that `body` may reach would find a kernel, or one of its helpers, under the stock name."""
    pending, seen = [body], {body}
    while pending:
        function = pending.pop()
        for name in attributes_read(function.__code__) | globals_read(function.__code__):
            for value in (function.__globals__.get(name), getattr(kind, name, None)):
                other = written_function(value)
                other = inspect.unwrap(other) if origin(other) else other
                if declared(value):
                    if function is not body and function not in helpers.values():
                        return True
                elif inspect.isfunction(other) and not is_library(other):
                    if other in helpers.values() and function is not body:
                        return True
                    pending += {other} - seen
                    seen.add(other)
    return False


def trace_mixer(module: Any, role: Mixer, mask: Any, follow_methods: bool = True) -> Trace | str:
    """Of an uncached call on `HIDDEN`. A kernel's arguments are all options, and its helpers are written out."""
    names = body_of(module).__globals__
    kernels = {name: declared(names[name]) for name, _ in role.kernels}
    unfollowed = [names[name] for name in (*kernels, *role.helpers)]
    unfollowed += [] if follow_methods else [each for each in vars(stock_class(module)).values() if callable(each)]
    ways: Any = {"opaque": lambda value: any(value is each for each in unfollowed), "decide": _has_tokens}
    given = {MASK: mask} if any(each.name == MASK for each in parameters_of(module)) else {}
    if isinstance(found := trace_forward(module, HIDDEN, **given, **ways, allow_effects=True), str):
        return found
    refusals: list[str] = []

    def by_name(each: Expr) -> Any:
        kernel = kernels.get(global_called(each))
        return apply("call", each.args[0], **kernel.bound(each.args[1:], dict(each.options))) if kernel else each

    def written_out(each: Expr) -> Any:
        if (name := global_called(each)) not in role.helpers:
            return by_name(each)
        inner = trace(written_function(names[name]), *each.args[1:], **dict(each.options), **ways)
        refusals.extend([inner] if isinstance(inner, str) else [])
        return each if isinstance(inner, str) else rewritten(inner.result, by_name)

    result, steps = rewritten((found.result, found.steps), written_out)
    return refusals[0] if refusals else found._replace(result=result, steps=steps)


def _has_tokens(condition: Expr) -> bool | None:
    """Decides a comparison of a size with zero."""
    if not (is_op(condition, "lt", "gt") and type(condition.args[1]) is int and not condition.args[1]):
        return None
    size = (match(apply("sub", hole("size"), 0), condition.args[0]) or {"size": condition.args[0]})["size"]
    return condition.op == "gt" if match(apply("getitem", apply("getattr", hole("x"), "shape"), 1), size) else None


def _with_traces(module: Any, role: Mixer) -> Mixer:
    if isinstance(found := trace_mixer(module, role, None), str):
        return role
    masked = trace_mixer(module, role, _MASK)
    skips = not isinstance(masked, str) and _skips_left_pads(module, role, masked)
    # The counts of heads that the code branches on are assumed too.
    assumes = role.assumes + found.assumptions + (masked.assumptions if skips else ())  # type: ignore[union-attr]
    return replace(
        role,
        inputs=projections_of(module, found),
        repeats=_repeats(module, role, found),
        is_tokenwise=_is_tokenwise(module, role),
        skips_left_pads=skips,
        assumes=tuple(dict.fromkeys(assumes)),
    )


def _is_tokenwise(module: Any, role: Mixer) -> bool:
    try:
        Follower(module).mixer(module, role, (), (per_token(),), {MASK: RECURRENT_MASK})
    except (RefusedError, Exception):  # anyone's modules, in shapes that no rule foresees
        return False
    return True


def _kernel_calls(role: Mixer, value: Any) -> list[tuple[Kind, Expr]]:
    kinds = dict(role.kernels)
    return [(kinds[name], each) for each in walk(value) if (name := global_called(each)) in kinds]


def _repeats(module: Any, role: Mixer, found: Trace) -> tuple[str, ...]:
    """The count of value heads and that of key heads, if the first as the second changes nothing but the repeats."""
    times = apply("floordiv", Expr("attribute", (hole("values"),)), Expr("attribute", (hole("keys"),)))
    repeated = apply("repeat_interleave", hole("x"), times, 2)
    rules = [each for kind, each in _kernel_calls(role, found.result) if kind is Kind.DELTA_RULE]
    if not (rules and (counts := match(repeated, rules[0].option("query")))):
        return ()

    def unrepeated(each: Expr) -> Any:
        if dict(role.kernels).get(global_called(each)) is not Kind.DELTA_RULE:
            return each
        query, key = (match(repeated, each.option(name)) for name in ("query", "key"))
        if not (query and key and query | {"x": None} == key | {"x": None} == counts | {"x": None}):
            return each
        return apply("call", each.args[0], **dict(each.options) | {"query": query["x"], "key": key["x"]})

    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **{counts["values"]: getattr(module, counts["keys"])})
    for mask in (None, _MASK):  # a method gets the module itself, and not our stand-in
        stock, ours = (trace_mixer(each, role, mask, follow_methods=False) for each in (module, twin))
        if isinstance(stock, str) or isinstance(ours, str) or stock.effects or ours.effects:
            return ()
        reads_the_count = Expr("attribute", (counts["values"],)) in walk(ours.steps)
        if reads_the_count or rewritten(stock.result, unrepeated) != ours.result:
            return ()
    return counts["values"], counts["keys"]


def _skips_left_pads(module: Any, role: Mixer, found: Trace) -> bool:
    """Whether masked tokens before the first real one give the convolutions zeros, and the rule values of zero."""
    kinds = dict(role.kernels)

    def is_zero(value: Any) -> bool:
        if value == apply("getitem", _MASK, (slice(None), slice(None), None)):
            return True
        if is_op(value, "mul"):
            return any(map(is_zero, value.args))
        if is_op(value, "cat"):
            return type(value.args[0]) is tuple and all(map(is_zero, value.args[0]))
        if len(path := callee(value)) == 1 and len(value.args) == 2:
            return hasattr(children_of(module).get(path[0]), "in_features") and is_zero(value.args[1])
        if kinds.get(global_called(value)) is Kind.CONVOLUTION:
            return _is_a_childs_bias(value.option("bias")) and is_zero(value.option("hidden_states"))
        return is_op(value, *_KEEP_ZEROS) and is_zero(value.args[0])

    calls = _kernel_calls(role, found.result)
    unchanged = not any(each.op.endswith("_") for each in found.steps)
    return unchanged and all(is_zero(each.option("value") if kind is Kind.DELTA_RULE else each) for kind, each in calls)


def _is_a_childs_bias(value: Any) -> bool:
    """Or None."""
    own = is_op(value, "attribute") and value.args[-1] == "bias"
    return (
        value is None or own or match(apply("getattr", Expr("attribute", (hole("child"),)), "bias"), value) is not None
    )
