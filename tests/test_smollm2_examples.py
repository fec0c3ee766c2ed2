"""The examples that serve, quantize and fine-tune the real SmolLM2."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
from tilewright._kernels.formats import NAMES

transformers = pytest.importorskip("transformers")


def example(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "examples" / name)))


@pytest.fixture(scope="module")
def smollm2():
    name = example("serve_paged.py").MODEL
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")


def test_paged_serving_gives_transformers_greedy_tokens(smollm2, native):
    serve, model, tokenizer = example("serve_paged.py"), smollm2[0].to(native.device), smollm2[1]
    prompts, end = [serve.encode(tokenizer, prompt) for prompt in serve.PROMPTS], tokenizer.eos_token_id
    seen = tw.explain(serve.generate, model, prompts, 14, end)
    assert seen.backend == native.backend

    padded = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(native.device)
    rows = model.generate(**padded, max_new_tokens=14, do_sample=False)[:, padded.input_ids.shape[1] :].tolist()
    assert seen.result == [row[: row.index(end) + 1] if end in row else row for row in rows]
    assert min(map(len, seen.result)) < max(map(len, seen.result)) == 14  # one request ended before the others


def test_quantized_weights_are_smaller_and_still_work(smollm2, native):
    weights, dense = example("quantize_weights.py"), copy.deepcopy(smollm2[0]).to(native.device, torch.bfloat16)
    tokens = torch.tensor([smollm2[1].encode(weights.TEXT)[:48]], device=native.device)
    int8, int4 = weights.packed_copy(dense, "int8"), weights.packed_copy(dense, "int4", group_size=32)
    loss, seen = weights.loss(dense, tokens), tw.explain(weights.loss, int4, tokens)
    assert 0 < abs(weights.loss(int8, tokens) - loss) < 0.1
    assert loss < seen.result < loss + 0.6
    assert {call.op for call in seen.calls} & {"dequantize", "quantized_linear"} == {"quantized_linear"}
    saved = [weights.size(dense) - weights.size(model) for model in (int4, int8)]
    assert saved[0] / saved[1] == pytest.approx((16 - 4.5) / (16 - 8), rel=0.01)
    del int4.model.layers[2:]  # for time
    timed = tw.explain(weights.rates, int4, tokens[:, :4], 2)
    assert ("quantized_linear", native.backend) in {(call.op, call.backend) for call in timed.calls}
    assert set(weights.FORMATS) == set(NAMES)


def test_a_lora_fine_tune_learns_what_stock_does(smollm2, native):
    trl, (model, tokenizer) = pytest.importorskip("trl"), smollm2
    chat, model = example("lora_chat.py"), copy.deepcopy(model)
    del model.model.layers[3:]  # for time
    stock, patched = (chat.with_adapters(copy.deepcopy(model).to(native.device)) for _ in range(2))
    tw.patch(patched)
    expected = chat.fine_tune(stock, tokenizer, steps=2, rows=2, kind=trl.SFTTrainer)
    seen = tw.explain(chat.fine_tune, patched, tokenizer, steps=2, rows=2)
    assert ("attention_varlen", native.backend) in {(call.op, call.backend) for call in seen.calls}
    assert seen.result == pytest.approx(expected, rel=1e-3)
    # Adam gives even a gradient that is all rounding a full step, so single weights may differ.
    ours, theirs = (
        torch.cat([p.flatten() for n, p in m.named_parameters() if "lora_B" in n]) for m in (patched, stock)
    )
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
