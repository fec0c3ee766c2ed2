"""What a mixer's `forward` finds in the place of its convolution, its delta rule and `torch`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._models.declared_kernels import SILU, Declared, Kind
from tilewright._models.fallback import or_stock
from tilewright._models.padding_layout import boundaries_at
from tilewright._models.swapping import Forward
from tilewright._ops.causal_conv import causal_conv1d
from tilewright._ops.gated_delta import gated_delta_rule
from tilewright._runtime import scope
from tilewright._runtime.registry import is_dtensor
from tilewright._runtime.targets import lacks_matrix_units


class Packed(NamedTuple):
    """A mixer's call on a `Packing`. Its own code sees no cache: the final states go to this one, if there is one."""

    boundaries: Tensor
    cache: Any
    layer: int


def on_packed(kernel: Declared, packed: Packed) -> Forward:
    """The backbone's plan has seen how the mixer calls it."""
    boundaries, cache, layer = packed
    options: Any = {"cu_seqlens": boundaries, "return_state": cache is not None}

    def convolve(*args: Any, **kwargs: Any) -> Tensor:
        given = kernel.bound(args, kwargs)
        y = _convolve(given["hidden_states"].mT, given, **options)
        if cache is not None:
            y, state = y
            cache.keep_conv_state(layer, state)
        return y.mT

    def rule(*args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        given = kernel.bound(args, kwargs)
        out = gated_delta_rule(*_operands(given), normalize_qk=given["use_qk_l2norm_in_kernel"], **options)
        if cache is not None:
            out, state = out
            cache.keep_recurrent_state(layer, state)
        return out, None

    return rule if kernel.kind is Kind.DELTA_RULE else convolve


def in_place_of(stock: Forward, kernel: Declared, beside_a_rule: bool, is_tokenwise: bool) -> Forward:
    """A convolution reads `seq_idx`, as its library does. `beside_a_rule` it reads the rule's boundaries too.

    Beside a scan that is not ours, packed rows are left to stock, whose refusal may be all that stops a leak.
    """
    ours, op = _OURS[kernel.kind], kernel.kind.op
    lengths = "cu_seqlens" if kernel.kind is Kind.DELTA_RULE else "cu_seq_lens_q" if beside_a_rule else ""

    def theirs(*args: Any, **kwargs: Any) -> Any:
        if kernel.kind is Kind.DELTA_RULE:  # the mixer may have left it to us to repeat these
            given = kernel.bound(args, kwargs)
            query, key, value = _operands(given)[:3]
            if (group := value.shape[2] // max(key.shape[2], 1)) > 1:
                others = {name: each for name, each in given.items() if name not in ("query", "key", "value")}
                return stock(query.repeat_interleave(group, 2), key.repeat_interleave(group, 2), value, **others)
        return stock(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = kernel.bound(args, kwargs)
        x, boundaries, numbers = given[kernel.kind.value[0]], given.get(lengths), given.get("seq_idx")
        if boundaries is not None and numbers is not None:
            boundaries, numbers = (boundaries, None) if x.shape[0] == 1 else (None, numbers)
        is_packed = boundaries is not None or numbers is not None
        if why := _why_stock(kernel.kind, x, given, is_packed, beside_a_rule or is_tokenwise):
            scope.note(f"transformers' {op} ran, since {why}")
            return theirs(*args, **kwargs)
        if is_packed:  # stock might run one sequence into the next
            return ours(given, boundaries, numbers)
        return or_stock(lambda: ours(given, None, None), lambda: theirs(*args, **kwargs))

    return call


def _why_stock(kind: Kind, x: Tensor, given: dict[str, Any], is_packed: bool, keeps_apart: bool) -> str:
    if is_dtensor(x):
        return "its input is sharded"
    if is_packed and not keeps_apart:
        return "the row is packed, and its module may mix tokens in other ways"
    if given.get("activation") not in (None, *SILU):
        return f"no kernel has its activation, {given['activation']}"
    if is_packed:  # for which our references will do
        return "it is dilated, and the row is packed" if given.get("dilation", 1) != 1 else ""
    if not (x.is_cpu or x.is_cuda):
        return "we have no kernels for the device"
    return lacks_matrix_units(x) if kind is Kind.DELTA_RULE else ""


def _convolve(x: Tensor, given: dict[str, Any], **options: Any) -> Any:
    return causal_conv1d(x, given["weight"], given["bias"], activation=given["activation"] and "silu", **options)


def _convolution(given: dict[str, Any], boundaries: Tensor | None, numbers: Tensor | None) -> Tensor:
    x, dilation = given["hidden_states"].mT, given.get("dilation", 1)
    batch, length, channels = x.shape
    if numbers is not None:
        if numbers.ndim == 2 and 0 < numbers.shape[1] < length:  # a cache has put earlier inputs in front
            numbers = torch.cat((numbers[:, :1].expand(-1, length - numbers.shape[1]), numbers), 1)
        restarts = _restarts("causal_conv1d", numbers, batch, length)
        if torch.compiler.is_compiling():
            return _masked_convolution(x, given, restarts).mT
        boundaries = boundaries_at(restarts).int()
        return _convolve(x.flatten(0, 1).unsqueeze(0), given, cu_seqlens=boundaries).view(x.shape).mT
    if dilation == 1:
        return _convolve(x, given, cu_seqlens=boundaries).mT
    # Tokens that are `dilation` apart are neighbours once that many make one row of channels.
    rows = F.pad(x, (0, 0, 0, -length % dilation)).unflatten(1, (-1, dilation)).flatten(2)
    bias = None if given["bias"] is None else given["bias"].repeat(dilation)
    y = _convolve(rows, given | {"weight": given["weight"].repeat(dilation, 1), "bias": bias})
    return y.unflatten(2, (dilation, channels)).flatten(1, 2)[:, :length].mT


def _masked_convolution(x: Tensor, given: dict[str, Any], restarts: Tensor) -> Tensor:
    """For the compiler to fuse. Our op needs boundaries, and counting those would break its graph."""
    wide, length, history = torch.promote_types(x.dtype, torch.float32), x.shape[1], given["weight"].shape[1] - 1
    rows, numbers = F.pad(x.to(wide), (0, 0, history, 0)), F.pad(restarts, (history + 1, 0)).cumsum(1).unsqueeze(2)
    y: Any = 0 if given["bias"] is None else given["bias"]
    for tap, column in enumerate(given["weight"].unbind(1)):
        y = y + column * rows.narrow(1, tap, length).where(numbers.narrow(1, tap, length) == numbers[:, history:], 0)
    return (F.silu(y) if given["activation"] else y).to(x.dtype)


def _update(given: dict[str, Any], boundaries: Tensor | None, numbers: Tensor | None) -> Tensor:
    x, state = given["hidden_states"], given["conv_state"]
    joined, held = torch.cat((state, x), 2), state.shape[2]
    y = _convolve(x.mT, given, initial_state=joined[:, :, held + 1 - given["weight"].shape[1] : held].mT)
    state.copy_(joined[:, :, x.shape[2] :])
    return y.mT


def _operands(given: dict[str, Any]) -> list[Tensor]:
    return [given[name] for name in ("query", "key", "value", "g", "beta")]


def _delta_rule(given: dict[str, Any], boundaries: Tensor | None, numbers: Tensor | None) -> tuple[Tensor, Any]:
    (q, k, v, g, beta), wants_state = _operands(given), bool(given["output_final_state"])
    if numbers is not None:  # a sequence's first token forgets everything
        g = g.masked_fill(F.pad(_restarts("gated_delta_rule", numbers, *v.shape[:2]), (1, 0)).unsqueeze(2), -torch.inf)
    options = {"initial_state": given["initial_state"], "normalize_qk": given["use_qk_l2norm_in_kernel"]}
    out = gated_delta_rule(q, k, v, g, beta, return_state=wants_state, cu_seqlens=boundaries, **options)
    out, final = out if wants_state else (out, None)
    return out.to(q.dtype), final


def _restarts(op: str, numbers: Tensor, batch: int, length: int) -> Tensor:
    """(B, S - 1) flags, for all but each row's first token."""
    if numbers.shape not in ((batch, length), (1, length)):
        raise ValueError(f"{op}: seq_idx must have shape ({batch}, {length}); got {tuple(numbers.shape)}")
    return (numbers[:, 1:] != numbers[:, :-1]).expand(batch, -1)


_OURS: dict[Kind, Forward] = {
    Kind.CONVOLUTION: _convolution,
    Kind.CONVOLUTION_UPDATE: _update,
    Kind.DELTA_RULE: _delta_rule,
}


class UncopyingTorch:
    """Stands in for the module `torch`, in code that writes to no tensor: a split into one piece, and their join."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def tensor_split(self, x: Tensor, places: Any, dim: int = 0) -> Any:
        if type(places) is list and places == [x.shape[dim]]:  # the backward of a slice would fill and copy
            return x, x.narrow(dim, places[0], 0)
        return torch.tensor_split(x, places, dim)

    def cat(self, tensors: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(tensors) == 1 and "out" not in kwargs and tensors[0].is_contiguous():
            return tensors[0]
        return torch.cat(tensors, *args, **kwargs)
