"""How a backbone's layers can run on packed rows in one kind of call, or why they cannot."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright._models.expressions import Expr, Path, callee, global_called, is_op
from tilewright._models.padding_layout import Causal
from tilewright._models.recognition import backbones
from tilewright._models.recognition.backbones import Signature, operands, whole
from tilewright._models.recognition.token_axes import (
    Axes,
    Count,
    Fixed,
    MixesError,
    Opaque,
    has_tokens,
    per_token,
    result_of,
)
from tilewright._models.recognition.tokenwise import (
    CACHE,
    MASK,
    RECURRENT_MASK,
    SHARED,
    Attending,
    Evaluation,
    Follower,
    RefusedError,
    UnknownError,
    remembered,
)
from tilewright._models.tracing import argument, results_of


class Input(enum.Enum):
    """What an argument of a layer must be."""

    STREAM = enum.auto()  # (B, S, H), or the packed result of a layer
    FEATURES = enum.auto()  # (B or 1, S, N)
    TABLES = enum.auto()  # two of those
    POSITIONS = enum.auto()  # (B or 1, S)
    MASK = enum.auto()
    RECURRENT_MASK = enum.auto()
    CACHE = enum.auto()


class Plan(NamedTuple):
    inputs: dict[Path, dict[int | str, Input]]  # of each layer, by place or name. It gets the others as they are
    scattered: frozenset[Path]  # layers whose results the backbone's own code reads
    attentions: tuple[Attending, ...]
    mixers: tuple[Path, ...]
    reads_positions: bool  # its masks split rows where the call's `position_ids` restart
    ends_packed: bool  # the last hidden state is as it was scattered


def plan_of(backbone: Any, signature: Signature) -> Plan | str:
    return remembered(backbone, (Plan, signature), lambda follower: _Planner(follower, signature).plan())


@dataclass(frozen=True)
class _Picked:
    """Some tokens of the hidden state."""

    index: Any


class _Planner(Evaluation):
    """Only what the layers' results reach has `Axes`. All else is computed from the padded batch, as ever."""

    def __init__(self, follower: Follower, signature: Signature) -> None:
        super().__init__()
        root: Any = follower.root
        self._follower, self._role, self._named = follower, root._tilewright_role, backbones.parameters_of(root)
        self._trace, self._given = backbones.follow(follower, (), signature)
        self._inputs: dict[Path, dict[int | str, Input]] = {}
        self._scattered: set[Path] = set()
        self._masks: list[Expr] = []
        self._mask = mask if (mask := argument("attention_mask")) in self._given else None
        self._shared: list[Any] = []
        self._followed: dict[Path, list[Any]] = {}
        self._outputs = [each for each in results_of(self._trace) if global_called(each)]
        holders = [*self._outputs, *filter(self._is_mask, self._trace.steps)]
        self._caches = [each.option(name) for each in holders for name in backbones.CACHES]

    def plan(self) -> Plan:
        for step in self._trace.steps:
            self(step)
        ends = backbones.last_hidden_states(self._trace)
        for output, end in zip(results_of(self._trace), ends, strict=True):
            if end is None or output.option("hidden_states") or any(each in self._shared for _, each in output.options):
                raise RefusedError("the backbone collects what its layers compute, or returns no last hidden state")
        if not (self._follower.attentions or self._follower.mixers):
            raise RefusedError("no layer calls transformers' attention interface")
        positions = {backbones.are_given_positions(each.option("position_ids")) for each in self._masks} == {True}
        ends = [each.args[0] if is_op(each, "view") else each for each in ends]
        packed = all(self._is_layer(each) or callee(each) == (self._role.norm,) for each in ends)
        attentions = tuple({each.path: each for each in self._follower.attentions}.values())
        mixers = tuple(dict.fromkeys(self._follower.mixers))
        return Plan(self._inputs, frozenset(self._scattered), attentions, mixers, positions, packed)

    def _is_layer(self, value: Any) -> bool:
        return len(path := callee(value)) == 2 and path[0] == self._role.layers

    def of(self, expr: Expr) -> Any:
        if expr.op in ("input", "attribute", "global"):
            return Fixed()
        if self._is_layer(expr):
            return self._layer(expr)
        if callee(expr) == (self._role.norm,) and len(expr.args) == 2 and not expr.options:
            self(expr.args[1])
            return self._hidden(callee(expr), (per_token(),), {})
        for each in _flat((*expr.args, *(value for _, value in expr.options))):
            if self._is_layer(each):
                self._scattered.add(callee(each))
            elif self._is_mask(each) and whole(expr) is not each:
                raise RefusedError("the backbone reads its causal mask")
        if expr.op == "starred":
            return (self(expr.args[0]),)
        args, options = self(expr.args), self.options(expr)
        picked = {each for each in args if type(each) is _Picked}
        if not (picked or has_tokens((*args, *options.values()))):
            return Fixed()
        if callee(expr):
            return self._hidden(callee(expr), args[1:], options)
        if expr.op == "getattr" and args[1] in ("shape", "dtype", "device"):
            return Fixed()
        if expr in self._outputs or (expr.op == "view" and expr in backbones.last_hidden_states(self._trace)):
            return Opaque()
        return self._between_layers(expr, args, options, picked)

    def _between_layers(self, expr: Expr, args: tuple[Any, ...], options: dict[str, Any], picked: set[_Picked]) -> Any:
        """Images' features are added as `hidden[where] += features`."""
        first, op = args[0], expr.op.removesuffix("_")
        if op == "getitem" and type(first) is Axes and type(next(_flat(args[1]))) is Fixed:
            return _Picked(expr.args[1])
        if op == "add" and type(first) is _Picked and type(args[1]) is Fixed:
            return first
        if op == "setitem" and type(first) is Axes and args[2] == _Picked(expr.args[1]):
            return first
        try:
            if not picked:
                return result_of(expr.op, args, options)
        except MixesError:
            pass
        raise RefusedError(f"the backbone may mix tokens between its layers ({expr.op})")

    def _hidden(self, path: Path, args: tuple[Any, ...], options: dict[str, Any]) -> Axes:
        result = self._follower.call(path, args, options)
        if type(result) is not Axes or result.kinds != per_token().kinds:
            raise RefusedError(f"{'.'.join(path)} returns something else than a hidden state")
        return result

    def _is_mask(self, value: Any) -> bool:
        value = whole(value)
        made = backbones.plain_mask(value, self._mask) or backbones.is_recurrent_mask(value, self._mask)
        return bool(made) or (is_op(value, "input") and self._given[value].kind is Causal)

    def _layer(self, call: Expr) -> Axes:
        path, kinds = callee(call), {key: self._kind(key, whole(each)) for key, each in operands(call)}
        self((call.args[1:], call.options))
        if kinds not in self._followed.setdefault(path, []):  # on another way
            self._followed[path].append(kinds)
            attentions = len(self._follower.attentions)
            try:
                self._follow(path, kinds)
            except RefusedError as refusal:
                if len(self._follower.attentions) > attentions:  # so the tables were not the cause
                    raise
                try:  # the tables may be one complex tensor
                    self._follow(path, {key: Input.FEATURES if it is Input.TABLES else it for key, it in kinds.items()})
                except RefusedError as other:
                    raise (other if type(refusal) is UnknownError else refusal) from None
        return per_token()

    def _follow(self, path: Path, kinds: dict[int | str, Any]) -> None:
        values = {key: _VALUES[kind]() if type(kind) is Input else kind for key, kind in kinds.items()}
        args = tuple(value for key, value in values.items() if type(key) is int)
        self._hidden(path, args, {key: value for key, value in values.items() if type(key) is str})
        known = self._inputs.setdefault(path, {})
        if any(known.setdefault(key, kind) is not kind for key, kind in kinds.items() if type(kind) is Input):
            raise RefusedError(f"{'.'.join(path)} is called in several ways")

    def _kind(self, key: int | str, value: Any) -> Any:
        """An `Input`, or what the layer's trace gets for an argument that stays as it is."""
        if type(value) not in _TRACED:
            return value
        if key in (0, "hidden_states"):
            return Input.STREAM
        self._scattered.update(callee(each) for each in _flat(value) if self._is_layer(each))
        if self._is_mask(value):
            self._masks.append(value)
            return Input.RECURRENT_MASK if global_called(value) == backbones.RECURRENT else Input.MASK
        if value in self._caches:
            return Input.CACHE
        if value == Expr("dict") or (global_called(value) and not any(each for _, each in operands(value))):
            self._shared.append(value)
            return SHARED
        if is_op(value, "attribute") or (is_op(value, "input") and value.args[0] not in self._named):
            return _OTHER
        if key == "position_ids":  # those of images have three axes, and only rotary modules read them
            rows = is_op(value, "expand") or (is_op(value, "getitem") and is_op(value.args[1], "slice"))
            return _OTHER if rows or (is_op(value, "input") and self._given[value].ndim != 2) else Input.POSITIONS
        return Input.TABLES if key == "position_embeddings" else Input.FEATURES


def _flat(value: Any) -> Any:
    if type(value) is tuple:
        for each in value:
            yield from _flat(each)
    else:
        yield value


_TRACED = Expr, tuple
_OTHER = Opaque()
_VALUES: dict[Input, Callable[[], Any]] = {
    Input.STREAM: per_token,
    Input.FEATURES: per_token,
    Input.TABLES: lambda: (per_token(), per_token()),
    Input.POSITIONS: lambda: Axes((Count.BATCH, Count.LENGTH)),
    Input.MASK: lambda: MASK,
    Input.RECURRENT_MASK: lambda: RECURRENT_MASK,
    Input.CACHE: lambda: CACHE,
}
