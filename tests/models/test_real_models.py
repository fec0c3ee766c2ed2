"""Trained models, whose activations are far from a random model's, against stock."""

import copy

import numpy as np
import pytest
import torch
from sweep_type import errors, infer, train

import tilewright as tw

transformers = pytest.importorskip("transformers")


def load(name, model_class, reader_class, device):
    """A stock model without dropout, its patched twin, and what reads its inputs."""
    try:
        stock, reader = model_class.from_pretrained(name, dtype=torch.float32), reader_class.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be had: {error}")
    for module in stock.to(device).modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    tw.patch(patched := copy.deepcopy(stock))
    return stock, patched, reader


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def compare(step, inputs, stock, patched, native):
    """Asserts that `step` gives stock's values, and returns how often each op ran on our kernels."""
    seen = tw.explain(step, inputs, patched)
    found = errors(seen.result, step(inputs, stock))
    assert {name: error for name, error in found.items() if not error < 1e-3} == {}
    routed = ("attention", "vendor", "cuda")  # an NVIDIA GPU keeps encoders on PyTorch's kernel
    calls = [call for call in seen.calls if not call.part]
    ops = [
        call.op for call in calls if call.backend == native.backend or (call.op, call.backend, native.device) == routed
    ]
    return lambda *names: sum(map(ops.count, names))


def test_smolvlm_describes_an_image_as_stock_does(native):
    classes = transformers.AutoModelForImageTextToText, transformers.AutoTokenizer
    stock, patched, tokenizer = load("HuggingFaceTB/SmolVLM-256M-Instruct", *classes, native.device)
    # Its processor may need torchvision. This is what that gives for a red circle on white, at half size for time.
    across = torch.linspace(-1, 1, 256)
    pixels = torch.ones(1, 1, 3, 256, 256)
    pixels[0, 0, 1:, across**2 + across[:, None] ** 2 < 0.45] = -1
    image = f"<fake_token_around_image><global-img>{16 * '<image>'}<fake_token_around_image>"
    text = f"<|im_start|>User:{image}What color is the circle?<end_of_utterance>\nAssistant:"
    prompt = tokenizer(text, return_tensors="pt").to(native.device)
    prompt["pixel_values"] = pixels.to(native.device)

    greedy = {"max_new_tokens": 8, "do_sample": False}
    tokens, seen = stock.generate(**prompt, **greedy), tw.explain(patched.generate, **prompt, **greedy)
    assert torch.equal(seen.result, tokens)
    assert "red" in tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :]).lower()

    labels = tokens.masked_fill(tokens == stock.config.image_token_id, -100)
    ran = compare(
        train, {"input_ids": tokens, "labels": labels, "pixel_values": prompt.pixel_values}, stock, patched, native
    )
    assert ran("attention", "attention_varlen") == 12 + 30  # the tower's layers, and the language model's
    assert [ran("layer_norm"), ran("rms_norm", "add_rms_norm")] == [25, 61]
    assert [ran("rope"), ran("silu_and_mul"), ran("linear_cross_entropy")] == [30, 30, 1]


def test_bert_fills_masks_as_stock_does(native):
    classes = transformers.AutoModelForMaskedLM, transformers.AutoTokenizer
    stock, patched, tokenizer = load("google-bert/bert-base-uncased", *classes, native.device)
    texts = ["The capital of France is [MASK].", "A week has seven days, and a year has twelve [MASK], as all know."]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt").to(native.device))
    masked = inputs["input_ids"] == tokenizer.mask_token_id
    compare(infer, inputs, stock, patched, native)
    answers = patched(**inputs).logits[masked].argmax(-1)
    assert torch.equal(answers, stock(**inputs).logits[masked].argmax(-1))
    assert tokenizer.decode(answers[0]) == "paris"

    labels = torch.full_like(inputs["input_ids"], -100).masked_scatter(masked, answers)
    ran = compare(train, inputs | {"labels": labels}, stock, patched, native)
    assert [ran("attention", "attention_varlen"), ran("layer_norm")] == [12, 26]


def test_whisper_hears_what_stock_does(native):
    classes = transformers.WhisperForConditionalGeneration, transformers.AutoProcessor
    stock, patched, processor = load("openai/whisper-tiny", *classes, native.device)
    seconds = np.arange(3 * 16000) / 16000
    siren = 0.3 * np.sin(2 * np.pi * 700 * seconds + 150 * np.sin(4 * np.pi * seconds))
    heard = dict(processor(siren, sampling_rate=16000, return_tensors="pt").to(native.device))

    greedy = {"max_new_tokens": 8, "language": "en"}
    assert torch.equal(patched.generate(**heard, **greedy), stock.generate(**heard, **greedy))
    labels = processor.tokenizer(" A siren wails.", return_tensors="pt").input_ids[:, 1:].to(native.device)
    compare(infer, heard | {"labels": labels}, stock, patched, native)
    ran = compare(train, heard | {"labels": labels}, stock, patched, native)
    assert ran("attention", "attention_varlen") == 4 + 2 * 4  # the decoder's layers also attend to the encoder
    assert [ran("layer_norm"), ran("linear_cross_entropy")] == [22, 1]
