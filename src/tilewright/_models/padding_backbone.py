"""Backbones, such as `LlamaModel`: the layers run on the real tokens only, end to end in one row.

The stock `forward` runs as written, so the embeddings and the rotary tables come from the padded batch. It finds mask
functions that build nothing, layers that gather their inputs, and a last norm that scatters its result.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright._models import padding
from tilewright._models.masks import Packing
from tilewright._models.packed_rows import SEQUENCES, note_shared_states, sequences_of, spares_cache
from tilewright._models.padding_layout import Causal, Layout, of_packed_rows, read_dense, without_padding
from tilewright._models.padding_mixers import why_left_pads_count
from tilewright._models.padding_obstacles import plan_for
from tilewright._models.padding_plan import Input, Plan
from tilewright._models.recognition import backbones
from tilewright._models.swapping import Forward, Role, Settings, StandIn, body_of, with_body, with_names
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import functorch_active


@dataclass(frozen=True)
class Backbone(Role):
    """The fields name the module's attributes. There may be no norm."""

    layers: str = "layers"
    norm: str = "norm"
    recurrent: bool = False  # it makes a mask for mixers, and takes any keywords

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("attention_varlen",)

    def skipped(self, module: Any, settings: Settings) -> bool:
        return False  # "drop" still gives zeros

    def describe(self, module: Any, settings: Settings) -> str:
        return "attention_varlen, on the real tokens only"  # `patch` asks again once the layers are patched

    def build(self, stock: Forward) -> Forward:
        written = inspect.unwrap(stock)
        order = list(inspect.signature(written).parameters)[1:]

        run = functools.partial(_run_written, written)

        def body(model: Any, *, attention_mask: _Call, **options: Any) -> Any:
            call, layers = attention_mask, getattr(model, self.layers)
            gathered = _Gathered(call.layout, call.plan)
            parts: Any = {
                self.layers: [_Part(each, gathered.run, (self.layers, str(i))) for i, each in enumerate(layers)]
            }
            if self.norm:
                parts[self.norm] = _Part(getattr(model, self.norm), gathered.finish)
            return run(model, parts, options | {"attention_mask": call.mask})

        def prompts(model: Any, **options: Any) -> Any:
            """Gives the hidden state of each one's last token only."""
            packing = options["attention_mask"]
            layers = [_Part(each, _run_packed, packing) for each in getattr(model, self.layers)]
            norm = _Part(getattr(model, self.norm), lambda norm, x: norm(x[:, packing.boundaries[1:] - 1]))
            return run(model, {self.layers: layers, self.norm: norm}, options)

        packed, packed_prompts = with_body(stock, body), with_body(stock, prompts)
        padded = functools.partial(_with_sequences, stock, order) if self.recurrent else stock

        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            options = dict(zip(order, args, strict=False)) | kwargs if args else kwargs
            if type(options.get("attention_mask")) is Packing:  # from `generate`, which found that nothing watches
                return packed_prompts(model, **options)
            if self.recurrent and len(options) == len(args) + len(kwargs) and spares_cache(model, options):
                args, kwargs = (), (options := options | {"use_cache": False})
            mode, compiling = model.__dict__["_tilewright"].padding, torch.compiler.is_compiling()
            if mode == "keep" or (compiling and mode == "auto"):
                return padded(model, *args, **kwargs)
            tokens = _tokens_of(options) if len(options) == len(args) + len(kwargs) else None
            if tokens is None or (padding.wants_cache(options) and (compiling or not _is_a_wrappers_cache(model))):
                return stock(model, *args, **kwargs)

            call = "" if compiling else _call_of(model, tokens, options)
            output = _run(packed, model, call) if isinstance(call, _Call) else call
            if isinstance(output, str):
                if output:
                    scope.note(f"the layers ran on the padded batch, since {output}")
                if mode == "auto" or not _is_per_token(options.get("attention_mask"), tokens):
                    return padded(model, *args, **kwargs)
                output = stock(model, **options | {"return_dict": True})
                _zero_masked(output, _unread(model, options["attention_mask"], compiling))
            as_tuple = options.get("return_dict", getattr(model.config, "return_dict", True)) is False
            return output.to_tuple() if as_tuple else output

        return forward


def recognise(module: nn.Module) -> Backbone | str | None:
    parts = backbones.find_parts(module)
    if not isinstance(parts, tuple):
        return parts
    code = body_of(module).__code__
    return Backbone(
        *parts, recurrent=backbones.RECURRENT in code.co_names and bool(code.co_flags & inspect.CO_VARKEYWORDS)
    )


def _with_sequences(stock: Forward, order: list[str], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The stock call, in which the mixers keep apart what the attention's mask does."""
    options = dict(zip(order, args, strict=False)) | kwargs
    if scope.is_explaining():
        note_shared_states(model, options)
    caches = padding.wants_cache(options) or padding.caches_by_default(model, options)
    if not caches and (tokens := _tokens_of(options)) is not None:
        kwargs = kwargs | sequences_of(model, options, tokens)
    return stock(model, *args, **kwargs)


def arguments_of_layers(backbone: Any, role: Backbone, **options: Any) -> list[dict[str, Any]]:
    """The keywords that each layer would get, in a backbone that only calls them in turn. None of them runs."""
    calls = []

    def note(layer: nn.Module, *args: Any, **keywords: Any) -> Tensor:
        calls.append(keywords)
        return options["inputs_embeds"]

    parts = {role.layers: [_Part(each, note) for each in getattr(backbone, role.layers)], role.norm: lambda x: x}
    _run_written(body_of(backbone), backbone, parts, options)
    return calls


def _run_written(written: Forward, backbone: Any, parts: dict[str, Any], options: dict[str, Any]) -> Any:
    return with_names(written, _MASK_FUNCTIONS)(StandIn(backbone, **parts), **options)


class _Call(NamedTuple):
    """One call that runs on packed rows."""

    layout: Layout
    plan: Plan
    mask: Any  # as the backbone's own code gets it
    options: dict[str, Any]


class _MisfitError(Exception):
    """A layer's argument is not what the plan took it for."""


def _run(packed: Forward, model: Any, call: _Call) -> Any:
    """The output, or why there is none."""
    try:
        output = packed(model, **call.options | {"attention_mask": call, "return_dict": True})
    except _MisfitError as misfit:
        if any(call.options[name].get_seq_length() for name in backbones.CACHES if call.options.get(name) is not None):
            raise RuntimeError(f'{misfit}, and its cache is half filled; patch with padding="keep"') from None
        return str(misfit)
    _scatter_collected(output, call.layout)
    if not call.plan.ends_packed:
        output["last_hidden_state"] = call.layout.scatter(call.layout.gather(output.last_hidden_state))
    return output


_MASK_FUNCTIONS = {
    backbones.CAUSAL: lambda **unused: Causal(),
    backbones.SLIDING: lambda *, config, **unused: Causal(config.sliding_window),
    backbones.RECURRENT: lambda **unused: Causal(),
}


class _Part(StandIn):
    """A child of the backbone, whose calls go through `run`."""

    def __init__(self, module: nn.Module, run: Forward, *args: Any) -> None:
        super().__init__(module)
        self._run = functools.partial(run, module, *args)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._run(*args, **options)


def _run_packed(layer: nn.Module, packing: Packing, *args: Any, **options: Any) -> Tensor:
    def unmasked(value: Any) -> Any:
        return value.over(packing) if type(value) is Causal else value

    # Older releases' `__call__` drops the cache of a checkpointed layer in training, with no gradients too.
    return layer.forward(*map(unmasked, args), **{name: unmasked(each) for name, each in options.items()})


class _Gathered:
    """One call's inputs to the layers, each gathered once."""

    def __init__(self, layout: Layout, plan: Plan) -> None:
        self._layout, self._plan = layout, plan
        self._packed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._known: dict[int, tuple[Any, Any]] = {}  # each holds its key's object

    def run(self, layer: Forward, path: tuple[str, str], *args: Any, **options: Any) -> Tensor:
        given: dict[Any, Any] = dict(enumerate(args)) | options
        for key, kind in self._plan.inputs[path].items():
            if (value := given.get(key)) is not None:
                given[key] = self._stream(value) if kind is Input.STREAM else self._input(value, kind)
        placed = [given.pop(place) for place in range(len(args))]
        hidden = layer(*placed, **given)
        if path in self._plan.scattered:
            return self._layout.scatter(hidden)
        self._packed[id(hidden)] = hidden
        return hidden

    def finish(self, norm: Forward, hidden: Tensor) -> Tensor:
        return self._layout.scatter(norm(self._stream(hidden)))

    def _stream(self, hidden: Tensor) -> Tensor:
        return hidden if id(hidden) in self._packed else self._gather(hidden, 3)

    def _input(self, value: Any, kind: Input) -> Any:
        if id(value) not in self._known:
            self._known[id(value)] = value, self._converted(value, kind)
        return self._known[id(value)][1]

    def _converted(self, value: Any, kind: Input) -> Any:
        if kind in (Input.MASK, Input.RECURRENT_MASK) and type(value) is Causal:
            return value.over(self._layout.packing)
        if kind is Input.CACHE:
            return _PaddedCache(getattr(value, "self_attention_cache", value), self._layout)
        if kind is Input.TABLES and type(value) in (tuple, list):
            return tuple(self._gather(each, 3) for each in value)
        return self._gather(value, {Input.POSITIONS: 2, Input.FEATURES: 3}.get(kind))

    def _gather(self, x: Any, ndim: int | None) -> Tensor:
        batch, length = self._layout.batch, self._layout.length
        if not (isinstance(x, Tensor) and x.ndim == ndim and x.shape[:2] in ((1, length), (batch, length))):
            raise _MisfitError("a layer has an argument that is not laid out by tokens")
        return self._layout.gather(x)


@dataclass(frozen=True)
class _PaddedCache:
    """Fills a call's new cache as the padded batch would, and leaves the attention its packed keys and values."""

    cache: Any
    layout: Layout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.update(self._padded(keys), self._padded(values), *args, **kwargs)
        return keys, values

    def keep_conv_state(self, layer: int, states: Tensor) -> None:
        """The cache counts the tokens that it is given."""
        inputs = F.pad(self.layout.by_row(states).mT, (self.layout.length - states.shape[1], 0))
        self.cache.update_conv_state(inputs, layer, conv_kernel_size=states.shape[1] + 1)

    def keep_recurrent_state(self, layer: int, states: Tensor) -> None:
        self.cache.update_recurrent_state(self.layout.by_row(states), layer)

    def _padded(self, heads: Tensor) -> Tensor:
        return self.layout.scatter(heads.transpose(1, 2).flatten(2)).unflatten(2, (heads.shape[1], -1)).transpose(1, 2)


def _is_a_wrappers_cache(model: Any) -> bool:
    """Some image-text models make the cache that their config asks for."""
    return (loss := padding.loss_of(model)) is not None and not loss.wants_cache


def _tokens_of(options: dict[str, Any]) -> Tensor | None:
    """(B, S) ids or (B, S, H) embeddings."""
    ids, embeddings = options.get("input_ids"), options.get("inputs_embeds")
    tokens, ndim = (embeddings, 3) if ids is None else (ids, 2)
    return tokens if isinstance(tokens, Tensor) and tokens.ndim == ndim and tokens.numel() else None


def _is_per_token(value: Any, tokens: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == tokens.shape[:2]


def _predicting(loss: padding.Loss, mask: Tensor) -> Tensor:
    """Which tokens predict a label; all, if the labels are not one a token."""
    if loss.shift_labels.numel() != mask.numel():
        return torch.ones_like(mask, dtype=torch.bool)
    return (loss.shift_labels != loss.ignore_index).reshape(mask.shape)


def _why_not_wanted(model: Any, options: dict[str, Any], loss: padding.Loss | None) -> str | None:
    """None if nobody will read the masked tokens. Empty if nobody would expect them to be left out."""
    if padding.is_dropping(model):
        return None
    if model.__dict__["_tilewright"].padding == "drop":
        caches = loss is None and not model.training and padding.caches_by_default(model, options)
        return "the call returns a cache; pass use_cache=False" if caches else None
    if loss is None:
        return ""
    if _returns_hidden_states(model, options):
        return "the call returns the hidden states of masked tokens"
    return padding.why_more_is_read(loss.model, model) or None


def _call_of(model: Any, tokens: Tensor, options: dict[str, Any]) -> _Call | str:
    """Or why the padding stays; empty if nothing else was to be expected."""
    positions: Any = options.get("position_ids")
    mask, loss = options.get("attention_mask"), None
    batch, length = tokens.shape[:2]
    caches = padding.wants_cache(options) or padding.caches_by_default(model, options)
    window = getattr(model.config, "sliding_window", None)
    if mask is None:
        if getattr(positions, "shape", None) not in ((1, length), (batch, length)) or caches:
            return ""  # with a cache, stock does not look for restarts
    elif not (_is_per_token(mask, tokens) or type(mask) is dict):
        return "the backbone's mask is not one number a token" if padding.loss_of(model) else ""
    elif (why := _why_not_wanted(model, options, loss := padding.loss_of(model))) is not None:
        return why

    sources = [positions] if mask is None else list(mask.values()) if type(mask) is dict else [mask]
    if any(each is None for each in sources):
        return ""
    if any(type(each) not in PLAIN_TYPES or each.is_meta for each in sources) or functorch_active():
        return "the mask's values cannot be read"
    options = {name: value for name, value in options.items() if name != "return_dict"} | {"use_cache": caches}
    traced = options | {"attention_mask": dict.fromkeys(mask, Causal())} if type(mask) is dict else options
    if isinstance(plan := plan_for(model, tokens, options, backbones.signature_of(traced)), str):
        return plan
    if mask is None:
        layout = of_packed_rows(positions, batch, tokens.device) if plan.reads_positions else ""
    elif plan.mixers and any(options.get(name) is not None for name in SEQUENCES):
        return "its rows are both padded and packed"
    else:
        real = mask
        if type(mask) is dict:  # as image-text models make them
            if isinstance(read := read_dense(mask, window), str) or not _is_per_token(read[0], tokens):
                return read if isinstance(read, str) else ""
            real, mask = read
        needed, eager = loss and _predicting(loss, real), model.config._attn_implementation == "eager"
        pads = functools.partial(why_left_pads_count, model, plan.mixers) if plan.mixers else None
        layout = without_padding(real, needed, window, tokens.device, eager=eager, why_left_pads_count=pads)
    return layout if isinstance(layout, str) else _Call(layout, plan, mask, options)


def _returns_hidden_states(model: Any, options: dict[str, Any]) -> bool:
    asked = options.get("output_hidden_states", getattr(model.config, "output_hidden_states", False))
    return asked is not None and asked is not False  # it may be an index


def _map_collected(output: Any, name: str, function: Callable[[Tensor], Tensor]) -> None:
    if (values := output.get(name)) is not None:
        output[name] = tuple(None if value is None else function(value) for value in values)


def _scatter_collected(output: Any, layout: Layout) -> None:
    """transformers' hooks collected these from inside the layers."""
    _map_collected(output, "hidden_states", lambda x: x if x is output.last_hidden_state else layout.scatter(x))
    _map_collected(output, "router_logits", lambda x: layout.scatter_rows(x) if x.ndim == 2 else layout.scatter(x))


def _unread(model: Any, mask: Tensor, compiling: bool) -> Tensor:
    loss = None if compiling else padding.loss_of(model)
    return mask == 0 if loss is None else (mask == 0) & ~_predicting(loss, mask).to(mask.device)


def _zero_masked(output: Any, masked: Tensor) -> None:
    """What "drop" promises, for a call whose layers ran on every token."""

    def zeroed(x: Tensor) -> Tensor:
        return x.masked_fill(masked.to(x.device).reshape(*x.shape[:-1], 1), 0)

    output["last_hidden_state"] = zeroed(output.last_hidden_state)
    _map_collected(output, "hidden_states", zeroed)
    _map_collected(output, "router_logits", zeroed)
