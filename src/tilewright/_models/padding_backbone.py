"""Backbones, such as `LlamaModel`: the layers run on the real tokens only, end to end in one row.

The stock `forward` runs as written, so the embeddings and the rotary tables come from the padded batch. It finds mask
functions that give a `Packing`, layers that gather their inputs, and a last norm that scatters its result.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._models import padding
from tilewright._models.masks import Packing
from tilewright._models.padding_layout import Layout, of_packed_rows, without_padding
from tilewright._models.padding_obstacles import MASK_FUNCTIONS, why_by_config, why_padded
from tilewright._models.swapping import Forward, Role, Settings, StandIn, stock_class, with_body, with_globals
from tilewright._runtime import scope
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import functorch_active

_NOTES = {
    "auto": "In training without logits, the layers leave out masked tokens that predict no label.",
    "drop": "In calls without a cache, the layers leave out masked tokens, and their hidden states are zeros.",
}
_CONSEQUENCES = (
    'Their router logits, keys and values are zeros. To run on every token, use tw.patch(model, padding="keep").'
)


@dataclass(frozen=True)
class Backbone(Role):
    """The fields name the module's attributes."""

    layers: str = "layers"
    norm: str = "norm"

    def ops(self, module: Any) -> tuple[str, ...]:
        return ("attention_varlen",)

    def skipped(self, module: Any, settings: Settings) -> bool:
        return False  # "drop" still gives zeros

    def obstacle(self, module: Any, settings: Settings) -> str:
        names = inspect.unwrap(stock_class(module).forward).__code__.co_names
        missing = [name for name in (self.layers, self.norm, MASK_FUNCTIONS[0]) if name not in names]
        return f"its forward does not use {missing[0]}" if missing else super().obstacle(module, settings)

    def describe(self, module: Any, settings: Settings) -> str:
        why = why_by_config(module.config, settings)
        return f"runs on the padding too, since {why}" if why else "attention_varlen, on the real tokens only"

    def note(self, module: Any, settings: Settings) -> str:
        return "" if why_by_config(module.config, settings) else f"{_NOTES[settings.padding]} {_CONSEQUENCES}"

    def build(self, stock: Forward) -> Forward:
        written = inspect.unwrap(stock)
        modeling, order = inspect.getmodule(written), list(inspect.signature(written).parameters)[1:-1]
        with_packings = with_globals(written, **dict(zip(MASK_FUNCTIONS, (_causal, _sliding), strict=True)))

        def body(model: Any, *, attention_mask: Layout, **options: Any) -> Any:
            layout, gathered = attention_mask, _Gathered(attention_mask)
            layers = [functools.partial(gathered.run, layer) for layer in getattr(model, self.layers)]
            norm = getattr(model, self.norm)
            parts = {self.layers: layers, self.norm: lambda x: layout.scatter(norm(gathered.stream(x)))}
            return with_packings(StandIn(model, **parts), attention_mask=layout.packing, **options)

        def prompts(model: Any, **options: Any) -> Any:
            # Older releases' `__call__` drops the cache of a checkpointed layer in training, with no gradients too.
            layers = [layer.forward for layer in getattr(model, self.layers)]
            return with_packings(StandIn(model, **{self.layers: layers}), **options)

        packed, packed_prompts = with_body(stock, body), with_body(stock, prompts)

        def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
            if type(kwargs.get("attention_mask")) is Packing:  # from `generate`, which found that nothing watches
                return packed_prompts(model, **kwargs)
            mode, compiling = model.__dict__["_tilewright"].padding, torch.compiler.is_compiling()
            if mode == "keep" or (compiling and mode == "auto"):
                return stock(model, *args, **kwargs)
            options = dict(zip(order, args, strict=False)) | kwargs if args else kwargs
            tokens = _tokens_of_an_uncached_call(options) if len(options) == len(args) + len(kwargs) else None
            if tokens is None:
                return stock(model, *args, **kwargs)

            layout = "" if compiling else _layout(model, modeling, tokens, options)
            if isinstance(layout, Layout):
                changes = {
                    "attention_mask": layout,
                    "use_cache": _caches_by_default(model, options),
                    "return_dict": True,
                }
                output = packed(model, **options | changes)
                _scatter_collected(output, layout)
            else:
                if layout:
                    scope.note(f"the layers ran on the padded batch, since {layout}")
                if mode == "auto" or not _is_per_token(options.get("attention_mask"), tokens):
                    return stock(model, *args, **kwargs)
                output = stock(model, **options | {"return_dict": True})
                _zero_masked(output, _unread(model, options["attention_mask"], compiling))
            as_tuple = options.get("return_dict", getattr(model.config, "return_dict", True)) is False
            return output.to_tuple() if as_tuple else output

        return forward


def _causal(*, attention_mask: Packing, **unused: Any) -> Packing:
    return attention_mask


def _sliding(*, config: Any, attention_mask: Packing, **unused: Any) -> Packing:
    if attention_mask.longest <= config.sliding_window:
        return attention_mask
    return dataclasses.replace(attention_mask, window=(config.sliding_window - 1, 0))


class _Gathered:
    """One call's inputs to the layers, each gathered once."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._started = layout, False
        self._known: dict[int, Any] = {}

    def stream(self, hidden: Tensor) -> Tensor:
        started, self._started = self._started, True
        return hidden if started else self._layout.gather(hidden)

    def run(self, layer: Forward, hidden: Tensor, *args: Any, **options: Any) -> Any:
        for name in ("position_ids", "position_embeddings"):
            if (value := options.get(name)) is not None:
                if id(value) not in self._known:  # the stock forward keeps each alive
                    gather = self._layout.gather
                    self._known[id(value)] = gather(value) if isinstance(value, Tensor) else tuple(map(gather, value))
                options[name] = self._known[id(value)]
        options |= {name: self._for_packed(options[name]) for name in ("cache", "past_key_values") if name in options}
        return layer(self.stream(hidden), *map(self._for_packed, args), **options)

    def _for_packed(self, argument: Any) -> Any:
        is_cache = hasattr(argument, "get_seq_length")
        return _PaddedCache(getattr(argument, "self_attention_cache", argument), self._layout) if is_cache else argument


@dataclass(frozen=True)
class _PaddedCache:
    """Fills a call's new cache as the padded batch would, and leaves the attention its packed keys and values."""

    cache: Any
    layout: Layout

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.cache.update(self._padded(keys), self._padded(values), *args, **kwargs)
        return keys, values

    def _padded(self, heads: Tensor) -> Tensor:
        return self.layout.scatter(heads.transpose(1, 2).flatten(2)).unflatten(2, (heads.shape[1], -1)).transpose(1, 2)


def _tokens_of_an_uncached_call(options: dict[str, Any]) -> Tensor | None:
    """(B, S) ids or (B, S, H) embeddings."""
    if options.get("use_cache") or options.get("cache") is not None or options.get("past_key_values") is not None:
        return None
    ids, embeddings = options.get("input_ids"), options.get("inputs_embeds")
    tokens, ndim = (embeddings, 3) if ids is None else (ids, 2)
    return tokens if isinstance(tokens, Tensor) and tokens.ndim == ndim and tokens.numel() else None


def _is_per_token(value: Any, tokens: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == tokens.shape[:2]


def _caches_by_default(model: Any, options: dict[str, Any]) -> bool:
    checkpoints = getattr(model, "gradient_checkpointing", False) and model.training and torch.is_grad_enabled()
    return options.get("use_cache") is None and getattr(model.config, "use_cache", False) and not checkpoints


def _predicting(loss: padding.Loss, mask: Tensor) -> Tensor:
    """Which tokens predict a label; all, if the labels are not one a token."""
    if loss.shift_labels.numel() != mask.numel():
        return torch.ones_like(mask, dtype=torch.bool)
    return (loss.shift_labels != loss.ignore_index).reshape(mask.shape)


def _layout(model: Any, modeling: Any, tokens: Tensor, options: dict[str, Any]) -> Layout | str:
    """Or why there is none; empty if none was to be expected."""
    mask, positions, loss = options.get("attention_mask"), options.get("position_ids"), padding.loss_of(model)
    batch, length = tokens.shape[:2]
    if positions is not None and getattr(positions, "shape", None) not in ((1, length), (batch, length)):
        return ""
    if mask is None:
        if positions is None or _caches_by_default(model, options):  # with a cache, stock does not look for restarts
            return ""
    elif not _is_per_token(mask, tokens):
        return ""
    elif not padding.is_dropping(model):
        if model.__dict__["_tilewright"].padding == "drop":
            if loss is None and not model.training and _caches_by_default(model, options):
                return "the call returns a cache; pass use_cache=False"
        elif loss is None:
            return ""
        elif _returns_hidden_states(model, options):
            return "the call returns the hidden states of masked tokens"

    source: Any = positions if mask is None else mask
    if type(source) not in PLAIN_TYPES or source.is_meta or functorch_active():
        return "the mask's values cannot be read"
    if why := why_padded(model, modeling, tokens, options):
        return why
    if mask is None:
        return of_packed_rows(source, batch, tokens.device)
    needed = None if loss is None else _predicting(loss, mask)
    return without_padding(mask, needed, getattr(model.config, "sliding_window", None), tokens.device)


def _returns_hidden_states(model: Any, options: dict[str, Any]) -> bool:
    asked = options.get("output_hidden_states", getattr(model.config, "output_hidden_states", False))
    return asked is not None and asked is not False  # it may be an index


def _map_collected(output: Any, name: str, function: Callable[[Tensor], Tensor]) -> None:
    if (values := output.get(name)) is not None:
        output[name] = tuple(None if value is None else function(value) for value in values)


def _scatter_collected(output: Any, layout: Layout) -> None:
    """transformers' hooks collected these from inside the layers."""
    _map_collected(output, "hidden_states", lambda x: x if x is output.last_hidden_state else layout.scatter(x))
    _map_collected(output, "router_logits", layout.scatter_rows)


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
