"""Whether a module does for one new token what `DeltaNet` says and no more, for those who run none of its code.

Its arithmetic is matched by patterns. What lies between only moves values about, in ways that differ from model to
model, so that is run on labels, which show where each value went.
"""

import functools
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright._fused.decoding.records import Columns, DeltaLayout, delta_shares
from tilewright._models.assumptions import Assumption
from tilewright._models.declared_kernels import SILU, Kind, declared
from tilewright._models.expressions import (
    Expr,
    Path,
    apply,
    global_called,
    hole,
    is_op,
    match,
    name_of,
    value_at,
    walk,
    without_casts,
)
from tilewright._models.recognition import calls_in, parameters_of
from tilewright._models.recognition.tokenwise import Evaluation, Follower, RefusedError, remembered
from tilewright._models.rotary import written_function
from tilewright._models.swapping import body_of, with_names
from tilewright._models.tracing import Trace, argument, trace

_X, _CACHE = argument("hidden state"), argument("cache")
_LAYER = Expr("attribute", ("layer_idx",))
_CACHED = apply("getitem", apply("getattr", _CACHE, "layers"), _LAYER)
_ROWS, _ROW = 3, 2**32  # in the labelled batch, and how far apart their labels are
_MOVES = frozenset(
    (
        *("view", "reshape", "transpose", "permute", "squeeze", "unsqueeze", "flatten", "unflatten", "contiguous"),
        *("split", "chunk", "repeat_interleave"),
    )
)
_ON_SIZES = {name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv")}
_OTHER = "the linear attention is not a gated delta net as the step has it"


class WholeDeltaNet(NamedTuple):
    """Names are of children, and paths lead to tensors."""

    inputs: tuple[str, ...]
    norm: str
    output: str
    widths: tuple[int, ...]  # of the inputs' results
    layout: DeltaLayout
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: Path  # (channels, 1, W)
    taps_bias: Path  # empty if there is none
    a_log: Path
    dt_bias: Path


def whole_delta_net(module: nn.Module, width: int, cache: str) -> WholeDeltaNet | str:
    """Of a `Mixer` whose role's assumptions hold, given a hidden state of that `width` and the keyword `cache`."""
    return remembered(module, (WholeDeltaNet, width, cache), lambda follower: _read(follower, width, cache))


def _refusal(part: str) -> RefusedError:
    return RefusedError(f"{_OTHER}: {part}")


class _Labels(Evaluation):
    """Column c of the projections' joined results has the label c in the first row. All else has negative labels."""

    def __init__(self, follower: Follower, width: int) -> None:
        super().__init__()
        self._follower, self._given = follower, 0
        self._made: dict[Expr, Tensor] = {_X: self._fresh((_ROWS, 1, width))}
        self.widths: dict[str, int] = {}

    def _fresh(self, shape: tuple[int, ...]) -> Tensor:
        first, self._given = self._given, self._given + math.prod(shape)
        return ~torch.arange(first, self._given, device="cpu").view(shape)

    def stand_for(self, result: Expr, like: Tensor) -> Tensor:
        self._made[result] = self._fresh(like.shape)
        return self._made[result]

    def _number(self, path: Path) -> int:
        if type(number := value_at(self._follower.root, path)) is not int:
            raise _refusal(f"{'.'.join(path)} is not a size")
        self._follower.assume((), (Assumption(None, path, number, True),))
        return number

    def of(self, expr: Expr) -> Any:
        if expr in self._made:
            return self._made[expr]
        if expr.op == "attribute":
            return self._number(expr.args)
        if expr.op == "call" and (name := name_of(expr.args[0])) and expr == apply("call", expr.args[0], _X):
            start, self.widths[name] = sum(self.widths.values()), self._number((name, "out_features"))
            self._made[expr] = _labels(start + torch.arange(self.widths[name], device="cpu")).unsqueeze(1)
            return self._made[expr]
        if expr.op == "getattr" and expr.args[1] == "shape":
            return tuple(self(expr.args[0]).shape)
        if expr.op not in ("starred", "getitem", "cat", *_MOVES, *_ON_SIZES):
            raise _refusal(f"it has a further step ({expr.op})")
        (first, *others), options = self(expr.args), self.options(expr)
        if expr.op in _ON_SIZES and any(isinstance(each, Tensor) for each in (first, *others)):
            raise _refusal(f"it has a further step ({expr.op})")
        if expr.op in _MOVES:
            return getattr(first, expr.op)(*others, **options)
        run: Any = {"starred": tuple, "getitem": operator.getitem, "cat": torch.cat, **_ON_SIZES}[expr.op]
        return run(first, *others, **options)


def _labels(columns: Tensor) -> Tensor:
    """Of these columns, in each row."""
    return columns + _ROW * torch.arange(_ROWS, device="cpu").view(-1, *[1] * columns.ndim)


def _trace(follower: Follower, width: int, cache: str) -> Trace:
    """Of a call on one token, with a cache that holds earlier ones and will not be rolled back."""
    module: Any = follower.root
    labels, role, body = _Labels(follower, width), module._tilewright_role, body_of(module)

    def decide(condition: Expr) -> bool | None:
        if condition.op == "has_previous_state" and condition.args == (_CACHE, _LAYER):
            return True if condition.option("state_idx", 0) == 0 else None
        if condition in (apply("is_recording_past", _CACHE, _LAYER), apply("getattr", _CACHED, "record_past")):
            return False
        one = match(apply("eq", apply("getitem", apply("getattr", hole("x"), "shape"), hole("axis")), 1), condition)
        return True if one and labels(without_casts(condition.args[0])) == 1 else None

    given: dict[str, Any] = {cache: _CACHE, "attention_mask": None}  # transformers makes no mask for one token
    if any(each.kind is each.VAR_KEYWORD or each.name == "use_cache" for each in parameters_of(module)):
        given["use_cache"] = True
    kernels = [body.__globals__[name] for name, _ in role.kernels]
    found = trace(
        with_names(body, {name: written_function(body.__globals__[name]) for name in role.helpers}),
        module,
        _X,
        **given,
        opaque=lambda value: any(value is each for each in kernels),
        decide=decide,
        allow_effects=True,
        assume=functools.partial(follower.assume, ()),
    )
    if isinstance(found, str):
        raise _refusal(found)
    return found


def _stored(kind: str) -> tuple[Expr, ...]:
    """How the releases read a state from the cache."""
    listed = apply("getitem", apply("getattr", _CACHED, f"{kind}_states"), 0)
    return listed, apply(f"get_{kind}_state", _CACHE, _LAYER, state_idx=0)


def _operands(module: Any, call: Expr) -> dict[str, Any]:
    """Of a kernel, by name, and without those that are None. None reads `use_cache`."""
    kernel: Any = declared(body_of(module).__globals__[global_called(call)])
    given = kernel.bound(call.args[1:], dict(call.options))
    return {name: each for name, each in given.items() if each is not None and name != "use_cache"}


def _path(value: Any) -> Path:
    if not (is_op(value, "attribute") and value.args):
        raise _refusal("a parameter is changed before its use")
    return value.args


def _read(follower: Follower, width: int, cache: str) -> WholeDeltaNet:
    module: Any = follower.root
    found = _trace(follower, width, cache)
    result, effects, children = without_casts((found.result, found.effects, tuple(calls_in(found))))
    helpers, kinds = [each for each in walk(result) if global_called(each)], dict(module._tilewright_role.kernels)
    calls = {kinds.get(global_called(each)): each for each in helpers}
    if is_op(result, "if") or len(helpers) != 2 or calls.keys() != {Kind.CONVOLUTION_UPDATE, Kind.DELTA_RULE}:
        raise _refusal("it branches, or does not call the convolution and the delta rule once each")
    convolution, rule = calls[Kind.CONVOLUTION_UPDATE], calls[Kind.DELTA_RULE]
    _check_effects(effects, rule)
    ending = apply("call", hole("norm"), hole("x"), hole("z")), apply("call", hole("output"), hole("normed"))
    last = match(ending, children[-2:]) or {}
    names = name_of(last.get("norm")), name_of(last.get("output"))
    if not all(names) or children[-1] != result or len(set(children)) < len(children):
        raise _refusal("it does not call its projections, a norm and a last projection once each")

    labels = _Labels(follower, width)
    labels(children[:-2])  # so the projections' columns are in the order of their calls
    convolved, taps, taps_bias = _read_convolution(_operands(module, convolution))
    qkv, b, a, a_log, dt_bias = _read_rule(_operands(module, rule))
    channels = labels(convolved)
    mixed = labels.stand_for(convolution, channels)
    (q, k, v), b, a = labels(qkv), labels(b), labels(a)
    attended = labels.stand_for(apply("getitem", rule, 0), v)
    x, z = labels((last["x"], last["z"]))
    normed = labels.stand_for(children[-2], x)

    key_dim, (value_heads, value_dim) = q.shape[-1], v.shape[-2:]
    key_heads = (channels.shape[1] - value_heads * value_dim) // (2 * key_dim)
    shares = delta_shares(value_heads // max(1, key_heads), key_dim, value_dim)
    sizes = [key_heads * each for each in shares[:3]]
    in_order = (
        channels.shape == (_ROWS, sum(sizes), 1)
        and all(map(_are_heads, (q, k, v), mixed.split(sizes, 1), (key_dim, key_dim, value_dim)))
        and q.shape == k.shape
        and b.shape == a.shape == v.shape[:-1] == (_ROWS, 1, value_heads)
        and x.shape == z.shape == (*x.shape[:-1], value_dim)
        and torch.equal(x.flatten(), attended.flatten())
        and torch.equal(labels(last["normed"]), normed.view(_ROWS, 1, -1))
    )
    if not in_order:
        raise _refusal("its heads are in another order")
    total = sum(labels.widths.values())
    layout = DeltaLayout(*(_columns(each, key_heads, total) for each in (*channels.split(sizes, 1), z, b, a)))
    heads = key_heads, key_dim, value_heads, value_dim
    widths = tuple(labels.widths.values())
    return WholeDeltaNet(tuple(labels.widths), *names, widths, layout, *heads, taps, taps_bias, a_log, dt_bias)


def _check_effects(effects: tuple[Expr, ...], rule: Expr) -> None:
    counting = apply("increase_count", _CACHE, _LAYER, 0)
    queries = "has_previous_state", "is_recording_past"
    done = [each for each in effects if each != counting and not (each.op in queries and each.args[0] == _CACHE)]
    if done != [apply("update_recurrent_state", _CACHE, apply("getitem", rule, 1), _LAYER)]:
        raise _refusal("it does something else with its cache")


def _read_convolution(given: dict[str, Any]) -> tuple[Any, Path, Path]:
    """Its input, (B, channels, 1), and where its weight and its bias are."""
    x, bias = given.pop("hidden_states", None), given.pop("bias", None)
    weight = match(apply("squeeze", hole("taps"), 1), given.pop("weight", None))
    usual = given.pop("conv_state", None) in _stored("conv") and given.pop("activation", None) in SILU
    if not (weight and usual) or given:
        raise _refusal("its convolution has another activation, weight or state")
    return x, _path(weight["taps"]), () if bias is None else _path(bias)


def _read_rule(given: dict[str, Any]) -> tuple[tuple[Any, ...], Any, Any, Path, Path]:
    """q, k and v; b; a; and where `a_log` and `dt_bias` are."""
    qkv = tuple(given.pop(name, None) for name in ("query", "key", "value"))
    rate = apply("softplus", apply("add", hole("a"), Expr("attribute", hole("dt_bias"))))
    decay = apply("mul", apply("neg", apply("exp", hole("a_log"))), rate)
    gates = match((decay, apply("sigmoid", hole("b"))), (given.pop("g", None), given.pop("beta", None)))
    if not gates:
        raise _refusal("it computes the decay or beta in another way")
    is_stored = given.pop("initial_state", None) in _stored("recurrent")
    if not is_stored or given != {"output_final_state": True, "use_qk_l2norm_in_kernel": True}:
        raise _refusal("its delta rule has other options")
    return qkv, gates["b"], gates["a"], _path(gates["a_log"]), gates["dt_bias"]


def _are_heads(heads: Tensor, channels: Tensor, size: int) -> bool:
    """Whether they are those channels, (B, C, 1), in order. Each head may be repeated for its value heads."""
    plain = channels.reshape(_ROWS, 1, -1, size)
    return heads.ndim == 4 and torch.equal(heads, plain.repeat_interleave(heads.shape[2] // plain.shape[2], 2))


def _columns(labels: Tensor, key_heads: int, total: int) -> Columns:
    shares = labels.reshape(_ROWS, key_heads, -1)
    start = int(shares[0, 0, 0])
    stride = int(shares[0, 1, 0]) - start if key_heads > 1 else shares.shape[2]
    heads, within = (torch.arange(size, device="cpu") for size in shares.shape[1:])
    columns = start + stride * heads.unsqueeze(1) + within
    if not (min(start, stride) >= 0 and columns.max() < total and torch.equal(shares, _labels(columns))):
        raise _refusal("its projections are laid out in another way")
    return Columns(start, stride)
