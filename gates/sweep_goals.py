"""What a sweep must show."""

from sweep_type import ABSENT, MOST, YES, Outcome
from zoo import Kind

FEWEST = {Kind.LANGUAGE: 80, Kind.IMAGE_TEXT: 30}
# The keys of MODEL_TYPE_TO_APPLY_LIGER_FN in Liger 0.8.7.
LIGER = frozenset(
    """
    deepseek_v2 deepseek_v3 deepseek_v4 exaone4 falcon_h1 gemma gemma2 gemma3 gemma3_text gemma4 gemma4_text glm4
    glm4v glm4v_moe gpt_oss granite hunyuan_v1_dense hunyuan_v1_moe internvl llama llama4 llama4_text llava ministral
    mistral mixtral mllama mllama_text_model muse_glimmer nemotron olmo2 olmo3 paligemma phi3 pixtral qwen2 qwen2_5_vl
    qwen2_5_vl_text qwen2_vl qwen2_vl_text qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe
    qwen3_next qwen3_vl qwen3_vl_moe qwen3_vl_moe_text qwen3_vl_text smollm3 smolvlm
    """.split()  # noqa: SIM905
)

Sweep = dict[str, Outcome]


def has_layers(outcome: Outcome) -> bool:
    return outcome.got.get("norms") in (YES, MOST) and outcome.got["MLP"] in (YES, ABSENT)


def has_all_three(outcome: Outcome) -> bool:
    return has_layers(outcome) and outcome.got["attention"] == outcome.got["loss"] == YES


def short_of_liger(sweep: Sweep) -> list[str]:
    """A part without a head has no loss to get."""
    liger = {name: outcome for name, outcome in sweep.items() if name in LIGER}
    return [name for name, each in liger.items() if not (has_layers(each) and each.got["loss"] in (YES, ABSENT))]


def failures(sweep: Sweep, whole: bool) -> list[str]:
    """The counts are judged only for a `whole` sweep."""
    found = [f"{name}: {fault}" for name, outcome in sweep.items() for fault in outcome.faults]
    if short := short_of_liger(sweep) + sorted(LIGER - sweep.keys()) * whole:
        found.append(f"of Liger's types, these lack our layers or loss: {', '.join(short)}")
    for kind, fewest in FEWEST.items():
        count = sum(has_all_three(outcome) for outcome in sweep.values() if outcome.kind == kind)
        if whole and count < fewest:
            found.append(f"{count} {kind.value} types get layers, attention and loss, and {fewest} must")
    return found
