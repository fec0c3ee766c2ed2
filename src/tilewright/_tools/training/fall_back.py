"""Whether our contender's step ran on our kernels. `explain` costs host time, so it watches an uncounted step."""

from typing import TYPE_CHECKING

from tilewright._runtime.scope import Explanation

if TYPE_CHECKING:
    from tilewright._tools.training.jobs import Job


def promised_by(job: "Job") -> dict[str, tuple[str, ...]]:
    """What a language model's job says is ours, each with parts of the names of the ops that would show it."""
    promised = {"norm": ("norm",), "loss": ("_cross_entropy", "linear_logprobs")}
    promised |= {"adapter": ("lora",)} if job.lora else {}
    promised |= {"float8 product": ("float8",)} if job.float8 else {}
    return promised | ({"packed product": ("quantized_linear",)} if job.nf4 else {})


def fall_back(seen: Explanation, promised: dict[str, tuple[str, ...]]) -> str | None:
    """What did not run on our kernels, and why."""
    ours = {call.op for call in seen.calls if call.backend != "reference" and not call.part}
    plain = {call.op: call.reason for call in seen.calls if call.backend == "reference"}
    absent = [what for what, parts in promised.items() if not any(part in op for op in ours for part in parts)]
    faults = [f"{op} ran on the reference: {why}" for op, why in plain.items()]
    faults += [f"no {what} ran on our kernels" for what in absent]
    return "; ".join([*faults, *seen.notes]) if faults else None
