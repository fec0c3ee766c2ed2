"""What a model's `forward` does around its layers for one new token, by tracing."""

import math
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from tilewright._models.expressions import Expr, Path, callee, global_called, is_op, rewritten, value_at, walk
from tilewright._models.head_flow import number_of, operands_of
from tilewright._models.padding_backbone import Backbone
from tilewright._models.padding_wrappers import child_handed_on
from tilewright._models.recognition import backbones
from tilewright._models.recognition.backbones import Given, Signature, operands, whole
from tilewright._models.recognition.token_axes import Axes, Count, Fixed, MixesError, leaves, result_of
from tilewright._models.recognition.tokenwise import (
    LIKE,
    Evaluation,
    Follower,
    RefusedError,
    at,
    is_library,
    remembered,
)
from tilewright._models.swapping import active_role
from tilewright._models.tracing import argument

_IDS, _POSITIONS = argument("input_ids"), argument("position_ids")
WEIGHT = Expr("attribute", ("weight",))
_WEIGHT_DTYPE = Expr("getattr", (WEIGHT, "dtype"))
_STEP_INPUTS = frozenset(
    ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", *backbones.CACHES)
)
_TABLES = "position_embeddings"
_NOT_BY_POSITION = "the rotary tables do not follow from each token's position alone"


class Factor(NamedTuple):
    """A number that is read from a module for each call."""

    path: Path
    value: Any  # as traced

    def read(self, model: nn.Module) -> float:
        """NaN if it is none."""
        module = at(model, self.path)

        def rounded(each: Expr) -> Any:
            if not is_op(each, "to"):
                return each
            x = value_at(module, each.args[0].args)
            return x.to(module.weight.dtype).item() if isinstance(x, Tensor) and x.numel() == 1 else x

        number = number_of(module, rewritten(self.value, rounded))
        return math.nan if number is None else float(number)


_Embedded = tuple[Path, tuple[Factor, ...]]


class Structure(NamedTuple):
    """Paths start at the model."""

    wrappers: tuple[Path, ...]  # between the head and the backbone
    backbone: Path
    embedding: Path
    factors: tuple[Factor, ...]  # of the embeddings
    layers: tuple[Path, ...]
    masks: tuple[str, ...]  # for each layer, the function that makes its mask
    rotaries: tuple[Path, ...]
    wrappers_look: bool  # at the mask or the cache, and do not only pass them on


def structure_of(model: Any, child: str, signature: Signature) -> Structure | str:
    """`child` is what the model calls with `signature`. Or why the step cannot stand in for that call."""
    path = tuple(child.split("."))
    return remembered(model, (Structure, path, signature), lambda follower: _read(follower, path, signature))


def _read(follower: Follower, path: Path, signature: Signature) -> Structure:
    wrappers, embedded, wrappers_look = [], None, False
    while not active_role(at(follower.root, path), Backbone):
        wrappers.append(path)
        path, signature, embedded, looks = _through_wrapper(follower, path, signature, embedded)
        wrappers_look |= looks
    named = backbones.parameters_of(backbone := at(follower.root, path))
    if others := [name for name, value in signature if value is not None and name not in _STEP_INPUTS]:
        raise RefusedError(f"the call gives the model {others[0]}")
    if "inputs_embeds" not in named:  # with which it is asked for its rotary tables
        raise RefusedError("the backbone takes no inputs_embeds")
    signature = (*signature, *[("return_dict", True)] * ("return_dict" in named))
    trace, role = backbones.follow(follower, path, signature).trace, backbone._tilewright_role
    if any(callee(each) or each.op.endswith("_") for each in trace.effects):
        raise RefusedError("the backbone does more than it returns")

    ways, rotaries = set(), _Tables(follower, path, dict(signature)["position_ids"].ndim)
    for hidden in backbones.last_hidden_states(trace):
        if not role.norm or callee(hidden) != (role.norm,):
            raise RefusedError("the backbone does not end with a norm of its last layer's result")
        layers: list[Path] = []
        masks: list[str] = []
        hidden = whole(hidden.args[1])
        while callee(hidden)[:1] == (role.layers,):
            given = {key: whole(each) for key, each in operands(hidden)}
            layers.insert(0, (*path, *callee(hidden)))
            hidden = given.pop(0, None) or given.pop("hidden_states", None)
            masks.insert(0, _read_arguments(given, rotaries))
        source, factors = _without_factors(hidden, path)
        outside = embedded if source == argument("inputs_embeds") else None
        embedding, earlier = outside or (_embedding(follower, path, source), ())
        ways.add((embedding, earlier + factors, tuple(layers), tuple(masks)))
    if len(ways) != 1:
        raise RefusedError("the backbone branches on its inputs")
    return Structure(tuple(wrappers), path, *ways.pop(), tuple(rotaries.modules), wrappers_look)


def _through_wrapper(
    follower: Follower, path: Path, signature: Signature, embedded: _Embedded | None
) -> tuple[Path, Signature, _Embedded | None, bool]:
    """Of a module that may embed the token, and gives its child that with the call's own mask, positions and cache.

    The last result is whether it does anything else with the mask or the cache.
    """
    wrapper, given = at(follower.root, path), dict(signature)
    if not any(active_role(each, Backbone) for each in wrapper.modules()):
        why = backbones.find_parts(wrapper)
        raise RefusedError(why if isinstance(why, str) else "the step does not know this kind of backbone")

    def opaque(value: Any) -> bool:
        return is_library(value) or getattr(value, "__name__", "") == "get_input_embeddings"

    trace = backbones.follow(follower, path, signature, opaque).trace
    calls = child_handed_on(trace)
    refusal = RefusedError(f"{type(wrapper).__name__} does more for a new token than embed it")
    if (
        len(calls) != 1
        or len(calls[0].args) > 1
        or any(callee(each) or each.op.endswith("_") for each in trace.effects)
    ):
        raise refusal
    passed = {name: each for name, each in calls[0].options if each is not None and name != "return_dict"}
    if (embeddings := passed.pop("inputs_embeds", None)) is not None:
        if embeddings != argument("inputs_embeds"):
            source, factors = _without_factors(embeddings, path)
            embedded = _embedding(follower, path, source), factors
        given |= {"inputs_embeds": Given(Tensor, 3), "input_ids": None}
    if _makes_masks(passed.get("attention_mask"), wrapper):
        passed["attention_mask"] = argument("attention_mask")
    expected = {name: each for name, each in given.items() if each is not None and name in _STEP_INPUTS}
    inputs = {name: argument(name) if type(each) is Given else each for name, each in expected.items()}
    if passed != {name: each for name, each in inputs.items() if name != "inputs_embeds"}:
        raise refusal
    kept = [argument(name) for name in ("attention_mask", *backbones.CACHES)]
    looks = any(each != calls[0] and any(x in kept for x in operands_of(each)) for each in walk(trace.steps))
    return (*path, *callee(calls[0])), tuple(expected.items()), embedded, looks


def _makes_masks(value: Any, wrapper: Any) -> bool:
    """Whether it is the mask of each of the config's types of layers, which the backbone would make itself."""
    name = "create_masks_for_generate"
    if global_called(value) != name or not backbones.is_stock_mask(wrapper, name):
        return False
    kinds = set(getattr(wrapper.config.get_text_config(), "layer_types", None) or [None])
    return backbones.has_plain_options(value) and kinds <= {"full_attention", "sliding_attention"}


def _read_arguments(given: dict[int | str, Any], rotaries: "_Tables") -> str:
    """Of a layer. Returns the name of its mask's function."""
    mask = given.pop("attention_mask", None)
    if not (name := backbones.RECURRENT if backbones.is_recurrent_mask(mask) else backbones.plain_mask(mask)):
        raise RefusedError("a layer's mask is not plainly causal")
    caches = [key for key in backbones.CACHES if given.pop(key, None) == mask.option(key) == argument(key)]
    if any(each is not None and type(each) is not Axes for each in leaves(rotaries(given.pop(_TABLES, None)))):
        raise RefusedError(_NOT_BY_POSITION)
    if not caches or any(each is not None for key, each in given.items() if key not in ("position_ids", "use_cache")):
        raise RefusedError("a layer gets more than a mask, rotary tables and the call's cache")
    return name


class _Tables(Evaluation):
    """Refuses rotary tables whose rows depend on more than a token's position."""

    def __init__(self, follower: Follower, path: Path, ndim: int) -> None:
        super().__init__()
        self._follower, self._path, self._ndim = follower, path, ndim
        self.modules: dict[Path, None] = {}

    def of(self, expr: Expr) -> Any:
        if expr == _POSITIONS:
            return Axes((Fixed(), Count.BATCH, Count.LENGTH)[-self._ndim :])
        inputs = [each for each in walk(expr) if each.op == "input"]
        if _POSITIONS not in inputs:
            return LIKE if inputs else Fixed()
        args, options = self(expr.args), self.options(expr)
        if callee(expr):
            self.modules[path := (*self._path, *callee(expr))] = None
            return self._follower.call(path, args[1:], options)
        try:
            return result_of(expr.op, args, options)
        except MixesError:
            raise RefusedError(_NOT_BY_POSITION) from None


def _without_factors(value: Any, path: Path) -> tuple[Any, tuple[Factor, ...]]:
    if is_op(value, "to") and is_op(value.args[-1], "getattr", "attribute") and value.args[-1].args[-1] == "device":
        return _without_factors(value.args[0], path)
    if is_op(value, "mul"):
        for x, factor in (value.args, value.args[::-1]):
            if _is_number(factor):
                source, factors = _without_factors(x, path)
                return source, (*factors, Factor(path, factor))
    return value, ()


def _is_number(value: Any) -> bool:
    if is_op(value, "mul", "div", "pow"):
        return all(map(_is_number, value.args))
    if is_op(value, "to"):
        return len(value.args) == 2 and is_op(value.args[0], "attribute") and value.args[1] == _WEIGHT_DTYPE
    return is_op(value, "attribute") or isinstance(value, Real)


def _embedding(follower: Follower, path: Path, source: Any) -> Path:
    """`source` must be a child's call on the tokens."""
    if not (is_op(source, "call") and source.args[1:] == (_IDS,) and not source.options):
        raise RefusedError("the first layer's input is more than a scaled embedding")
    if (getter := callee(source.args[0]))[-1:] == ("get_input_embeddings",):
        module = at(follower.root, (*path, *getter[:-1])).get_input_embeddings()
        name = next((name for name, each in follower.root.named_modules() if each is module), "")
        return tuple(name.split("."))
    return (*path, *callee(source))


def embedding_scale(module: nn.Module) -> float | None:
    """None unless it looks its weight's rows up, and at most scales them."""

    def read(follower: Follower) -> tuple[Factor, ...] | None:
        first = backbones.parameters_of(module)[0]
        trace = backbones.follow(follower, (), ((first, Given(Tensor, 2)),)).trace
        source, factors = _without_factors(trace.result, ())
        plain = is_op(source, "embedding") and source.args[:2] == (argument(first), WEIGHT) and not trace.effects
        return factors if plain and source.args[3:4] in ((), (None,)) and source.option("max_norm") is None else None

    factors = remembered(module, embedding_scale, read)
    return math.prod(each.read(module) for each in factors) if isinstance(factors, tuple) else None
