"""Attention modules. The stock `forward` runs as written, and finds our functions under the names that it calls."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.attention_eager import recognised, why_weights_are_seen
from tilewright._models.attention_masked import why_not_on
from tilewright._models.attention_pieces import MarkingTorch
from tilewright._models.attention_stand_ins import Called, EagerCall, Interfaces, projected_children
from tilewright._models.callers import warn_of_a_stock_reference
from tilewright._models.expressions import is_op
from tilewright._models.fallback import or_stock
from tilewright._models.function_copies import file_of, globals_read, sets_a_global, snapshot_of, takes_a_stand_in
from tilewright._models.norm import bypassable
from tilewright._models.recognition.attention_calls import INTERFACES, Calls, calls_of, splits_without_writing
from tilewright._models.recognition.attention_weights import USED, weights_at
from tilewright._models.recognition.eager_attention import Eager, signature_of
from tilewright._models.rotary import Helper, helpers_of
from tilewright._models.sdpa import is_stock_sdpa, why_stock
from tilewright._models.swapping import (
    Forward,
    Role,
    Settings,
    StandIn,
    active_role,
    body_of,
    with_globals,
)
from tilewright._runtime import scope
from tilewright._runtime.targets import lacks_matrix_units
from tilewright._runtime.torch_internals import any_autocast

_CACHES = ("cache", "past_key_values", "past_key_value", "layer_past")
_EAGER_NOTE = "Eager attention is ours, except where the caller, a hook or output_attentions takes its weights."


class _Copies(NamedTuple):
    """Of a `forward`, by the rotation that each finds."""

    with_ours: dict[str, Forward]
    with_theirs: dict[str, Forward]
    snapshot: tuple[Assumption, ...]  # the globals that they hold, and do not look up in the file on each call


@dataclass(frozen=True)
class Attention(Role):
    inputs: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")  # projections of the hidden state, in the order of use
    rotary: bool = True  # it calls a rotary helper that we know
    eager: EagerCall | None = None
    why_eager_stays: str = "ours replaces 'sdpa'"
    why_rotary_stays: str = ""
    viewed: tuple[str, ...] = ()  # helpers whose results it needs in their own layout

    def ops(self, module: Any) -> tuple[str, ...]:
        rotation = ("rope",) if self.rotary else ()
        return rotation if self._why_attention_stays(module) else (*rotation, "attention")

    def skipped(self, module: Any, settings: Settings) -> bool:
        return False  # the layer's fusion of its norm with these projections needs our forward

    def describe(self, module: Any, settings: Settings) -> str:
        parts = [super().describe(module, settings) or "no op of its own", self.why_rotary_stays]
        if why := self._why_attention_stays(module):
            parts.append(f"attention stays {implementation_of(module)!r}: {why}")
        return "; ".join(filter(None, parts))

    def note(self, module: Any, settings: Settings) -> str:
        stands_in = "attention" not in settings.skip and implementation_of(module) == "eager"
        return _EAGER_NOTE if stands_in and not self._why_attention_stays(module) else ""

    def _why_attention_stays(self, module: Any) -> str:
        names = body_of(module).__code__.co_names
        if "getattr" in names and "get_interface" not in names:
            return "its forward does not look it up in the usual way"
        if implementation_of(module) != "sdpa" and not (self.eager and implementation_of(module) == "eager"):
            return self.why_eager_stays if implementation_of(module) == "eager" else "ours replaces 'sdpa'"
        return next(map(lacks_matrix_units, module.parameters()), "")

    def _copy(self, stock: Forward) -> _Copies:
        body = inspect.unwrap(stock)
        modeling, code = file_of(body), body.__code__
        helpers = helpers_of(body, globals_read(code))
        rotations = {way: {each.name: each.stock for each in helpers} for way in ("stock", "narrow", "wide")}
        for each in helpers:
            if each.name not in self.viewed and (not each.why_it_stays() or _is_named_like_a_rotation(each)):
                rotations["narrow"][each.name], rotations["wide"][each.name] = each.narrow, each.wide
        ours: dict[str, Any] = {INTERFACES: Interfaces(modeling, True, self.eager)}
        theirs = {INTERFACES: Interfaces(modeling, False, self.eager)}
        if splits_without_writing(code) and body.__globals__.get("torch") is torch:
            ours["torch"] = MarkingTorch()
        with_ours = {key: with_globals(stock, **names, **ours) for key, names in rotations.items()}
        with_theirs = {key: with_globals(stock, **names, **theirs) for key, names in rotations.items()}
        held = globals_read(code) - {INTERFACES, *rotations["stock"]}
        return _Copies(with_ours, with_theirs, snapshot_of(body, held))

    def build(self, stock: Forward) -> Forward:
        copies, code = self._copy(stock), inspect.unwrap(stock).__code__
        stands_in, first = takes_a_stand_in(code), code.co_varnames[1] if code.co_argcount > 1 else ""

        def forward(module: Any, *args: Any, tilewright_projected: Any = None, **kwargs: Any) -> Any:
            nonlocal copies
            if copies.snapshot and changed(copies.snapshot):  # people do replace a file's names later
                if torch.compiler.is_compiling():
                    scope.note("a compiled attention ran stock code, since a global of its file was replaced")
                    return stock(module, *args, **kwargs)
                copies = self._copy(stock)
            # Once a step, and here since TRL goes round the model's own forward.
            if module.training and not torch.compiler.is_compiling() and vars(module).get("layer_idx") == 0:
                warn_of_a_stock_reference()
            skip, parts, rotation = module.__dict__["_tilewright"].skip, {}, "stock"
            hidden: Any = args[0] if args else kwargs.get(first)
            if "rope" not in skip:
                rotation = "wide"
                if self.rotary and len(args) <= 1 and any_autocast() and self._narrowed_again(module, hidden, kwargs):
                    rotation, parts = "narrow", _narrow_head_norms(module)
            if tilewright_projected is not None:  # the layer computed these together with its norm
                parts |= projected_children(module, self.inputs, hidden, tilewright_projected)
            written = (copies.with_theirs if "attention" in skip else copies.with_ours)[rotation]
            return written(StandIn(module, **parts) if parts and stands_in else module, *args, **kwargs)

        return forward

    def _narrowed_again(self, module: Any, hidden: Any, kwargs: dict[str, Any]) -> bool:
        """Whether the rotated q and k go only to an attention that autocast will narrow them for."""
        if implementation_of(module) not in (("sdpa", "eager") if self.eager else ("sdpa",)):
            return False
        uncached = all(kwargs.get(name) is None for name in _CACHES)
        return (
            uncached
            and isinstance(hidden, Tensor)
            and not hidden.is_meta
            and torch.is_autocast_enabled(hidden.device.type)
        )


def recognise(module: nn.Module) -> Attention | str | None:
    body = body_of(module)
    if not (inspect.isfunction(body) and INTERFACES in body.__globals__ and INTERFACES in globals_read(body.__code__)):
        return None
    if sets_a_global(body.__code__):
        return "its forward sets a global"  # a copy would set its own
    calls = calls_of(module)
    whys = {
        each: "its results are viewed in another shape" if each.name in calls.viewed else each.why_it_stays()
        for each in helpers_of(body, calls.helpers)
    }
    unknown = [f"{each.name} stays: {why}" for each, why in whys.items() if why and _is_named_like_a_rotation(each)]
    eager = _eager_call(module, calls)
    return Attention(
        inputs=calls.inputs if takes_a_stand_in(body.__code__) else (),
        rotary=not all(whys.values()),
        viewed=calls.viewed,
        eager=None if isinstance(eager, str) else eager,
        why_eager_stays=eager if isinstance(eager, str) else "",
        why_rotary_stays="; ".join(unknown),
    )


def why_not_ours(module: Any, x: Tensor, options: dict[str, Any]) -> str:
    """Empty if a call with these keywords, on `x`'s device, attends on our kernels, and so can take a `Packing`."""
    role = active_role(module, Attention)
    if role is None or "attention" in vars(module)["_tilewright"].skip:
        return "the attention is not ours"
    modeling, name = file_of(body_of(module)), implementation_of(module)
    function = getattr(modeling, INTERFACES).get(name)
    if is_stock_sdpa(function):
        return why_stock(x, {"softcap": getattr(module, "attn_logit_softcapping", None)} | options)
    if function is not None or name != "eager" or role.eager is None:
        return "the attention is not ours"
    eager = recognised(getattr(modeling, role.eager.name), module, role.eager.unset)
    if isinstance(eager, str) or eager.bias:
        return "the attention is not ours"
    return why_not_on(x) or ("" if role.eager.weights_at is None else why_weights_are_seen(module, options))


def implementation_of(module: Any) -> Any:
    return getattr(getattr(module, "config", module), "_attn_implementation", None)


def _is_named_like_a_rotation(helper: Helper) -> bool:
    """Users expect a word about these."""
    return "rot" in helper.name or "rope" in helper.name


def _eager_call(module: Any, calls: Calls) -> EagerCall | str:
    """Or why an eager attention stays."""
    modeling, call = file_of(body_of(module)), calls.attention
    if call is None or not is_op(default := call.args[0].args[-1], "global"):
        return _why_eager_would_stay(modeling, module) or "we cannot tell how its forward calls that"
    function = getattr(modeling, name := default.args[0], None)
    names, defaults = signature_of(function)
    given = (
        dict(zip(names[::-1], defaults[::-1], strict=False))
        | dict(zip(names, call.args[2:], strict=False))
        | dict(call.options)
    )
    unset = tuple(each for each in names if given.get(each) is None)
    needs_eager = any(given.get(each) is not None for each in ("s_aux", "sinks", "softcap"))
    if not needs_eager and (why := _why_eager_would_stay(modeling, module)):
        return why
    eager: Eager | str = recognised(function, module, unset)
    if isinstance(eager, str):
        return f"{name} is left alone: {eager}"
    place = weights_at(body_of(module).__code__)
    return "its forward may use the attention weights" if place == USED else EagerCall(name, unset, place)


def _why_eager_would_stay(modeling: Any, module: Any) -> str:
    """A user who could have had "sdpa" has chosen "eager"."""
    models = [each for each in vars(modeling).values() if isinstance(each, type) and hasattr(each, "_supports_sdpa")]
    models = [each for each in models if each.__module__ == vars(modeling).get("__name__")]
    own = [each for each in models if getattr(each, "config_class", None) is type(getattr(module, "config", None))]
    return "ours replaces 'sdpa'" if any(each._supports_sdpa for each in own or models) or not models else ""


def _narrow_head_norms(module: Any) -> dict[str, Any]:
    """The norms of q and k, without their widening to a float32 weight's dtype."""
    parts = {}
    for name in ("q_norm", "k_norm"):
        norm: Any = getattr(module, name, None)
        if role := bypassable(norm):
            parts[name] = Called(norm, functools.partial(or_stock, functools.partial(role.normalize, norm), norm))
    return parts
