"""What a model's `forward` does around its head, by tracing. Numbers are read from the model on each call."""

import dis
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import nn

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.expressions import Expr, is_op, outcomes, walk
from tilewright._models.head_logits import PROPERTIES, QUERIES
from tilewright._models.head_recipe import STEPS, Scaling
from tilewright._models.observers import origin
from tilewright._models.swapping import stock_class
from tilewright._models.tracing import Trace, argument, trace_forward

_Path = tuple[str, ...]
_Call = tuple[tuple[str, bool | None], ...]  # each argument that is given, with its value if it is a flag
_SCALES = ("mul", "div", "neg", "tanh")
_ARITHMETIC = {"mul": operator.mul, "div": operator.truediv, "pow": operator.pow, "neg": operator.neg}
_LOSS, _BALANCE = Expr("global", ("loss_function",)), Expr("global", ("load_balancing_loss_func",))
_LOSS_PARAMETERS = ("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")
_DECODING = ("input_ids", "attention_mask", "position_ids", "cache", "past_key_values")
_OF_OUTPUTS = ("output_", "return_dict", "logits_to_keep")


class Head(NamedTuple):
    """The logits are `layer(backbone(...).last_hidden_state) / divisor`, under the cap. Both are attribute paths."""

    backbone: str
    layer: str
    divisor: float
    softcap: float | None


class Reading(NamedTuple):
    """Of one kind of call."""

    traced: bool = False
    why_logits: str = ""  # how the forward needs the full logits
    compiles: bool = False  # the compiler can follow deferred logits through it
    only_loss: bool = False  # all that it takes from a token's hidden state is that token's loss
    plain: tuple[str, tuple[tuple[Any, ...], ...]] | None = None  # the backbone's name, and the steps after the head
    assumptions: tuple[Assumption, ...] = ()
    numbers: tuple[_Path, ...] = ()  # that the trace took for other than None


_readings: WeakKeyDictionary[nn.Module, dict[tuple[str, _Call], Reading]] = WeakKeyDictionary()


def read_call(model: Any, head: str, arguments: dict[str, Any]) -> Reading:
    given = {name: value for name, value in arguments.items() if value is not None and name != "return_dict"}
    if type(given.get("logits_to_keep")) is int and not given["logits_to_keep"]:
        del given["logits_to_keep"]
    call = tuple((name, value if type(value) is bool else None) for name, value in given.items())
    known = _readings.setdefault(model, {})
    found = known.get((head, call))
    if found is None or changed(found.assumptions, model) or any(_at(model, path) is None for path in found.numbers):
        found = known[head, call] = _read(model, tuple(head.split(".")), call)
    return found


def forget(model: Any) -> None:
    """A trace that failed has no assumptions, and so is not tried again until this."""
    _readings.pop(model, None)


def read_training(model: Any, head: str) -> Reading:
    """Of a call with text and labels."""
    parameters = list(_parameters(model).values())[1:]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [each.name for each in named if each.default is each.empty or each.name in ("input_ids", "labels")]
    return read_call(model, head, dict.fromkeys(needed if len(needed) > 1 else [named[0].name, *needed], ...))


def read_head(model: Any) -> Head | str:
    """Of a patched language model that passes a decoding step's inputs on to its backbone; or why it has none."""
    layer, parameters = model._tilewright_role.head, _parameters(model)
    inputs = {name: ... for name in _DECODING if name in parameters} | {"use_cache": True}
    plain = read_call(model, layer, inputs).plain if "input_ids" in inputs else None
    if plain is None or getattr(model.config, "is_encoder_decoder", False):
        return "its forward does more than call a decoder and a head, and scale and cap the logits"
    if (scaling := _scaling(model, plain[1])) is None:
        return "the logits' scale or cap is not a number"
    return Head(plain[0], layer, scaling.divisor / scaling.multiplier, scaling.softcap)


def _parameters(model: Any) -> Any:
    return _signature(stock_class(model).forward).parameters


_signature = functools.lru_cache(256)(inspect.signature)


def _at(module: Any, path: _Path) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, module)


def _number(module: Any, value: Any) -> Any:
    """None if it is none."""
    if is_op(value, *_ARITHMETIC):
        operands = [_number(module, each) for each in value.args]
        return None if None in operands else _ARITHMETIC[value.op](*operands)
    value = _at(module, value.args) if is_op(value, "attribute") else value
    return value if isinstance(value, (int, float)) else None


def _scaling(model: Any, scales: tuple[tuple[Any, ...], ...]) -> Scaling | None:
    scaling: Scaling | None = Scaling()
    for method, *numbers in scales:
        scaling = scaling and scaling.after(method, *(_number(model, each) for each in numbers))
    return scaling


def _read(model: Any, head: _Path, call: _Call) -> Reading:
    given = {name: argument(name) if flag is None else flag for name, flag in call}
    if (flow := _follow(model, head, (), given, set())) is None:
        return Reading()
    numbers = [each.args for each in walk(flow.trace.steps) if each.op == "attribute" and _number(model, each)]
    why = flow.why or ("" if flow.losses else f"does not itself take a cross-entropy of {'.'.join(head)}")
    compiles = not (why or flow.hides_loss_module) and (not flow.makes_loss_module or _names_loss_class(model))
    facts = compiles, _has_only_loss(model, flow, given), _plain(model, flow, given)
    return Reading(True, why, *facts, flow.assumptions, tuple(numbers))


def _names_loss_class(model: Any) -> bool:
    """Whether its `forward` finds that class as a global, where another can be put."""
    code = dis.get_instructions(inspect.unwrap(stock_class(model).forward))
    return {each.opname for each in code if each.argval == "CrossEntropyLoss"} == {"LOAD_GLOBAL"}


class _Flow:
    """Where the head's result goes in one trace, and in those of the modules that lie between."""

    def __init__(self, module: Any, head: _Path, found: Trace, logits: set[Expr]) -> None:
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
            callee = step.args[0] if step.op == "call" else None
            if is_op(callee, "attribute") and callee.args and callee.args == head[: len(callee.args)]:
                self._enter(step)
            elif any(map(self.holds_logits, _operands(step))):
                self._use(step)
            elif Expr("attribute") in _operands(step):  # the module itself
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
            self.helpers.update(_helper(_sources(self.module, each)[-1]) for each in call.args[1:])
            return
        if (inner := self._inside(call, self.head[len(path) :])) is None:
            self.complete = False
        elif not inner.logits:
            self.logits.remove(call)

    def _inside(self, call: Expr, head: _Path) -> "_Flow | None":
        """The flow in a child that `call` calls."""
        path, names = call.args[0].args, {**dict(enumerate(call.args[1:])), **dict(call.options)}
        given = {name: argument(str(name)) if type(each) is Expr else each for name, each in names.items()}
        logits = {given[name] for name, each in names.items() if self.holds_logits(each)}
        args = tuple(given.pop(place) for place in range(len(call.args) - 1))
        if (inner := _follow(_at(self.module, path), head, args, given, logits)) is not None:
            self.why, self.losses = self.why or inner.why, self.losses + inner.losses
            self.hides_loss_module |= inner.makes_loss_module or inner.hides_loss_module
            self.assumptions += tuple(
                each if each.holder is not None else Assumption(None, path + each.path, each.value, each.plain)
                for each in inner.assumptions
            )
        return inner

    def _use(self, step: Expr) -> None:
        direct = [each for each in step.args if self.holds_logits(each)]
        if step.op in QUERIES or (step.op == "add" and not direct) or _makes_record(self.module, step):
            return
        callee = step.args[0] if step.op == "call" else None
        if self._is_loss(step):
            self.losses.append(step)
            self.makes_loss_module |= is_op(callee, "call")
        elif len(direct) == 1 and self._is_notable(step, direct[0]):
            self.logits.add(step)
            if step.op.startswith("tanh") or direct[0] in self.capped:
                self.capped.add(step)
        elif is_op(callee, "attribute") and isinstance(_at(self.module, callee.args), nn.Module):
            if (inner := self._inside(step, ())) is None:
                self.complete = False
            elif inner.holds_logits(inner.trace.result):
                self.logits.add(step)
        else:
            self.helpers.add(_helper(step))
            self.why = self.why or f"uses them in {_helper(step) or step.op}"

    def _is_notable(self, step: Expr, logits: Expr) -> bool:
        """Whether deferred logits stay so, as far as a trace can tell."""
        op, other = step.op.removesuffix("_"), next((each for each in step.args if each != logits), None)
        if op in ("mul", "div", "add") and any(each.op == "input" for each in walk(other)):
            return is_op(other, "to") and not any(each.op == "input" for each in walk(other.args[0]))
        if op in ("mul", "div"):
            is_number = not is_op(other, "attribute") or bool(_number(self.module, other))
            return is_number and (op == "mul" or step.args[0] == logits)
        if op == "add":
            return step.op == op and logits not in self.capped and _number(self.module, other) is None
        return (op in STEPS or op == "getitem") and not (op == "tanh" and logits in self.capped)

    def _is_loss(self, step: Expr) -> bool:
        if step.op != "call":
            return step.op == "cross_entropy" and not _has_class_weights(step, 2)
        callee = step.args[0]
        if is_op(callee, "attribute"):
            return type(_at(self.module, callee.args)) is nn.CrossEntropyLoss
        made = is_op(callee, "call") and callee.args[0] == Expr("global", ("CrossEntropyLoss",))
        return callee == _LOSS or (made and not _has_class_weights(callee, 1))


def _has_class_weights(step: Expr, place: int) -> bool:
    return step.option("weight", *step.args[place : place + 1]) is not None


def _follow(
    module: Any, head: _Path, args: tuple[Any, ...], options: dict[str, Any], logits: set[Expr]
) -> _Flow | None:
    """Helpers are looked into only if they matter, since many cannot be traced."""
    config = type(getattr(module, "config", None))

    def run(skipped: Callable[[str], bool]) -> _Flow | None:
        def opaque(value: Any) -> bool:
            name = value.__name__ if inspect.isfunction(value) else "forward"
            if name == "forward" or getattr(config, name, None) is value:
                return False
            return skipped(name) or origin(value).startswith("transformers.loss.")

        found = trace_forward(module, *args, opaque=opaque, allow_effects=True, allow_errors=True, **options)
        if isinstance(found, str) or not _results(found):
            return None
        flow = _Flow(module, head, found, logits)
        return flow if flow.complete else None

    first = run(lambda name: True)
    if first is None or not any(first.helpers):
        return first
    others = {_helper(step) for step in first.steps} - first.helpers
    return run(others.__contains__) or (first if first.losses and not first.why else None)


def _results(found: Trace) -> list[Any]:
    return [each for each in outcomes(found.result) if not is_op(each, "raise")]


def _helper(step: Any) -> str:
    """The name of what a step calls; empty if it is no call."""
    return step.args[0].args[-1] if is_op(step, "call") and is_op(step.args[0], "global", "attribute") else ""


def _operands(value: Any) -> Iterator[Any]:
    for each in (*value.args, *(option for _, option in value.options)) if type(value) is Expr else value:
        if type(each) is tuple or is_op(each, "dict", "slice"):
            yield from _operands(each)
        else:
            yield each


def _global(module: Any, callee: Any) -> Any:
    """As the `forward` of the module's class or of one of its bases sees it."""
    if not is_op(callee, "global"):
        return None
    forwards = (inspect.unwrap(vars(kind)["forward"]) for kind in type(module).__mro__ if "forward" in vars(kind))
    homes = (getattr(forward, "__globals__", {}) for forward in forwards)
    return next((home[callee.args[0]] for home in homes if callee.args[0] in home), None)


def _makes_record(module: Any, step: Any) -> bool:
    kind = _global(module, step.args[0]) if is_op(step, "call") else None
    return isinstance(kind, type) and issubclass(kind, dict)


class _Chain(NamedTuple):
    """From the backbone's call to some logits."""

    backbone: Expr
    head: Expr
    hidden: list[Expr]  # the head's input, back to the backbone's last hidden state
    scales: tuple[tuple[Any, ...], ...]  # each a method and its numbers


def _chain(flow: _Flow, logits: Any) -> _Chain | None:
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
    hidden = _sources(flow.module, logits.args[1])
    if not (is_op(last := hidden[-1], "getattr", "getitem") and last.args[1] in ("last_hidden_state", 0)):
        return None
    called = is_op(backbone := last.args[0], "call") and is_op(backbone.args[0], "attribute")
    return _Chain(backbone, logits, hidden, tuple(reversed(scales))) if called else None


def _sources(module: Any, hidden: Any) -> list[Any]:
    """`hidden`, and what it was made from by steps that treat each token alike."""
    return [hidden, *_sources(module, hidden.args[0])] if _keeps_tokens(module, hidden) else [hidden]


def _keeps_tokens(module: Any, step: Any) -> bool:
    if is_op(step, "getitem"):
        key = step.args[1] if type(step.args[1]) is tuple else (step.args[1],)
        return all(
            each is ... or (is_op(each, "slice") and not any(each.args[::2]) and each.args[1] is None) for each in key
        )
    return is_op(step, "to", "contiguous") or (is_op(step, "mul", "div") and bool(_number(module, step.args[1])))


def _has_only_loss(model: Any, flow: _Flow, given: dict[str, Any]) -> bool:
    """Whichever way it branches."""
    chains = [_chain_of_loss(flow, loss, given) for loss in flow.losses]
    results = _results(flow.trace)
    if flow.why or not all(chains) or any(set(flow.losses).isdisjoint(walk(each)) for each in results):
        return False
    backbones = {chain.backbone for chain in chains if chain}
    known = {step for chain in chains if chain for step in (chain.head, *chain.hidden)}

    def is_field(value: Any) -> bool:
        return is_op(value, "getattr", "getitem") and value.args[0] in backbones

    def has_hidden(value: Any) -> bool:
        if is_field(value):
            return type(value.args[1]) is not str or value.args[1] == "last_hidden_state"
        return value in backbones or (value in known and value not in flow.heads)

    for step in (*flow.steps, Expr("return", tuple(results))):
        operands = [_root(each, is_field) for each in _operands(step)]
        if step in known or step.op in QUERIES:
            continue
        returned = [each for name, each in step.options if name != "logits"] if _makes_record(model, step) else []
        if step in flow.heads or any(map(has_hidden, operands)) or any(map(flow.holds_logits, _operands(returned))):
            return False
        if (fields := list(filter(is_field, operands))) and not _makes_record(model, step):
            # transformers' router loss weighs each token by the mask.
            balances = step.args[0] == _BALANCE and origin(_global(model, _BALANCE)).startswith("transformers.")
            mask = fields[0].args[0].option("attention_mask")
            if not (balances and mask is not None and mask in operands):
                return False
    return len({backbone.args[0] for backbone in backbones}) == 1


def _chain_of_loss(flow: _Flow, loss: Expr, given: dict[str, Any]) -> _Chain | None:
    """If it is the model's loss function, on the call's own labels."""
    passed = dict(zip(_LOSS_PARAMETERS, loss.args[1:], strict=False)) | dict(loss.options)
    same = all(passed.get(name) == given.get(name) for name in ("labels", "shift_labels", "ignore_index"))
    chain = _chain(flow, passed.get("logits")) if same and loss.args[0] == _LOSS else None
    return chain if chain and _scaling(flow.module, chain.scales) else None


def _root(value: Any, is_field: Any) -> Any:
    """What an attribute such as `x.T` has the values of."""
    while is_op(value, "getattr") and not is_field(value) and value.args[1] not in PROPERTIES:
        value = value.args[0]
    return value


def _plain(model: Any, flow: _Flow, given: dict[str, Any]) -> Any:
    results = _results(flow.trace)
    if flow.why or flow.trace.effects or not all(_makes_record(model, each) for each in results):
        return None
    ways = {_plain_way(model, _chain(flow, each.option("logits")), given) for each in results}
    return ways.pop() if len(ways) == 1 else None


def _plain_way(model: Any, chain: _Chain | None, given: dict[str, Any]) -> Any:
    if chain is None or not all(is_op(each, "getitem", "getattr", "contiguous") for each in chain.hidden):
        return None
    if not isinstance(backbone := _at(model, path := chain.backbone.args[0].args), nn.Module):
        return None
    order = list(_parameters(backbone))[1:]
    passed = dict(zip(order, chain.backbone.args[1:], strict=False)) | dict(chain.backbone.options)
    inputs = {name: each for name, each in passed.items() if each is not None and not name.startswith(_OF_OUTPUTS)}
    return (".".join(path), chain.scales) if inputs == given else None
