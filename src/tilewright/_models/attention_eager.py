"""Our attention, in the place of a family's eager one, where "sdpa" would not do and nobody reads the weights."""

import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from tilewright._models.attention_masked import attend, attend_masked, attend_packed, steadily, why_not_on
from tilewright._models.attention_vendor import may_choose
from tilewright._models.masks import Packing
from tilewright._models.observers import CAPTURING, FSDP, collects_nothing
from tilewright._models.recognition.attention_weights import drops
from tilewright._models.recognition.eager_attention import Eager, eager_of, signature_of
from tilewright._models.swapping import Forward, has_only_device_hook, module_behind
from tilewright._runtime import scope
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.torch_internals import has_global_forward_hooks, own_forward_hooks

_BLIND_HOOKS = (CAPTURING, FSDP)
_PATCHED, _OUR_LAYER = "tilewright._models.swapping", "tilewright._models.layer"
_PASSING_ON = (_PATCHED, "torch.nn.modules.module", "accelerate.hooks")

_collected: weakref.WeakSet[Any] = weakref.WeakSet()  # a checkpoint runs these again, outside the collection


def recognised(function: Any, module: Any, unset: tuple[str, ...]) -> Eager | str:
    """What `function` does for `module` when these of its arguments are None; or why we do not know."""
    fields, attributes = eager_of(function, unset, ())
    if unset_attributes := tuple([name for name in attributes if getattr(module, name, None) is None]):
        fields, attributes = eager_of(function, unset, unset_attributes)
    if not all(hasattr(module, name) for name in attributes):
        return "it reads an attribute that the module lacks"
    return fields if isinstance(fields, str) else Eager(*fields)


def in_place_of_eager(stock: Forward, weights_at: int | None, module: Any, *args: Any, **options: Any) -> Any:
    """`weights_at` is where the module's `forward` returns the attention weights, if it does."""
    module, (names, defaults) = module_behind(module), signature_of(stock)
    given = dict(zip(names[len(names) - len(defaults) :], defaults, strict=True))
    given = {**given, **dict(zip(names, args, strict=False)), **options}
    eager: Eager | str = "the call lacks an argument"
    if len(args) <= len(names) and all(name in given for name in names):
        eager = recognised(stock, module, tuple([name for name in names if given[name] is None]))
    if isinstance(eager, str):
        why = f"{getattr(stock, '__name__', 'its function')} is left alone: {eager}"
    elif type(given.get(eager.mask)) is Packing:  # the backbone found that nobody asks for the weights
        return _attend(eager, module, given), None
    elif _is_faster_as_it_is(eager, given[eager.query]):
        why = "its products are faster than our kernels in float32 on this GPU"
    elif torch.compiler.is_compiling():
        why = why_not_on(given[eager.query]) or (
            "it has dropout" if module.training and given.get(eager.dropout) else ""
        )
    else:
        why = why_not_on(given[eager.query]) or _who_reads(module, given, weights_at)
    if why or isinstance(eager, str):
        scope.note(f"attention stayed eager, since {why}")
        return stock(module, *args, **options)

    def ours() -> Any:
        # Compiled code cannot see its caller, but drops the weights where nobody reads them.
        weights = stock(module, *args, **options)[1] if torch.compiler.is_compiling() else None
        return _attend(eager, module, given), weights

    return steadily(ours, lambda: stock(module, *args, **options))


def _is_faster_as_it_is(eager: Eager, q: Tensor) -> bool:
    return not (eager.sinks or eager.softcap) and may_choose(q) and product_dtype(q) is torch.float32


def _attend(eager: Eager, module: Any, given: dict[str, Any]) -> Tensor:
    q, k, v = given[eager.query], given[eager.key], given[eager.value]
    mask, bias = given.get(eager.mask), given.get(eager.bias)
    scores = {
        "dropout_p": given.get(eager.dropout, 0.0) if module.training else 0.0,
        "scale": given.get(eager.scale),
        "softcap": given.get(eager.softcap),
        "sinks": getattr(module, eager.sinks) if eager.sinks else None,
    }
    if type(mask) is Packing:
        return attend_packed(q, k, v, mask, scores)
    if bias is not None:
        mask = bias + mask
    if mask is None:
        return attend(q, k, v, None, False, scores)
    if not (isinstance(mask, Tensor) and mask.is_floating_point()):
        raise TypeError("attention: a mask that is added to the scores must be a floating tensor")
    return attend_masked(module, q, k, v, mask, scores)


def why_weights_are_seen(module: Any, options: dict[str, Any]) -> str:
    """Whoever the caller is. transformers' own hooks collect them only for `output_attentions`."""
    if options.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", False):
        return "the attention weights are asked for"
    if own_forward_hooks(module) and _is_collected(module):
        return "the attention weights are or were asked for, by a keyword that does not reach the attention"
    if collects_nothing(module):
        return ""
    homes = [getattr(hook, "__module__", None) or "" for hook in own_forward_hooks(module)]
    watched = has_global_forward_hooks() or not all(home.startswith(_BLIND_HOOKS) for home in homes)
    wrapped = "forward" in vars(module) and not has_only_device_hook(module)
    return "a hook or a wrapper can see the attention weights" if watched or wrapped else ""


def _is_collected(module: Any) -> bool:
    collector = getattr(sys.modules.get(CAPTURING), "_active_collector", None)
    now = collector is None or any("attentions" in name for name in collector.get() or ())
    if now and torch.is_grad_enabled():
        _collected.add(module)
    return now or module in _collected


def _who_reads(module: Any, options: dict[str, Any], weights_at: int | None) -> str:
    """The answer is the same when a checkpoint runs the layer again."""
    if weights_at is None:
        return ""
    if why := why_weights_are_seen(module, options):
        return why
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _PATCHED:
        frame = frame.f_back
    while frame is not None and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    dropped = frame is not None and (
        frame.f_globals.get("__name__") == _OUR_LAYER or drops(frame.f_code, frame.f_lasti, weights_at)
    )
    return "" if dropped else "its caller takes the attention weights"
