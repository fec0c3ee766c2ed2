"""The functions of a modeling file that are a causal convolution or the gated delta rule.

Their loops cannot be traced, so two other things must hold. transformers' own decorator declares that a kernel of that
name may run in the function's place. And on a probe, its PyTorch code gives our op's values and gradients.
"""

import enum
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright._models.assumptions import Assumption, changed
from tilewright._models.function_copies import globals_read, instructions_of, snapshot_of
from tilewright._models.observers import origin, unobserved
from tilewright._models.rotary import written_function
from tilewright._ops.causal_conv.reference import causal_conv1d
from tilewright._ops.gated_delta.reference import gated_delta_rule
from tilewright._runtime import scope

_DECLARING = "transformers.integrations.hub_kernels"
SILU = ("silu", "swish")


class Kind(enum.Enum):
    """Each value holds the parameters that such a function must have."""

    CONVOLUTION = "hidden_states", "weight", "bias", "activation"
    CONVOLUTION_UPDATE = "hidden_states", "conv_state", "weight", "bias", "activation"
    DELTA_RULE = "query", "key", "value", "g", "beta", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"

    @property
    def op(self) -> str:
        return "gated_delta_rule" if self is Kind.DELTA_RULE else "causal_conv1d"


_KINDS = {
    "causal_conv1d_fn": Kind.CONVOLUTION,
    "causal_conv1d_update": Kind.CONVOLUTION_UPDATE,
    "chunk_gated_delta_rule": Kind.DELTA_RULE,
    "fused_recurrent_gated_delta_rule": Kind.DELTA_RULE,
}
_OPTIONAL = {Kind.CONVOLUTION: "dilation", Kind.DELTA_RULE: "chunk_size"}


class Declared(NamedTuple):
    kind: Kind
    function: Any  # what runs where no library is installed
    parameters: tuple[str, ...]
    defaults: dict[str, Any]

    def bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments by name."""
        return {**self.defaults, **dict(zip(self.parameters, args, strict=False)), **kwargs}


def declared(value: Any) -> Declared | None:
    """What a global is declared to be, unless someone has wrapped it."""
    wrapper = written_function(value)
    if not (origin(wrapper) and wrapper.__globals__.get("__name__") == _DECLARING and hasattr(wrapper, "__wrapped__")):
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    kind = _KINDS.get(cells["func_name"].cell_contents) if "func_name" in cells else None
    if kind is None or (isinstance(value, nn.Module) and not unobserved(value)):
        return None
    code, defaults = (function := wrapper.__wrapped__).__code__, function.__defaults__ or ()
    names = code.co_varnames[: code.co_argcount]
    return Declared(kind, function, names, dict(zip(names[::-1], defaults[::-1], strict=False)))


_checked: dict[Any, tuple[tuple[Assumption, ...], str]] = {}


def check(kernel: Declared) -> tuple[Assumption, ...] | str:
    """The globals on which it rests that our op does the function's work; or why it does not."""
    function = kernel.function
    if function not in _checked or changed(_checked[function][0]):
        try:
            _checked[function] = _globals_of(function), _why_not_parameters(kernel) or _why_not_values(kernel)
        except Exception as error:  # anyone's code, and perhaps under a mode that gives no values
            return f"it cannot be tried ({type(error).__name__}: {error})"
    assumptions, why = _checked[function]
    return why or assumptions


def _globals_of(function: Any, above: tuple[Any, ...] = ()) -> tuple[Assumption, ...]:
    own = snapshot_of(function, globals_read(function.__code__) & function.__globals__.keys())
    helpers = [
        each.value
        for each in own
        if type(each.value) is types.FunctionType and each.value.__globals__ is function.__globals__
    ]
    return sum((_globals_of(each, (*above, function)) for each in helpers if each not in above), own)


def _why_not_parameters(kernel: Declared) -> str:
    code = kernel.function.__code__
    others = set(inspect.signature(kernel.function).parameters) - set(kernel.parameters)
    read = {name for each in instructions_of(code) if each.opname.startswith("LOAD_") for name in _names(each.argval)}
    known = set(kernel.parameters) - {_OPTIONAL.get(kernel.kind)} == set(kernel.kind.value)
    return "" if known and others.isdisjoint(read) else "it takes other arguments"


def _names(value: Any) -> list[str]:
    return [each for each in (value if type(value) is tuple else (value,)) if type(each) is str]


def _why_not_values(kernel: Declared) -> str:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        """Over four orders of magnitude, so that a clamp or another epsilon shows."""
        options: Any = {"generator": generator, "dtype": torch.float32, "device": "cpu"}
        return torch.randn(shape, **options) * 10 ** (4 * torch.rand((*shape[:-1], 1), **options) - 3)

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        scope.setting(torch.backends.mkldnn, "enabled", False),  # type: ignore[arg-type]  # it may round to 16 bits
    ):
        for given in _probes(kernel, random):
            theirs, ours = (_outcome(each, given) for each in (kernel.function, _DEFINITIONS[kernel.kind]))
            if len(theirs) != len(ours) or not all(map(_agree, theirs, ours)):
                return "it computes something else"
    return ""


def _probes(kernel: Declared, random: Callable[..., Tensor]) -> list[dict[str, Any]]:
    if kernel.kind is Kind.DELTA_RULE:
        given: list[dict[str, Any]] = []
        for tokens, whole in ((67, True), (3, False)):  # more than a chunk
            query, key, value = random(2, tokens, 2, 4), random(2, tokens, 2, 4), random(2, tokens, 2, 3)
            g, beta, state = -random(2, tokens, 2).abs() / 4, 2 * random(2, tokens, 2).sigmoid(), random(2, 2, 4, 3)
            values = query, key, value, g, beta, state if whole else None, whole, whole
            given.append(dict(zip(kernel.kind.value, values, strict=True)))
        return given
    given = [
        {"hidden_states": random(2, 24, tokens), "weight": random(24, 4), "bias": bias, "activation": activation}
        for tokens, bias, activation in ((9, random(24), "silu"), (2, None, "swish"), (1, None, None))
    ]
    if kernel.kind is Kind.CONVOLUTION_UPDATE:
        return [each | {"conv_state": random(2, 24, 4)} for each in given]
    return given + [given[0] | {"dilation": 2}] * ("dilation" in kernel.parameters)


def _outcome(function: Any, given: dict[str, Any]) -> list[Tensor]:
    """The results, the arguments afterwards, and their gradients."""
    leaves = {name: x.clone().requires_grad_() for name, x in given.items() if isinstance(x, Tensor)}
    copies = {name: x.clone() for name, x in leaves.items()}
    result = function(**given | copies)
    results = [x for x in (result if type(result) is tuple else (result,)) if x is not None]
    total = sum((x * torch.arange(x.numel(), device="cpu").view(x.shape).cos()).sum() for x in results)
    gradients = torch.autograd.grad(total, list(leaves.values()), materialize_grads=True)  # type: ignore[arg-type]
    return [*results, *copies.values(), *gradients]


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and bool((theirs - ours).norm() <= 1e-4 * ours.norm())


def _convolution(
    hidden_states: Tensor, weight: Tensor, bias: Any, activation: Any, dilation: int = 1, **options: Any
) -> Tensor:
    spread = weight.new_zeros(len(weight), (weight.shape[1] - 1) * dilation + 1)
    spread[:, ::dilation] = weight
    result: Any = causal_conv1d(hidden_states.mT, spread, bias, activation=activation and "silu", **options)
    return result.mT


def _update(hidden_states: Tensor, conv_state: Tensor, **others: Any) -> Tensor:
    joined = torch.cat((conv_state, hidden_states), 2)
    conv_state.copy_(joined[:, :, hidden_states.shape[2] :])
    return _convolution(joined, **others)[:, :, conv_state.shape[2] :]


def _delta_rule(query: Tensor, key: Tensor, value: Tensor, **others: Any) -> Any:
    options = {"return_state": others.pop("output_final_state"), "normalize_qk": others.pop("use_qk_l2norm_in_kernel")}
    return gated_delta_rule(query, key, value, **others, **options)


_DEFINITIONS: dict[Kind, Callable[..., Any]] = {
    Kind.CONVOLUTION: _convolution,
    Kind.CONVOLUTION_UPDATE: _update,
    Kind.DELTA_RULE: _delta_rule,
}
