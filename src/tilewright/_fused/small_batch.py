"""A decoder layer on so few tokens that launching its kernels would take longer than running them.

The tokens are padded to one of a few counts, so that the layer is one graph forward and one backward. The backward
computes the forward again, so nothing but the layer's input is kept between them.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from tilewright._C import placed_signature
from tilewright._fused.graphs import Graphs
from tilewright._fused.layer import Layer, Tokens, decoder_layer
from tilewright._fused.projection import adapters_in
from tilewright._runtime import boundary
from tilewright._runtime.layout import ceil_div, next_power_of_2, product_dtype
from tilewright._runtime.primitive import backward_once
from tilewright._runtime.torch_internals import direct_apply, pytree

_OP = "a patched layer"


def padded_count(tokens: int) -> int:
    step = 256 if tokens <= 2048 else 512
    return ceil_div(tokens, step) * step


class _Staging:
    """The tensors that graphs read and write, for any count of tokens up to `most`."""

    def __init__(self, like: Tokens, most: int) -> None:
        x, cos, _, boundaries = like
        self._rooms = [each.new_empty((1, most, each.shape[2])) for each in (x, cos, cos, x, x)]
        self._boundary_room = boundaries.new_empty(next_power_of_2(most) + 1)
        self._extent: Any = None

    def _fit(self, batch: int, length: int, sequences: int) -> None:
        """Makes the padded views, which have zeros past the real tokens, and the views of those tokens."""
        self.size = rows, slots = padded_count(batch * length), next_power_of_2(sequences)
        x, cos, sin, self.dy, self.result = padded = [room[:, :rows] for room in self._rooms]
        self.tokens = Tokens(x, cos, sin, self._boundary_room[: slots + 1])
        for each in (x, cos, sin, self.dy):
            each[:, batch * length :].zero_()
        real = (each[0, : batch * length].view(batch, length, -1) for each in padded)
        self._x, self._cos, self._sin, self.real_dy, self.real_result = real
        self._boundaries, self._spare = self.tokens.boundaries.tensor_split([sequences + 1])

    def fill(self, tokens: Tokens) -> None:
        x, cos, sin, boundaries = tokens
        if (extent := (x.shape[0], x.shape[1], boundaries.shape[0] - 1)) != self._extent:
            self._extent = None
            with torch.inference_mode(False):
                self._fit(*extent)
            self._extent = extent
        self._x.copy_(x)
        self._cos.copy_(cos)
        self._sin.copy_(sin)
        self._boundaries.copy_(boundaries)
        if self._spare.shape[0]:  # sequences, which are empty
            self._spare.copy_(boundaries[-1])


class _Call(NamedTuple):
    graphs: Graphs
    layer: Layer
    most_tokens: int
    dtype: torch.dtype  # of the products

    def staged(self, tokens: Tokens) -> _Staging:
        x, cos, _, _ = tokens
        kind = most, *_ = padded_count(self.most_tokens), x.shape[2], x.dtype, cos.shape[2], cos.dtype
        staging = self.graphs.workspace.buffer(kind, lambda: _Staging(tokens, most))
        staging.fill(tokens)
        return staging

    def forward(self, tokens: Tokens, signature: bytes, y: Tensor) -> None:
        def compute() -> None:
            with torch.no_grad():
                staging.result.copy_(decoder_layer(staging.tokens, self.layer))

        with self.graphs.workspace.lock:
            staging = self.staged(tokens)
            self.graphs.run((signature, staging, staging.size, self.dtype), compute)
            y.copy_(staging.real_result)

    def backward(self, tokens: Tokens, dy: Tensor, wants_dx: bool, learned: list[Tensor]) -> list[Tensor | None]:
        """The gradients of the input, and of the `learned` parameters."""
        workspace, sizes = self.graphs.workspace, [parameter.numel() for parameter in learned]
        dtype = functools.reduce(torch.promote_types, {parameter.dtype for parameter in learned}, self.dtype)

        def compute() -> None:
            # Stand-ins for the parameters, whose hooks must run once, for the gradients that we return.
            leaves = {id(parameter): parameter.detach().requires_grad_() for parameter in learned}
            layer = pytree.tree_map_only(Tensor, lambda each: leaves.get(id(each), each.detach()), self.layer)
            x = staging.tokens.x.detach().requires_grad_(wants_dx)
            autocast = torch.autocast(x.device.type, self.dtype, self.dtype is not torch.float32, cache_enabled=False)
            with torch.enable_grad(), autocast, saved_tensors_hooks(Tensor.detach, lambda kept: kept):
                y = decoder_layer(staging.tokens._replace(x=x), layer, for_backward=True)
            grads = list(torch.autograd.grad(y, [*leaves.values(), *[x] * wants_dx], staging.dy))
            if wants_dx:
                staging.result.copy_(grads.pop())
            if grads:
                torch.cat([grad.flatten() for grad in grads], out=flat)

        with workspace.lock:
            staging, count = self.staged(tokens), sum(sizes)
            staging.real_dy.copy_(dy)
            flat = workspace.buffer((count, dtype), lambda: dy.new_empty(count, dtype=dtype))
            wanted = wants_dx, *[parameter.data_ptr() for parameter in learned]
            self.graphs.run((placed_signature(self.layer), staging, staging.size, self.dtype, wanted), compute)
            dx, parts = staging.real_result.clone() if wants_dx else None, flat.clone().split(sizes) if sizes else ()
        return [dx, *[part.view_as(parameter) for part, parameter in zip(parts, learned, strict=True)]]


def small_batch(graphs: Graphs, tokens: Tokens, layer: Layer, most_tokens: int) -> Tensor | None:
    """`decoder_layer`, for an x of (B, S, H) whose rows are joined, and tables that broadcast to it.

    None if the layer has a tensor that a graph cannot place.
    """
    if (signature := placed_signature(layer)) is None:
        return None
    call = _Call(graphs, layer, most_tokens, product_dtype(tokens.x))
    if not torch.is_grad_enabled():
        call.forward(tokens, signature, y := tokens.x.new_empty(tokens.x.shape))
        return y
    parameters = list({id(tensor): tensor for tensor in layer.tensors}.values())
    y = _apply((call, parameters), *tokens, *[parameter for parameter in parameters if parameter.requires_grad])
    # A checkpoint's recomputation has stopped by now, since the node has saved all that it will.
    with torch.no_grad():
        call.forward(tokens, signature, y)
    return y


def _generator_of(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextlib.contextmanager
def _drawing_again(device: torch.device, state: Tensor) -> Iterator[None]:
    now = (generator := _generator_of(device)).get_state()
    try:
        generator.set_state(state)
        yield
    finally:
        generator.set_state(now)


class SmallBatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constants: tuple[_Call, list[Tensor]], *tensors: Tensor) -> Tensor:
        # The parameters go round the saved-tensor hooks, whose Python would take longer than the layer.
        (ctx.call, parameters), count = constants, len(Tokens._fields)
        tokens, ctx.learned = Tokens(*tensors[:count]), list(tensors[count:])
        ctx.parameters = boundary.Held(parameters)
        drops = any(adapter.dropout_p for each in ctx.call.layer.projections for adapter in adapters_in(each))
        ctx.random_state = _generator_of(tokens.x.device).get_state() if drops else None
        boundary.save(ctx, tuple(tokens), y := tokens.x.new_empty(tokens.x.shape))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        return backward_once(_OP, _backward, ctx, (dy,))


def _backward(ctx: Any, saved: tuple[Tensor, ...], dy: Tensor) -> tuple[Tensor | None, ...]:
    ctx.parameters.check(_OP, "a parameter")
    _, wants_dx, *_ = ctx.needs_input_grad
    state = ctx.random_state
    with contextlib.nullcontext() if state is None else _drawing_again(dy.device, state):
        dx, *dparameters = ctx.call.backward(Tokens(*saved), dy, wants_dx, ctx.learned)
    return None, *Tokens(dx, None, None, None), *dparameters  # type: ignore[arg-type]


_apply = direct_apply(SmallBatch)
