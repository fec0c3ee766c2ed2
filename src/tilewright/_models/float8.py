"""Which products run in float8 under `precision="float8"`, and what the report says of them."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tilewright._fused.float8 import Float8
from tilewright._fused.linear import project
from tilewright._fused.projection import Dense, LoRA, base_of
from tilewright._kernels.float8 import TILE, has_units, weights
from tilewright._models.fallback import or_stock
from tilewright._models.head_lookup import head_of
from tilewright._models.lora import is_lora
from tilewright._models.swapping import Forward, Role, Settings, change_settings, settings_of
from tilewright._ops.float8_linear import float8_linear
from tilewright._runtime import scope
from tilewright._runtime.checks import KERNEL_DTYPES
from tilewright._runtime.layout import product_dtype
from tilewright._runtime.registry import PLAIN_TYPES
from tilewright._runtime.torch_internals import children_of, is_managed_by_fsdp

# Below these, rounding the operands takes an H100 longer than the products save.
FEWEST_ROWS, FEWEST_ROWS_AN_EXPERT = 1024, 1024
LEAST_HARMONIC_MEAN = 768  # of a weight's two sizes
# Below this many multiply-adds in a model's average product, an H100 waits for the host, which float8 makes slower.
# A base under adapters needs twice as many: it has one product fewer, and they have launches of their own.
LEAST_WORK = 6e10
# A head's or a router's errors go straight into a choice, and adapters are too narrow to gain.
_EXACT = frozenset(("lm_head", "score", "classifier", "gate", "router", "lora_A", "lora_B"))


def choose(model: nn.Module, settings: Settings, role_of: Callable[[nn.Module], Any]) -> dict[nn.Module, Settings]:
    """The modules whose own products are to run in float8, with their settings."""
    exact, chosen = set(_exact_modules(model)), {}
    for module in model.modules():
        shapes = role.float8_shapes(module) if isinstance(role := role_of(module), Role) else []
        if shapes and module not in exact and all(_is_large(*shape[-2:]) for shape in shapes):
            chosen[module] = shapes
    sizes = [math.prod(shape) for shapes in chosen.values() for shape in shapes if len(shape) == 2]
    work = LEAST_WORK * (2 if any(map(is_lora, model.modules())) else 1)
    rows = math.ceil(work / statistics.fmean(sizes) / TILE) * TILE if sizes else 0
    return dict.fromkeys(chosen, dataclasses.replace(settings, float8_rows=max(rows, FEWEST_ROWS)))


def match_thresholds(reference: nn.Module, model: nn.Module) -> None:
    """So that the two round alike in calls of any size, although only one may have adapters."""
    if rows := max(map(_rows_for, model.modules())):
        for module in filter(_rows_for, reference.modules()):
            change_settings(module, float8_rows=rows)


def _is_large(outputs: int, inputs: int) -> bool:
    return 2 * outputs * inputs >= LEAST_HARMONIC_MEAN * (outputs + inputs) > 0


def _exact_modules(model: nn.Module) -> Iterator[nn.Module]:
    """Those that keep their precision whatever their size."""
    tables = {each for module in model.modules() if isinstance(module, nn.Embedding) for each in module.parameters()}
    for path, module in model.named_modules(remove_duplicate=False):
        if not (_EXACT.isdisjoint(path.split(".")) and tables.isdisjoint(module.parameters(recurse=False))):
            yield module
        if isinstance(module, nn.MultiheadAttention) or type(module).__name__ == "LinearCrossEntropyLoss":
            yield from module.children()  # whose weights it reads, and which it never calls
        if hasattr(type(module), "get_output_embeddings") and isinstance(head := head_of(module), nn.Module):
            yield from head.modules()


def _rows_for(module: Any) -> int:
    """0 unless it was chosen."""
    settings = settings_of(module)
    return 0 if settings is None else settings.float8_rows


def _fewest(rows: int, beside: Tensor) -> int:
    """A CPU never waits for launches."""
    return FEWEST_ROWS if beside.is_cpu else rows


def _has_enough(rows: int, fewest: int) -> bool:
    if rows < fewest:
        scope.note(f"products of fewer than {fewest:,} rows would not gain from float8, and kept their dtype")
    return rows >= fewest


def suits_experts(module: Any, ids: Tensor, experts: int) -> bool:
    return bool(_rows_for(module)) and _has_enough(ids.numel() // max(1, experts), FEWEST_ROWS_AN_EXPERT)


def keeps_copies(module: nn.Module) -> bool:
    """Not of a weight that is only gathered for a while, nor in memory that a compiled graph manages."""
    return not (is_managed_by_fsdp(module) or torch.compiler.is_compiling())


def in_float8(layer: Any, projection: Any, x: Tensor) -> Any:
    """The layer's projection, for a call with as many rows as `x`."""
    layer = children_of(layer).get("base_layer", layer)
    rows = _rows_for(layer)
    if not (rows and x.ndim and x.shape[-1] and _has_enough(x.numel() // x.shape[-1], _fewest(rows, x))):
        return projection
    base: Any = Float8(base_of(projection), keeps_copies(layer))
    return projection._replace(base=base) if type(projection) is LoRA else base


def call_in_float8(layer: Any, base: Any, x: Any, stock: Forward) -> Tensor | None:
    """The result of a linear layer that is called, and not bypassed. None if it does not run in float8."""
    if not (isinstance(x, Tensor) and x.dtype in KERNEL_DTYPES and x.layout is torch.strided and not x.is_nested):
        return None
    if type(projection := in_float8(layer, base, x)) is not Float8:
        return None
    if type(base) is not Dense:
        result = project(x, projection)
    elif type(base.weight) in PLAIN_TYPES and _multiplies(x, base.weight):
        return or_stock(lambda x: float8_linear(x, *base, projection.keep), lambda x: stock(layer, x), x)
    else:
        result = None
    if result is None:
        scope.note("a layer did not run in float8: its weight is no plain tensor, or is packed in a traced call")
    return result


def _multiplies(x: Tensor, weight: Tensor) -> bool:
    """Whether stock code would."""
    return weight.dtype in KERNEL_DTYPES and product_dtype(weight) is product_dtype(x)


def note_on(weight: Tensor, settings: Settings) -> str:
    calls = f"Calls of {_fewest(settings.float8_rows, weight):,} tokens or more run in float8, forward and backward."
    return f"{calls} Heads, routers, adapters and narrow layers keep their dtype.{_warning_for(weight)}"


def note_on_experts(weight: Tensor) -> str:
    return (
        f"Experts run in float8 in calls that average {FEWEST_ROWS_AN_EXPERT:,} tokens for each.{_warning_for(weight)}"
    )


def _warning_for(weight: Tensor) -> str:
    if weight.is_meta or has_units(weight):
        return ""
    return " This device has no float8 units, so nothing is gained: it computes the same values more slowly."


def forget(module: nn.Module) -> None:
    """Frees the rounded copies of its own weights."""
    if _rows_for(module):
        for parameter in module.parameters(recurse=False):
            if type(parameter) in PLAIN_TYPES and parameter.layout is torch.strided:
                weights.forget(parameter)
