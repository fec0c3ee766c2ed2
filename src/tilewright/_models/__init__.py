"""`patch` and `unpatch`."""

from collections.abc import Iterable

from torch import nn

from tilewright._models import coverage, float8, late_adapters, small_batches, swapping
from tilewright._models.callers import logits_reader
from tilewright._models.families import role_of
from tilewright._models.generation import stepper
from tilewright._models.projections import reading_inside
from tilewright._models.report import PatchReport, check_model
from tilewright._models.swapping import Settings
from tilewright._runtime import checks
from tilewright._runtime.registry import OPS


def patch(
    model: nn.Module,
    *,
    logits: str = "auto",
    skip: Iterable[str] | str = (),
    padding: str = "auto",
    precision: str | None = None,
) -> PatchReport:
    """Run `model` on Tilewright's kernels: in place, this instance only. Print the result to see what changed.

    Parameters, their names and their tying are untouched. With `logits="auto"`, a language model in training mode
    that is given labels returns `logits=None`; `"keep"` always returns them, and `skip_logits=` overrides one call.
    `skip` names ops to leave alone, such as "rope"; or "lora" for PEFT's adapters, or "generate" for the fused decoding
    step. With `padding="auto"`, a call that returns no logits leaves out the masked tokens that predict no label;
    `"drop"` leaves out masked tokens in every uncached call, and their hidden states are zeros; `"keep"` never does.
    `precision="float8"` runs the layers' large products in float8, forward and backward; parameters keep their dtypes.
    Patching again replaces the options.
    """
    check_model("patch", model)
    checks.one_of("patch", "logits", logits, ("auto", "keep"))
    checks.one_of("patch", "padding", padding, ("auto", "drop", "keep"))
    checks.one_of("patch", "precision", precision, (None, "float8"))
    if not isinstance(skip, Iterable):
        raise TypeError(f"patch: skip must be a list of op names; got {checks.describe(skip)}")
    skipped = [skip] if isinstance(skip, str) else list(skip)
    skippable = sorted(["lora", "graphs", "generate", *(op.name for op in OPS.values() if not op.internal)])
    for name in skipped:
        checks.one_of("patch", "each name in skip", name, skippable)
    if "lora_linear" in skipped:  # the report's name for the adapters
        skipped.append("lora")
    for module in model.modules():
        swapping.drop_leftover_forward(module)
    reader = logits_reader(model)
    settings = Settings(frozenset(skipped), logits == "keep" or bool(reader), padding=padding, precision=precision)
    in_float8 = float8.choose(model, settings, role_of) if precision else {}

    # Everything that can fail comes before the first change to what the model runs.
    report, changes = PatchReport(notes=[f"The logits are kept, since {reader} reads them."] if reader else []), []
    for path, module in model.named_modules():
        role = role_of(module)
        if isinstance(role, str):
            report._leave(path, module, role)
        elif role is not None:
            own = in_float8.get(module, settings)
            if obstacle := role.obstacle(module, own):
                report._leave(path, module, obstacle)
            else:
                changes.append((module, patched := swapping.patched_class(module, role), own))
                if swapping.is_suspended(patched):
                    report._leave(path, module, "its class's forward is wrapped; ours runs once the wrapper is removed")
                else:
                    report._replace(path, module, role.describe(module, own), role.note(module, own))
    if precision and not any("float8_" in description for description in report.replaced.values()):
        why = "no layer that we can serve is large enough to gain from it"
        why = "the layers that are large enough are left to other code, as listed above" if in_float8 else why
        report.notes.append(f"Nothing runs in float8: {why}.")

    unpatch(model)
    for module, patched, own in changes:
        swapping.swap_in(module, patched, own)
    for module in filter(reading_inside, model.modules()):
        late_adapters.expect(module, settings)
    coverage.add_notes(report, model, settings)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo `patch`. Hooks and wrappers that other libraries added stay in place."""
    check_model("unpatch", model)
    for module in model.modules():
        swapping.drop_leftover_forward(module)
        float8.forget(module)
        swapping.swap_out(module)
        late_adapters.forget(module)
        small_batches.forget(module)
        stepper.forget(module)
