"""The registry of ops, and the choice of a back end for each call."""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright._runtime import boundary, cpu, replay, scope, targets
from tilewright._runtime.torch_internals import graph_task, pytree, transforms_active

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, "Op"] = {}
ROUTES: dict[str, "Route"] = {}
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))

HAS_TRITON = importlib.util.find_spec("triton") is not None
_INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


class Route:
    """An op on one back end. Either `fallback` serves the whole call, or the op's primitives run `kernels`."""

    def __init__(self, op: "Op", backend: str, fallback: Callable[..., Any] | None = None) -> None:
        self.op, self.backend, self.fallback = op, backend, fallback
        self.key = f"{op.name}/{backend}"
        ROUTES[self.key] = self

    @functools.cached_property
    def kernels(self) -> Any:
        return kernels_in(self.op.kernel_package, self.backend)


@functools.cache
def kernels_in(package: str, backend: str) -> Any:
    """The package's gpu.py, or its cpu.py if it has one, or else the C++ kernels themselves."""
    module = f"{package}.{'gpu' if backend == 'triton' else 'cpu'}"
    return importlib.import_module(module) if importlib.util.find_spec(module) else cpu.kernels


class Op:
    """A public op. `package` is its folder, which holds cases.py, and gpu.py and cpu.cpp unless `kernels` does.

    `reference`, `vendor` and `sharded` take the public function's arguments. `sharded` serves DTensors by calling
    the op on their local parts. `replays` makes the function `replayable`. `matrix_units` is for attention and
    products, which are left to PyTorch on a GPU without them. `vendor_part` names what our kernels' route hands to a
    vendor's library unless it is forced. `unread` names an argument whose own memory the op never reads.
    """

    internal = False  # whether only patched models and `compat` call it

    def __init__(
        self,
        name: str,
        package: str,
        reference: Callable[..., Any],
        *,
        kernels: str = "",
        vendor: Callable[..., Any] | None = None,
        sharded: Callable[..., Any] | None = None,
        replays: bool = False,
        matrix_units: bool = False,
        vendor_part: str = "",
        unread: str = "",
    ) -> None:
        if name in OPS:
            raise ValueError(f"an op named {name} is registered already")
        self.name, self.package, self.reference = name, package, reference
        self.kernel_package, self._unread = kernels or package, unread
        self._replays, self.matrix_units, self.vendor_part = replays, matrix_units, vendor_part
        self.cpu, self.triton = Route(self, "cpu"), Route(self, "triton")
        self._reference = Route(self, "reference", reference)
        self._vendor = vendor and Route(self, "vendor", vendor)
        self._replicated = Route(self, "replicated", functools.partial(_call_on_dtensors, reference))
        self._sharded = sharded and Route(self, "sharded", functools.partial(_call_on_dtensors, sharded))
        OPS[name] = self

    def public(self, function: Function) -> Function:
        """Decorates the function that users call."""
        function = boundary.guarded(self.name, function, self._unread)
        function = replay.replayable(function) if self._replays else function
        self.function: Callable[..., Any] = function
        return function

    @property
    def suite(self) -> Any:
        """Its `Suite` of cases and benchmarks."""
        return importlib.import_module(f"{self.package}.cases").SUITES[self.name]

    def choose(self, *tensors: Tensor | None, unsupported: str = "", prefer_vendor: str = "") -> Route:
        """The route for a call on `tensors`, which share the first one's device.

        `unsupported` says why our kernels cannot serve this call, and `prefer_vendor` why the vendor's should.
        """
        if is_dynamo_compiling():
            return self._decide(tensors, scope.this_thread.backend, unsupported, prefer_vendor)[0]
        watched = scope.open_scopes or (scope.spans and graph_task() != -1)
        if not (watched or unsupported or prefer_vendor or transforms_active()):
            for tensor in tensors:
                if tensor is not None and (type(tensor) not in PLAIN_TYPES or tensor.dtype is torch.float64):
                    break
            else:
                first: Any = tensors[0]
                if first.is_cuda and HAS_TRITON and (not self.matrix_units or targets.target_of(first).matrix_units):
                    return self.triton
                if first.is_cpu:
                    return self.cpu
        route, reason = self._decide(tensors, scope.forced_backend(), unsupported, prefer_vendor)
        if scope.this_thread.records and route is not self._sharded:  # a sharded call reports its local calls
            backend = "reference" if route is self._replicated else route.backend
            scope.record(scope.Call(self.name, backend, reason or self.describe(route, tensors[0])))
        return route

    def describe(self, route: Route, tensor: Any) -> str:
        if route is self.cpu:
            parts = [f"C++ SIMD kernel, {cpu.active_isa()}"]
            for text in cpu.fast_paths_off():
                scope.note(text)
        else:
            target = targets.target_of(tensor)
            parts = [f"Triton kernel, {target.name} tiles", *targets.fast_paths_off(target, products=self.matrix_units)]
        if self.vendor_part and not scope.forced_kernels():
            parts.append(f"its {self.vendor_part} may be the vendor's")
        return "; ".join(parts)

    def _decide(
        self, tensors: tuple[Any, ...], forced: str | None, unsupported: str, prefer_vendor: str
    ) -> tuple[Route, str]:
        """The route, and the reason if it is not one of our kernels."""
        tensors = tuple(tensor for tensor in tensors if tensor is not None)
        reference = self._reference
        if any(is_dtensor(tensor) for tensor in tensors):
            if self._sharded and forced != "reference":
                return self._sharded, ""
            reference, unsupported = self._replicated, "an argument is a DTensor"
        if forced == "reference":
            return reference, "forced by use_backend"
        if forced == "vendor":
            if not self._vendor:
                raise ValueError(f"{self.name}: use_backend('vendor') cannot serve this call: no vendor library has it")
            return self._vendor, "forced by use_backend"

        device = tensors[0].device.type
        backend = forced or ("triton" if device == "cuda" else "cpu")
        obstacle = _obstacle(backend, device, tensors)
        if forced:
            if obstacle or unsupported:
                why = obstacle or unsupported
                raise ValueError(f"{self.name}: use_backend({forced!r}) cannot serve this call: {why}")
        elif prefer_vendor and self._vendor and not obstacle and reference is self._reference:
            return self._vendor, prefer_vendor
        elif why := obstacle or unsupported or (targets.lacks_matrix_units(tensors[0]) if self.matrix_units else ""):
            return reference, why
        return (self.triton if backend == "triton" else self.cpu), ""


def _obstacle(backend: str, device: str, tensors: tuple[Tensor, ...]) -> str:
    """Why this back end's kernels cannot take these tensors; empty if they can."""
    if backend == "cpu":
        reachable = device == "cpu"
    else:
        reachable = device == "cuda" or (device == "cpu" and _INTERPRETING) or targets.override is not None
    if not reachable:
        return f"the tensors are on the {device} device"
    if backend == "triton" and not HAS_TRITON:
        return "Triton is not installed"
    if any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors):
        return "the kernels do not compute in float64"
    if transforms_active():
        return "a torch.func transform or forward-mode differentiation is active"
    return ""


def is_dtensor(value: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _call_on_dtensors(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with each plain tensor taken as replicated over the DTensors' mesh."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = next(value for value in pytree.tree_leaves((args, kwargs)) if isinstance(value, DTensor)).device_mesh

    def replicate(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)

    args, kwargs = pytree.tree_map_only(Tensor, replicate, (args, kwargs))
    return function(*args, **kwargs)
