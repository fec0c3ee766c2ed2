"""What every op promises, checked on the first case of each registered op."""

import math
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright._fused.block import Block
from tilewright._kernels.float8 import has_units
from tilewright._kernels.product import vendor
from tilewright._runtime.registry import OPS
from tilewright._runtime.replay import IMPLEMENTATIONS
from tilewright._testing.comparison import same_bits
from tilewright._testing.suite import Inputs
from tilewright._tools.accuracy import run_case


class Sample:
    def __init__(self, op):
        self.op, self.case = op, op.suite.cases[0]

    def inputs(self, device, **options):
        return Inputs(self.case.dtypes[0], device, **options)

    def run(self, device, function=None, **options):
        """Outputs and gradients by name."""
        return run_case(function or self.op.function, self.case, self.inputs(device, **options))[0]

    def bound(self, inputs, function=None):
        """A function of no arguments that gives the call's tensors."""
        args, kwargs = self.case.arguments(inputs)
        adapter = self.case.adapter or (lambda function, *args, **kwargs: function(*args, **kwargs))
        return lambda: tensors_in(adapter(function or self.op.function, *args, **kwargs))

    def graph(self, device, function=None, **options):
        """The differentiable outputs and the leaves; skips the test for an op that has none."""
        inputs = self.inputs(device, **options)
        outputs = [output for output in self.bound(inputs, function)() if output.requires_grad]
        if not outputs:
            pytest.skip("not differentiable")
        return outputs, [tensor for tensor in inputs.tensors if tensor.requires_grad]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_same_bits(results, expected):
    results, expected = tensors_in(results), tensors_in(expected)
    assert results
    assert all(same_bits(a.detach(), b.detach()) for a, b in zip(results, expected, strict=True))


def assert_traced_alike(sample, results, expected, **options):
    if not (allowed := sample.op.suite.traced_error):
        return torch.testing.assert_close(results, expected, **options)
    for ours, theirs in zip(tensors_in(results), tensors_in(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).float().norm() <= allowed * theirs.float().norm()


def gradients(outputs, leaves, grads=None, **options):
    grads = grads or [torch.ones_like(output) for output in outputs]
    return torch.autograd.grad(outputs, leaves, grads, materialize_grads=True, **options)


@pytest.fixture(params=list(OPS))
def sample(request):
    return Sample(OPS[request.param])


# The blocks are not: they leave bad arguments, and any call under a dispatch mode, to the ops.
only_public = pytest.mark.parametrize(
    "sample", [name for name, op in OPS.items() if not isinstance(op, Block)], indirect=True
)


def test_default_is_not_the_reference(sample, native):
    calls = tw.explain(sample.run, native.device).calls
    assert calls
    assert all(call.backend in (native.backend, "vendor") and call.reason for call in calls)


def test_float64_takes_the_reference_and_says_so(sample):
    seen = tw.explain(sample.run, "cpu", widen=True)
    assert seen.backend == "reference"
    assert "float64" in seen.calls[0].reason
    with tw.use_backend("cpu"), pytest.raises(ValueError, match="float64"):
        sample.run("cpu", widen=True)


def test_meta_tensors_give_shapes_and_dtypes(sample):
    real, meta = sample.run("cpu"), sample.run("meta")
    assert [(t.shape, t.dtype, t.is_meta) for t in meta.values()] == [(t.shape, t.dtype, True) for t in real.values()]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_same_outputs_without_autograd(sample, native, mode):
    expected = sample.bound(sample.inputs(native.device))()
    with mode():
        outputs = sample.bound(inputs := sample.inputs(native.device))()
    assert {id(output) for output in outputs if output.requires_grad} <= set(map(id, inputs.tensors))
    torch.testing.assert_close(outputs, [tensor.detach() for tensor in expected])


def test_backward_runs_twice(sample, native):
    outputs, leaves = sample.graph(native.device)
    first = [grad.clone() for grad in gradients(outputs, leaves, retain_graph=True)]
    assert_same_bits(gradients(outputs, leaves), first)


def test_broadcast_gradient(sample, native):
    outputs, leaves = sample.graph(native.device)
    expanded = [output.new_ones(()).expand_as(output) for output in outputs]
    torch.testing.assert_close(gradients(outputs, leaves, expanded, retain_graph=True), gradients(outputs, leaves))


def test_second_derivative_is_right_or_raises(sample):
    def second(function, **options):
        outputs, leaves = sample.graph("cpu", function, **options)
        weights = [torch.linspace(-1, 2, t.numel()).reshape(t.shape).to(t.dtype) for t in outputs]
        penalty = sum(grad.abs().square().sum() for grad in gradients(outputs, leaves, weights, create_graph=True))
        return gradients([penalty + 0 * leaves[0].sum()], leaves)

    try:
        ours = second(None)
    except RuntimeError as error:
        assert "derivative" in str(error)
        return
    for result, exact in zip(ours, second(sample.op.reference, widen=True), strict=True):
        assert (result - exact).abs().max() <= 0.05 * exact.abs().max() + 1e-5


def test_checkpointing_changes_nothing(sample, native):
    def checkpointed(*args, **kwargs):
        return checkpoint(sample.op.function, *args, use_reentrant=False, **kwargs)

    assert_same_bits(sample.run(native.device, checkpointed), sample.run(native.device))


def test_compiles_whole_with_dynamic_shapes(sample, native):
    torch.compiler.reset()
    # Inductor on the GPU; on the CPU it would spend CI's time building the code around our ops.
    backend = "inductor" if native.device == "cuda" else "aot_eager"
    compiled = torch.compile(sample.op.function, fullgraph=True, dynamic=True, backend=backend)
    results, expected = sample.run(native.device, compiled), sample.run(native.device)
    assert_traced_alike(sample, results, expected, equal_nan=True)


class PrimitiveCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tilewright" and func not in self.first:
            self.first[func] = tree_map_only(torch.Tensor, torch.clone, args)
        return func(*args, **(kwargs or {}))


@only_public
def test_opcheck(sample, native):
    with PrimitiveCalls() as calls, tw.use_backend(native.backend):
        sample.run(native.device)
    assert calls.first
    for primitive, args in calls.first.items():
        differentiable = torch._C._dispatch_has_kernel_for_dispatch_key(primitive.name(), "Autograd")

        def leaf(tensor, differentiable=differentiable):
            return tensor.detach().requires_grad_(differentiable and tensor.is_floating_point())

        torch.library.opcheck(primitive, tree_map_only(torch.Tensor, leaf, args))


def test_python_threads(sample, native):
    expected = [sample.run(native.device, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(lambda seed: sample.run(native.device, seed=seed), range(4))), expected)


@only_public
def test_a_non_tensor_is_refused_by_name(sample):
    def with_a_string(first, *args, **kwargs):
        return sample.op.function("text", *args, **kwargs)

    with pytest.raises(TypeError, match=r"^\w+: .*got str"):
        sample.run("cpu", with_a_string)


def column_major(tensor):
    axes = range(tensor.ndim - 1, -1, -1)
    return tensor.permute(*axes).contiguous().permute(*axes) if tensor.ndim else tensor


def shifted_with_gaps(tensor):
    return tensor.new_empty(2 * tensor.numel() + 1)[1::2].view(tensor.shape).copy_(tensor)


def shifted(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def freed(tensor, kept_bytes=0):
    """A view at an offset of a storage that has since been shrunk, as FSDP leaves them."""
    view = tensor.new_empty(tensor.numel() + 64)[64:].view(tensor.shape)
    view.untyped_storage().resize_(kept_bytes)
    return view


def kernel_nodes(outputs):
    nodes = [output.grad_fn for output in outputs]
    for node in nodes:
        nodes.extend(parent for parent, _ in node.next_functions if parent is not None)
    return [node for node in nodes if hasattr(node, "layouts")]


@pytest.mark.parametrize("unpack", [column_major, shifted, shifted_with_gaps])
def test_saved_tensors_may_come_back_in_any_layout(sample, native, unpack):
    with tw.use_backend(native.backend):
        sample.graph(native.device)
        expected = sample.run(native.device)
        with saved_tensors_hooks(torch.Tensor.detach, unpack):
            results = sample.run(native.device)
    for name, result in results.items():  # a GPU's order of summation follows the alignment
        floor = 1e-4 if result.dtype in (torch.float32, torch.complex64) else 2e-2
        assert (result - expected[name]).abs().max() <= floor * expected[name].abs().max(), name


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: tensor.new_empty(0), "must have shape"),
        (lambda tensor: tensor.to(torch.float64), "must have dtype"),
        (lambda tensor: tensor.to("meta"), "device"),
        (freed, "inside its storage"),
    ],
    ids=["shape", "dtype", "device", "storage"],
)
def test_a_saved_tensor_that_has_changed_is_refused(sample, native, change, message):
    unpacked, changed = [], []

    def unpack(tensor):
        if torch._C._current_autograd_node() not in ours or not tensor.numel():
            return tensor
        unpacked.append(tensor)
        return change(tensor) if len(unpacked) - 1 in changed else tensor

    with tw.use_backend(native.backend), saved_tensors_hooks(torch.Tensor.detach, unpack):
        outputs, leaves = sample.graph(native.device)
    ours = kernel_nodes(outputs)
    assert ours
    gradients(outputs, leaves, retain_graph=True)
    for changed[:] in [[index] for index in range(len(unpacked))]:
        unpacked.clear()
        with pytest.raises((TypeError, ValueError), match=rf"^\w+: a tensor that was saved.*{message}"):
            gradients(outputs, leaves, retain_graph=True)


def test_a_gradient_that_has_changed_is_refused(sample, native):
    def free(grads):
        return tuple(grad if grad is None else freed(grad) for grad in grads)

    with tw.use_backend(native.backend):
        outputs, leaves = sample.graph(native.device)
    kernel_nodes(outputs)[0].register_prehook(free)
    with pytest.raises(ValueError, match="an incoming gradient must lie inside its storage"):
        gradients(outputs, leaves)


@pytest.mark.parametrize("kept_bytes", [0, 64])
def test_a_freed_argument_is_refused_by_name(sample, native, kept_bytes):
    if sample.op.name == "clip_grad_norm_":
        pytest.skip("it reads only its arguments' gradients; test_clip.py frees those")
    refused = []

    def with_each_freed(*args, **kwargs):
        leaves, structure = tree_flatten((args, kwargs))
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, torch.Tensor) and leaf.numel():
                changed = tree_unflatten([*leaves[:index], freed(leaf, kept_bytes), *leaves[index + 1 :]], structure)
                with pytest.raises(ValueError, match=r"^\w+: \w+ must lie inside its storage"):
                    sample.op.function(*changed[0], **changed[1])
                refused.append(index)
        return sample.op.function(*args, **kwargs)

    sample.bound(sample.inputs(native.device, grad=False), with_each_freed)()
    assert refused


class Spoiled(Inputs):
    """The first element of tensor number `index` is `value`."""

    def __init__(self, index, value, *args):
        super().__init__(*args)
        self.index, self.value = index, value

    def tensor(self, values, **options):
        values = torch.as_tensor(values).clone()
        if len(self.tensors) == self.index and values.is_floating_point() and values.numel():
            values[(0,) * values.ndim] = self.value
        return super().tensor(values, **options)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_does_not_vanish(sample, native, value):
    def finite(results, kind):
        return all(result.to(torch.complex64).isfinite().all() for name, result in results.items() if kind in name)

    inputs = sample.inputs(native.device)
    sample.case.arguments(inputs)
    for index in range(min(len(inputs.tensors), 3)):
        ours, expected = (
            run_case(function, sample.case, Spoiled(index, value, inputs.dtype, native.device))[0]
            for function in (sample.op.function, sample.op.reference)
        )
        if not finite(expected, "output"):
            assert not finite(ours, "output"), index
            assert finite(expected, "gradient") or not finite(ours, "gradient"), index  # or GradScaler would step


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace:DeprecationWarning")
def test_jit_trace_replays_on_new_values(sample):
    if sample.op.name in ("quantize", "dequantize"):
        pytest.skip("torch.jit.trace cannot record a view as another dtype")

    def arguments(seed):
        args, kwargs = sample.case.arguments(sample.inputs("cpu", seed=seed, grad=False))
        return tree_flatten((args, kwargs))

    leaves, structure = arguments(0)
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    adapter = sample.case.adapter or (lambda function, *args, **kwargs: function(*args, **kwargs))

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(index, leaf) for index, leaf in enumerate(leaves)], structure)
        return tuple(tensors_in(adapter(sample.op.function, *args, **kwargs)))

    traced = torch.jit.trace(call, tuple(tensors_in(leaves)), check_trace=False)
    assert_traced_alike(sample, traced(*tensors_in(arguments(1)[0])), call(*tensors_in(arguments(1)[0])))


def test_flops_are_counted_as_for_pytorch(sample, native):
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            sample.run(native.device, function)
        return counter.get_total_flops()

    if "attention" in sample.op.name:
        pytest.skip("the reference multiplies what the kernels skip; test_attention.py has the count")
    assert flops(None) == flops(sample.op.suite.same_flops or sample.op.reference)


@only_public
def test_a_vendors_part_is_listed_and_obeys_use_backend(sample, native):
    class VendorCalls(TorchDispatchMode):
        found = False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "tilewright":
                with self:
                    return IMPLEMENTATIONS[func](*args)
            self.found |= func.overloadpacket.__name__.strip("_").startswith(("mm", "addmm", "bmm", "fft"))
            return func(*args, **(kwargs or {}))

    # `explain` sees its own thread, and a packed weight meets the vendor's product only in the backward.
    with VendorCalls() as default, torch.autograd.set_multithreading_enabled(sample.op.name != "quantized_linear"):
        seen = tw.explain(sample.run, native.device)
    assert default.found <= any(call.backend == "vendor" for call in seen.calls)
    assert {call.part for call in seen.calls} <= {"", sample.op.vendor_part.partition(" ")[0]}
    with VendorCalls() as forced, tw.use_backend(native.backend):
        seen = tw.explain(sample.run, native.device)
    assert not forced.found
    assert {call.backend for call in seen.calls} == {native.backend}


# The decoding step has products of its own for dense weights.
@pytest.mark.parametrize(
    "sample", [name for name, op in OPS.items() if isinstance(op, Block) and not op.kernel_package], indirect=True
)
def test_a_blocks_products_are_listed_and_obey_use_backend(sample, native, monkeypatch):
    calls, multiply = [], vendor.multiply
    monkeypatch.setattr(vendor, "preferred", lambda x: "it is faster")
    monkeypatch.setattr(vendor, "multiply", lambda *args: calls.append(multiply(*args)))
    with tw.use_backend(native.backend):
        assert {call.backend for call in tw.explain(sample.run, native.device).calls} == {native.backend}
    assert not calls
    if sample.op.suite.only_float8 and has_units(torch.empty(0, device=native.device)):
        return  # no vendor's kernel takes our float8 tiles
    assert ("products", "vendor") in {(call.part, call.backend) for call in tw.explain(sample.run, native.device).calls}
    assert calls


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_inputs(sample):
    inputs, fresh = sample.inputs("cuda"), sample.inputs("cuda", seed=1)

    def step(forward, tensors):
        outputs = forward()
        roots, leaves = ([tensor for tensor in group if tensor.requires_grad] for group in (outputs, tensors))
        return [output.detach() for output in outputs], gradients(roots, leaves) if roots else ()

    expected = step(sample.bound(fresh), fresh.tensors)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        forward = sample.bound(inputs)  # a view's backward runs on the stream that made it
        step(forward, inputs.tensors)
    with torch.cuda.graph(graph, stream=side):
        results = step(forward, inputs.tensors)
    for tensor, replacement in zip(inputs.tensors, fresh.tensors, strict=True):
        tensor.detach().copy_(replacement.detach())
    graph.replay()
    torch.testing.assert_close(results, expected, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_the_parents_threads(two_threads):
    x = torch.randn(512, 1024)
    expected = tw.rms_norm(x)[-1, :8].tolist()
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(target=lambda: sender.send(tw.rms_norm(x)[-1, :8].tolist()), daemon=True)
    child.start()
    assert receiver.poll(60)
    assert receiver.recv() == expected
