"""What every op promises, checked on the first case of each registered op."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright._runtime.cases import Inputs
from tilewright._runtime.registry import OPS
from tilewright._tools.accuracy import run_case, same_bits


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


def gradients(outputs, leaves, grads=None, **options):
    grads = grads or [torch.ones_like(output) for output in outputs]
    return torch.autograd.grad(outputs, leaves, grads, materialize_grads=True, **options)


@pytest.fixture(params=list(OPS))
def sample(request):
    return Sample(OPS[request.param])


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
        outputs = sample.bound(sample.inputs(native.device))()
    assert not any(output.requires_grad for output in outputs)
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
    torch.testing.assert_close(results, expected, equal_nan=True)


class PrimitiveCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.first = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "tilewright" and func not in self.first:
            self.first[func] = tree_map_only(torch.Tensor, torch.clone, args)
        return func(*args, **(kwargs or {}))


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


def test_a_non_tensor_is_refused_by_name(sample):
    def with_a_string(first, *args, **kwargs):
        return sample.op.function("text", *args, **kwargs)

    with pytest.raises(TypeError, match=r"^\w+: .*got str"):
        sample.run("cpu", with_a_string)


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
