"""A primitive is one step of an op, forward or backward: it allocates its results and runs kernels on them.

It is written once. Eager calls run it directly, through an `autograd.Function` only when a gradient is needed.
`torch.compile`, dispatch modes and tensor subclasses see it as an op in `torch.ops.tilewright`, whose fake
kernel is the same function with kernels that do nothing.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from tilewright._runtime import boundary, replay, scope
from tilewright._runtime.flops import tell_counters
from tilewright._runtime.registry import PLAIN_TYPES, ROUTES, Route
from tilewright._runtime.torch_internals import (
    count_dispatch_modes,
    direct_apply,
    graph_task,
    is_alias,
    jit_tracing,
    schema_arguments,
)

_LIBRARY = torch.library.Library("tilewright", "DEF")
_COMPILED = " compiled"
_grad_enabled = torch.is_grad_enabled


class _NoKernels:
    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments: None


NO_KERNELS: Any = _NoKernels()


class Primitive:
    """Wraps `body(kernels, *arguments)`. Call it as `primitive(route, *arguments)`.

    `schema` is a `torch.library` schema with the tensors first. Results must not alias the arguments.
    """

    def __init__(self, schema: str, body: Callable[..., Any], replays: bool, flops: Callable[..., int] | None) -> None:
        self.name, self._body = schema.partition("(")[0], replay.replayable(body) if replays else body
        head, arrow, results = schema.partition(") ->")
        # Tagged so that Inductor hands over the strides that the fake kernel saw.
        _LIBRARY.define(f"{head}, str route{arrow}{results}", tags=(torch.Tag.needs_exact_strides,))
        _LIBRARY.impl(self.name, self._run_dispatched, "CompositeExplicitAutograd")
        self.op = getattr(torch.ops.tilewright, self.name).default
        torch.library.register_fake(self.op, lambda *arguments: body(NO_KERNELS, *arguments[:-1]), lib=_LIBRARY)

        parameters = schema_arguments(self.op)
        self._arity = len(parameters) - 1
        self._tensor_count = sum("Tensor" in str(parameter.type) for parameter in parameters)
        self._has_lists = any(str(parameter.type) == "List[Tensor]" for parameter in parameters)
        self._written = [i for i, parameter in enumerate(parameters) if parameter.alias_info]
        self._apply: Callable[..., Any] | None = None
        self._flops, self._traceable = flops, self.op
        if "?" in results:  # torch.jit.trace cannot record a result that may be None
            _LIBRARY.define(f"{head.replace('(', '_traced(', 1)}, str route{arrow}{results.replace('?', '')}")
            _LIBRARY.impl(f"{self.name}_traced", self._run_without_none, "CompositeImplicitAutograd")
            self._traceable = getattr(torch.ops.tilewright, f"{self.name}_traced").default
        replay.IMPLEMENTATIONS[self.op] = self._run_dispatched

    def __call__(self, route: Route, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            return self.op(*arguments, route.key + _COMPILED)
        if jit_tracing():
            return self._traceable(*arguments, route.key)
        if count_dispatch_modes():
            if self._flops:
                tell_counters(self.op, self._flops)
            if graph_task() != -1 and not (self._has_lists or self._written):  # a backward may be being traced
                return self.op(*arguments, f"{route.key}|{boundary.describe_traced(arguments[: self._tensor_count])}")
            return self.op(*arguments, route.key)
        tensors = arguments[: self._tensor_count]
        needs_grad = False
        for tensor in _unnest(tensors) if self._has_lists else tensors:
            if tensor is not None:
                if type(tensor) not in PLAIN_TYPES or tensor.is_neg():
                    return self.op(*arguments, route.key)
                needs_grad = needs_grad or tensor.requires_grad
        if needs_grad and self._apply and _grad_enabled():
            if watcher := replay.next_node.watcher:
                return watcher.make(self._apply, *arguments, route)
            return self._apply(*arguments, route)
        if self._written:
            increment_version(_unnest([arguments[i] for i in self._written]))
        return self._body(route.kernels, *arguments)

    def into(self, out: Tensor, route: Route, *arguments: Any) -> Tensor:
        """The result in `out`. The body takes `out=`, a contiguous tensor that may be one of its inputs."""
        tensors = [tensor for tensor in (out, *arguments[: self._tensor_count]) if tensor is not None]
        if (
            not runs_directly(tensors)
            or not out.is_contiguous()
            or any(is_alias(out, tensor) and not out.is_set_to(tensor) for tensor in tensors)
        ):
            return out.copy_(self(route, *arguments))
        increment_version(out)
        return inspect.unwrap(self._body)(route.kernels, *arguments, out=out)

    def differentiate(
        self, save: Callable[..., tuple[Any, ...]], backward: Callable[..., tuple[Any, ...]], *, twice: bool = False
    ) -> None:
        """Give the primitive a derivative.

        `save(ctx, arguments, results)` returns the tensors to keep and may set attributes on `ctx`.
        `backward(ctx, saved, *grads)` returns the gradients of the leading arguments; `ctx.route` is the forward's
        route, and the gradient of an unused result is None. Unless `twice` says that `backward` is itself
        differentiable, a second derivative raises, for which `saved` must depend on every input that is no leaf.
        """

        def set_up(ctx: Any, arguments: tuple[Any, ...], results: Any, route: Route) -> None:
            ctx.route = route
            ctx.set_materialize_grads(False)
            boundary.save(ctx, save(ctx, arguments, results), results)

        def run_backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
            if grads[0] is None and all(grad is None for grad in grads):
                results: tuple[Any, ...] = ()
            elif twice:
                saved, grads = boundary.restore(ctx.route.op.name, ctx, grads)
                results = backward(ctx, saved, *grads)
            else:
                results = backward_once(ctx.route.op.name, backward, ctx, grads)
            return (*results, *[None] * (self._arity + 1 - len(results)))

        def forward(ctx: Any, *arguments: Any) -> Any:
            route, arguments = arguments[-1], arguments[:-1]
            results = self._body(route.kernels, *arguments)
            set_up(ctx, arguments, results, route)
            return results

        def set_up_dispatched(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.dispatched = True  # so others may hold the results
            set_up(ctx, inputs[:-1], output, ROUTES[inputs[-1].partition("|")[0].removesuffix(_COMPILED)])

        methods = {"forward": staticmethod(forward), "backward": staticmethod(run_backward)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        self._apply = direct_apply(function)  # calls under torch.func take the reference
        torch.library.register_autograd(self.op, run_backward, setup_context=set_up_dispatched, lib=_LIBRARY)

    def _run_without_none(self, *arguments: Any) -> tuple[Tensor, ...]:
        return tuple(arguments[0].new_empty(0) if result is None else result for result in self.op(*arguments))

    def _run_dispatched(self, *arguments: Any) -> Any:
        (key, _, layouts), arguments = arguments[-1].partition("|"), arguments[:-1]
        route, count = ROUTES[key.removesuffix(_COMPILED)], self._tensor_count
        if layouts:
            arguments = (*boundary.fit_traced(route.op.name, arguments[:count], layouts), *arguments[count:])
        if scope.this_thread.records and key.endswith(_COMPILED):
            first = _unnest(arguments[:1])[0]
            scope.record(scope.Call(route.op.name, route.backend, f"{route.op.describe(route, first)}; compiled"))
        if self._written:
            increment_version(_unnest([arguments[i] for i in self._written]))
        return self._body(route.kernels, *arguments)


def primitive(
    schema: str, *, replays: bool = False, flops: Callable[..., int] | None = None
) -> Callable[[Callable[..., Any]], Primitive]:
    """`replays` makes the body `replayable`. `flops(*arguments)` counts its matrix products, for `FlopCounterMode`."""
    return lambda body: Primitive(schema, body, replays, flops)


def runs_directly(tensors: list[Tensor]) -> bool:
    """Whether kernels may be called on these tensors with no dispatcher in between."""
    if is_dynamo_compiling() or count_dispatch_modes() or jit_tracing():
        return False
    return PLAIN_TYPES.issuperset(map(type, tensors)) and not any(map(Tensor.is_neg, tensors))


def wants_gradients(*tensors: Tensor | None) -> list[int]:
    """As integers, since torch.jit.trace cannot record a list of booleans."""
    grad = torch.is_grad_enabled()
    return [int(grad and tensor is not None and tensor.requires_grad) for tensor in tensors]


def mark_constant(ctx: Any, *results: Tensor | None) -> None:
    ctx.mark_non_differentiable(*(result for result in results if result is not None))


def backward_once(op: str, backward: Callable[..., tuple[Any, ...]], ctx: Any, grads: tuple[Any, ...]) -> Any:
    """`backward(ctx, saved, *grads)`, with results that raise if they are differentiated in turn.

    The forward must have used `boundary.save`.
    """
    saved, grads = boundary.restore(op, ctx, grads)
    if not _grad_enabled():
        return backward(ctx, saved, *grads)
    leaves = [
        node.variable for node, _ in getattr(ctx, "next_functions", ()) if hasattr(node, "variable")
    ]  # saved or not
    return _OnceDifferentiable.apply(op, lambda: backward(ctx, saved, *grads), *saved, *grads, *leaves)


class _OnceDifferentiable(torch.autograd.Function):
    # PyTorch's once_differentiable looks only at the incoming gradients, so a penalty on the gradient of a plain
    # sum would get a silent zero.
    @staticmethod
    def forward(ctx: Any, op: str, compute: Callable[[], tuple[Any, ...]], *sources: Any) -> Any:
        ctx.op = op
        return tuple(result if result is None else result.detach() for result in compute())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(
            f"{ctx.op}: the kernels have no second derivative; run the forward under tw.use_backend('reference')"
        )


def _unnest(values: Any) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, (list, tuple)) else (value,))]
