"""What a model's `forward` does around its head, by tracing. Numbers are read from the model on each call."""

import dis
import functools
import inspect
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.expressions import Expr, Path, is_op, value_at, walk
from tilewright._models.head_flow import (
    LOSS_FUNCTION,
    Flow,
    follow,
    global_of,
    makes_record,
    number_of,
    operands_of,
    sources_of,
)
from tilewright._models.head_logits import PROPERTIES, QUERIES
from tilewright._models.head_recipe import Scaling
from tilewright._models.observers import origin
from tilewright._models.swapping import body_of, stock_class
from tilewright._models.tracing import argument, results_of

_Call = tuple[tuple[str, bool | None], ...]  # each argument that is given, with its value if it is a flag
_SCALES = ("mul", "div", "neg", "tanh")
_BALANCE = Expr("global", ("load_balancing_loss_func",))
_LOSS_PARAMETERS = ("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")
_DECODING = ("input_ids", "attention_mask", "position_ids", "cache", "past_key_values")
_OF_OUTPUTS = ("output_", "return_dict", "logits_to_keep")


class Head(NamedTuple):
    """The logits are `layer(backbone(...).last_hidden_state) / divisor`, under the cap. Both are attribute paths."""

    backbone: str
    layer: str
    divisor: float
    softcap: float | None


class _Plain(NamedTuple):
    """A `forward` that only calls its backbone and its head."""

    backbone: str
    scales: tuple[tuple[Any, ...], ...]  # the steps after the head


class Reading(NamedTuple):
    """Of one kind of call."""

    traced: bool = False
    why_logits: str = ""  # how the forward needs the full logits
    compiles: bool = False  # the compiler can follow deferred logits through it
    asks_classes: bool = True  # by `super()`, or by `isinstance` of the model or its head
    only_loss: bool = False  # all that it takes from a token's hidden state is that token's loss
    takes_shifted: bool = False  # its losses get the call's `shift_labels`
    plain: _Plain | None = None
    assumptions: tuple[Assumption, ...] = ()
    numbers: tuple[Path, ...] = ()  # that the trace took for other than None


_readings: WeakKeyDictionary[nn.Module, dict[tuple[str, _Call], Reading]] = WeakKeyDictionary()


def read_call(model: Any, head: str, arguments: dict[str, Any]) -> Reading:
    given = {name: value for name, value in arguments.items() if value is not None and name != "return_dict"}
    if type(given.get("logits_to_keep")) is int and not given["logits_to_keep"]:
        del given["logits_to_keep"]
    call = tuple((name, value if type(value) is bool else None) for name, value in given.items())
    known = _readings.setdefault(model, {})
    found = known.get((head, call))
    if (
        found is None
        or changed(found.assumptions, model)
        or any(value_at(model, path) is None for path in found.numbers)
    ):
        found = known[head, call] = _read(model, tuple(head.split(".")), call)
    return found


def forget(model: Any) -> None:
    """A trace that failed has no assumptions, and so is not tried again until this."""
    _readings.pop(model, None)


def read_training(model: Any, head: str, *others: str) -> Reading:
    """Of a call with text, labels and the `others`."""
    parameters = list(_parameters(model).values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [each.name for each in named if each.default is each.empty or each.name in ("input_ids", "labels")]
    names = needed if len(needed) > 1 else [named[0].name, *needed]
    return read_call(model, head, dict.fromkeys([*names, *others], ...))


def read_head(model: Any) -> Head | str:
    """Of a patched language model that passes a decoding step's inputs on to its backbone; or why it has none."""
    layer, parameters = model._tilewright_role.head, _parameters(model)
    inputs = {name: ... for name in _DECODING if name in parameters} | {"use_cache": True}
    plain = read_call(model, layer, inputs).plain if "input_ids" in inputs else None
    if plain is None or getattr(model.config, "is_encoder_decoder", False):
        return "its forward does more than call a decoder and a head, and scale and cap the logits"
    if (scaling := _scaling(model, plain.scales)) is None:
        return "the logits' scale or cap is not a number"
    return Head(plain.backbone, layer, scaling.divisor / scaling.multiplier, scaling.softcap)


def _parameters(model: Any) -> Any:
    return _signature(stock_class(model).forward).parameters


_signature = functools.lru_cache(256)(inspect.signature)


def _scaling(model: Any, scales: tuple[tuple[Any, ...], ...]) -> Scaling | None:
    scaling: Scaling | None = Scaling()
    for method, *numbers in scales:
        scaling = scaling and scaling.after(method, *(number_of(model, each) for each in numbers))
    return scaling


def _read(model: Any, head: Path, call: _Call) -> Reading:
    given = {name: argument(name) if flag is None else flag for name, flag in call}
    if (flow := follow(model, head, (), given, set())) is None:
        return Reading()
    numbers = [each.args for each in walk(flow.trace.steps) if each.op == "attribute" and number_of(model, each)]
    why = flow.why or ("" if flow.losses else f"does not itself take a cross-entropy of {'.'.join(head)}")
    compiles = not (why or flow.hides_loss_module) and (not flow.makes_loss_module or _names_loss_class(model))
    asks_classes = any(_is_about_classes(each, head) for each in flow.assumptions)
    return Reading(
        traced=True,
        why_logits=why,
        compiles=compiles and not asks_classes,
        asks_classes=asks_classes,
        only_loss=_has_only_loss(model, flow, given),
        takes_shifted={_passed_to(loss).get("shift_labels") for loss in flow.losses} == {argument("shift_labels")},
        plain=_plain(model, flow, given),
        assumptions=flow.assumptions,
        numbers=tuple(numbers),
    )


def _is_about_classes(assumption: Assumption, head: Path) -> bool:
    owner, asked = assumption.path[:-2], assumption.path[-2:]
    is_isinstance = assumption.holder is None and asked == ("__class__", "__name__")
    return isinstance(assumption.holder, type) or (is_isinstance and owner == head[: len(owner)])


def _names_loss_class(model: Any) -> bool:
    """Whether its `forward` finds that class as a global, where another can be put."""
    code = dis.get_instructions(body_of(model))
    return {each.opname for each in code if each.argval == "CrossEntropyLoss"} == {"LOAD_GLOBAL"}


class _Chain(NamedTuple):
    """From the backbone's call to some logits."""

    backbone: Expr
    head: Expr
    hidden: list[Expr]  # the head's input, back to the backbone's last hidden state
    scales: tuple[tuple[Any, ...], ...]  # each a method and its numbers


def _chain(flow: Flow, logits: Any) -> _Chain | None:
    """If each token's logits come from its hidden state alone, and stay in its place."""
    scales = []
    while flow.holds_logits(logits) and logits not in flow.heads:
        op, sources = logits.op.removesuffix("_"), [each for each in logits.args if flow.holds_logits(each)]
        if op not in (*_SCALES, "to", "contiguous"):
            return None
        if op in _SCALES:
            scales.append((op, *(each for each in logits.args if each != sources[0])))
        logits = sources[0]
    if logits not in flow.heads or len(logits.args) != 2:
        return None
    hidden = sources_of(flow.module, logits.args[1])
    if not (is_op(last := hidden[-1], "getattr", "getitem") and last.args[1] in ("last_hidden_state", 0)):
        return None
    called = is_op(backbone := last.args[0], "call") and is_op(backbone.args[0], "attribute")
    return _Chain(backbone, logits, hidden, tuple(reversed(scales))) if called else None


def _has_only_loss(model: Any, flow: Flow, given: dict[str, Any]) -> bool:
    """Whichever way it branches."""
    chains = [_chain_of_loss(flow, loss, given) for loss in flow.losses]
    results = results_of(flow.trace)
    if flow.why or not all(chains) or any(set(flow.losses).isdisjoint(walk(each)) for each in results):
        return False
    if not {argument("labels"), argument("shift_labels")}.isdisjoint(
        each for effect in flow.trace.effects if effect not in flow.losses for each in walk(effect)
    ):
        return False  # it may change them in place
    backbones = {chain.backbone for chain in chains if chain}
    known = {step for chain in chains if chain for step in (chain.head, *chain.hidden)}

    def is_field(value: Any) -> bool:
        return is_op(value, "getattr", "getitem") and value.args[0] in backbones

    def has_hidden(value: Any) -> bool:
        if is_field(value):
            return type(value.args[1]) is not str or value.args[1] == "last_hidden_state"
        return value in backbones or (value in known and value not in flow.heads)

    for step in (*flow.steps, Expr("return", tuple(results))):
        operands = [_root(each, is_field) for each in operands_of(step)]
        if step in known or step.op in QUERIES:
            continue
        returned = [each for name, each in step.options if name != "logits"] if makes_record(model, step) else []
        if step in flow.heads or any(map(has_hidden, operands)) or any(map(flow.holds_logits, operands_of(returned))):
            return False
        if (fields := list(filter(is_field, operands))) and not makes_record(model, step):
            # transformers' router loss weighs each token by the mask.
            balances = _BALANCE in step.args[:1] and origin(global_of(model, _BALANCE)).startswith("transformers.")
            mask = fields[0].args[0].option("attention_mask")
            if not (balances and mask is not None and mask in operands):
                return False
    return len({backbone.args[0] for backbone in backbones}) == 1


def _passed_to(loss: Expr) -> dict[str, Any]:
    return dict(zip(_LOSS_PARAMETERS, loss.args[1:], strict=False)) | dict(loss.options)


def _chain_of_loss(flow: Flow, loss: Expr, given: dict[str, Any]) -> _Chain | None:
    """If it is the model's loss function, on the call's own labels."""
    passed = _passed_to(loss)
    same = all(passed.get(name) == given.get(name) for name in ("labels", "shift_labels", "ignore_index"))
    chain = _chain(flow, passed.get("logits")) if same and loss.args[0] == LOSS_FUNCTION else None
    return chain if chain and _scaling(flow.module, chain.scales) else None


def _root(value: Any, is_field: Any) -> Any:
    """What an attribute such as `x.T` has the values of."""
    while is_op(value, "getattr") and not is_field(value) and value.args[1] not in PROPERTIES:
        value = value.args[0]
    return value


def _plain(model: Any, flow: Flow, given: dict[str, Any]) -> _Plain | None:
    results = results_of(flow.trace)
    if flow.why or flow.trace.effects or not all(makes_record(model, each) for each in results):
        return None
    ways = {_plain_way(model, _chain(flow, each.option("logits")), given) for each in results}
    return ways.pop() if len(ways) == 1 else None


def _plain_way(model: Any, chain: _Chain | None, given: dict[str, Any]) -> _Plain | None:
    if chain is None or not all(is_op(each, "getitem", "getattr", "contiguous") for each in chain.hidden):
        return None
    if not isinstance(backbone := value_at(model, path := chain.backbone.args[0].args), nn.Module):
        return None
    order = list(_parameters(backbone))[1:]
    passed = dict(zip(order, chain.backbone.args[1:], strict=False)) | dict(chain.backbone.options)
    inputs = {name: each for name, each in passed.items() if each is not None and not name.startswith(_OF_OUTPUTS)}
    return _Plain(".".join(path), chain.scales) if inputs == given else None
