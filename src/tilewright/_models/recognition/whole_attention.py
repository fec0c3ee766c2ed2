"""Whether an attention module does what `SelfAttention` says and no more, for those who run none of its code."""

import itertools
import math
import weakref
from collections import defaultdict, deque
from typing import Any, NamedTuple

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.attention_eager import recognised
from tilewright._models.expressions import Bindings, Expr, apply, hole, is_op, match, name_of, rewritten, value_at, walk
from tilewright._models.function_copies import file_of
from tilewright._models.recognition import calls_in, parameters_of
from tilewright._models.recognition.attention_calls import INTERFACES, beyond_torch
from tilewright._models.recognition.backbones import CACHES
from tilewright._models.recognition.eager_attention import signature_of
from tilewright._models.swapping import body_of
from tilewright._models.tracer import OTHER_KEYWORDS
from tilewright._models.tracing import Trace, argument, trace_forward

_X, _COS, _SIN, _MASK, _CACHE = map(argument, ("hidden state", "cos", "sin", "attention_mask", "cache"))
_SHAPE = apply("getattr", _X, "shape")
_TOKENS = apply("starred", apply("getitem", _SHAPE, slice(None, -1)))
_LAYER = Expr("attribute", ("layer_idx",))
# sdpa and eager take the first from the mask, and read none of the others.
_UNREAD = ("sliding_window", "position_ids", "use_cache", OTHER_KEYWORDS)
_UNKNOWN = "the attention does more than Llama's"


class Parts(NamedTuple):
    """The names of an attention's children. A norm's is empty if there is none."""

    inputs: tuple[str, ...]  # q, k and v, or [q | k | v]
    output: str
    q_norm: str
    k_norm: str


class WholeAttention(NamedTuple):
    parts: Parts
    head_dim: int
    kv_heads: int  # known only for [q | k | v]
    rotary: str  # the helper in its file; empty if it does not rotate
    scale: float
    dropout: float  # in training
    softcap: float | None
    sinks: str  # an attribute
    gated: bool  # as `SelfAttention` has it


class _Reading(NamedTuple):
    found: WholeAttention | str
    assumptions: tuple[Assumption, ...]


# What was found serves a whole class. A refusal may rest on anything about its module.
_known: defaultdict[type, deque[_Reading]] = defaultdict(lambda: deque(maxlen=8))
_refused: weakref.WeakKeyDictionary[Any, _Reading] = weakref.WeakKeyDictionary()


def whole_attention(module: Any) -> WholeAttention | str:
    """Of a patched attention, as it is now; or why it is not one."""
    for reading in (*_known[type(module)], _refused.get(module)):
        if reading is not None and not changed(reading.assumptions, module):
            return reading.found
    reading = _read(module)
    if isinstance(reading.found, str):
        _refused[module] = reading
    else:
        _known[type(module)].appendleft(reading)
    return reading.found


def _read(module: Any) -> _Reading:
    named = [each.name for each in parameters_of(module)[1:] if each.kind is not each.VAR_KEYWORD]
    if not {"position_embeddings", "attention_mask"} <= set(named):
        return _Reading(_UNKNOWN, ())
    opaque = beyond_torch(module)
    assumptions: dict[Assumption, None] = {}
    ways: set[WholeAttention | None] = set()
    optional = [name for name in named if name not in ("position_embeddings", "attention_mask", *CACHES)]
    for mask, cache, others, training in itertools.product((_MASK, None), (_CACHE, None), (True, False), (False, True)):
        given: dict[str, Any] = {name: argument(name) if others else None for name in optional}
        given |= {name: cache for name in CACHES if name in named}
        given |= {"position_embeddings": (_COS, _SIN), "attention_mask": mask}
        found = trace_forward(module, _X, **given, opaque=opaque, any_keywords=True, decide=_deciding(training))
        if isinstance(found, str):
            return _Reading(f"{_UNKNOWN}: {found}", tuple(assumptions))
        assumptions |= dict.fromkeys(found.assumptions)
        whole = _parse(module, found, _with_numbers(found.result, module, assumptions), mask, cache)
        if whole is None or (whole.dropout and not training):
            return _Reading(_UNKNOWN, tuple(assumptions))
        ways.add(whole._replace(dropout=0.0))
    return _Reading(whole if len(ways) == 1 and whole else _UNKNOWN, tuple(assumptions))


def _deciding(training: bool) -> Any:
    return lambda condition: training if name_of(condition) == "training" else None


def _with_numbers(result: Any, module: Any, assumptions: dict[Assumption, None]) -> Any:
    """With the module's numbers in place of their names, and one spelling of the leading axes."""

    def rule(each: Expr) -> Any:
        if each.op == "attribute" and each != _LAYER:
            if type(value := value_at(module, each.args)) in (int, float):
                assumptions[Assumption(None, each.args, value, True)] = None
                return value
        elif each.op in ("add", "mul") and all(type(value) in (int, float) for value in each.args):
            return sum(each.args) if each.op == "add" else math.prod(each.args)
        elif each.op in ("view", "reshape"):
            x, *sizes = each.args
            if sizes[:2] == [apply("getitem", _SHAPE, 0), apply("getitem", _SHAPE, 1)]:
                sizes[:2] = [_TOKENS]
            return apply("reshape", x, *sizes)
        return each.args[0] if each.op == "contiguous" else each

    return rewritten(result, rule)


def _parse(module: Any, found: Trace, result: Any, mask: Any, cache: Any) -> WholeAttention | None:
    attended = apply("reshape", apply("getitem", hole("call"), 0), _TOKENS, hole("width"))
    gated = apply("mul", attended, apply("sigmoid", apply("reshape", hole("gates"), _TOKENS, -1)))
    ends = [(apply("call", hole("output"), each), hole("weights")) for each in (attended, gated)]
    outer = match(ends[0], result) or match(ends[1], result)
    if not (outer and is_op(call := outer["call"], "call") and len(call.args) == 6):
        return None
    interface, owner, q, k, v, given_mask = call.args
    usual = apply("get_interface", Expr("global", (INTERFACES,)), hole("name"), Expr("global", (hole("eager"),)))
    function = match(usual, interface)
    if (
        not function
        or owner != Expr("attribute")
        or given_mask != mask
        or function["name"] != module.config._attn_implementation
    ):
        return None
    if cache is not None:
        update: Any = k.args[0] if is_op(k, "getitem") else None
        if not (is_op(update, "update") and (k, v) == _pair(update) and update.args[::3] == (cache, _LAYER)):
            return None
        k, v = update.args[1:3]
    rotation = apply("call", Expr("global", (hole("helper"),)), hole("q"), hole("k"), _COS, _SIN)
    rotated = match(_pair(rotation), (q, k)) or {"q": q, "k": k, "helper": ""}
    heads = [_heads(each) for each in (rotated["q"], rotated["k"], v)]
    if not all(heads) or heads[2].get("norm") or len({each["head_dim"] for each in heads}) > 1:
        return None
    projected, head_dim = [each["projected"] for each in heads], heads[0]["head_dim"]
    if "gates" in outer:
        both = apply("chunk", apply("reshape", hole("q"), _TOKENS, -1, 2 * head_dim), 2, -1)
        projected[0] = (match(_pair(both), (projected[0], outer["gates"])) or {}).get("q")
    inputs, kv_heads = _inputs(projected, head_dim)
    if "gates" in outer and len(inputs) == 1:
        return None
    names = name_of(outer["output"]), *(name_of(each["norm"]) if "norm" in each else None for each in heads[:2])
    children = sum(is_op(each, "call") and is_op(each.args[0], "attribute") for each in walk(found.result))
    if not (inputs and all(inputs)) or "" in names or children != len(calls_in(found)):
        return None
    if (scores := _scores(module, function, dict(call.options))) is None:
        return None
    parts = Parts(inputs, names[0] or "", names[1] or "", names[2] or "")
    scale = head_dim**-0.5 if scores[0] is None else scores[0]
    return WholeAttention(parts, head_dim, kv_heads, rotated["helper"], scale, *scores[1:], "gates" in outer)


def _pair(both: Any) -> tuple[Expr, Expr]:
    return apply("getitem", both, 0), apply("getitem", both, 1)


def _heads(value: Any) -> Bindings:
    """Of a projection as (B, heads, S, head_dim), with a norm or none. Empty for anything else."""
    split = apply("reshape", hole("projected"), _TOKENS, hole("heads"), hole("head_dim"))
    patterns = (
        apply("transpose", split, 1, 2),
        apply("transpose", apply("call", hole("norm"), split), 1, 2),
        apply("call", hole("norm"), apply("transpose", split, 1, 2)),
    )
    found = next(filter(None, (match(each, value) for each in patterns)), {})
    return found if type(found.get("head_dim")) is int and found["head_dim"] > 0 and type(found["heads"]) is int else {}


def _inputs(projected: list[Any], head_dim: int) -> tuple[tuple[str, ...], int]:
    """The children's names, and how many key heads there are in [q | k | v]."""
    if found := match([apply("call", hole(name), _X) for name in "qkv"], tuple(projected)):
        return tuple(map(name_of, found.values())), 0
    joined, edges = apply("call", hole("qkv"), _X), (None, hole("k"), hole("v"), None)
    found = match(
        [apply("getitem", joined, (..., slice(*each))) for each in itertools.pairwise(edges)], tuple(projected)
    )
    if found and type(found["k"]) is type(found["v"]) is int:
        return (name_of(found["qkv"]),), (found["v"] - found["k"]) // head_dim
    return (), 0


def _scores(module: Any, function: Bindings, options: dict[str, Any]) -> tuple[Any, float, float | None, str] | None:
    """The scale, the dropout, the soft cap and the sinks' name."""
    options = {name: value for name, value in options.items() if name not in _UNREAD and value is not None}
    names, sinks = ("scaling", "dropout", ""), ""
    if function["name"] == "eager":
        stock = getattr(file_of(body_of(module)), function["eager"])
        call = getattr(module._tilewright_role, "eager", None)
        if call is None or isinstance(eager := recognised(stock, module, call.unset), str) or eager.bias:
            return None
        parameters, defaults = signature_of(stock)
        if parameters[:4] != (eager.query, eager.key, eager.value, eager.mask):
            return None
        options = dict(zip(parameters[::-1], defaults[::-1], strict=False)) | options
        options = {name: value for name, value in options.items() if name in parameters and value is not None}
        names, sinks = (eager.scale, eager.dropout, eager.softcap), eager.sinks
    scale, dropout, softcap = (options.pop(name, None) for name in names)
    numbers = all(each is None or type(each) in (int, float) for each in (scale, dropout, softcap))
    return (scale, dropout or 0.0, softcap, sinks) if numbers and not options else None
