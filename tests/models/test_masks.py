"""Reading the pattern of a dense attention mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import assert_close_to, batch, loss_and_gradients, ops_called, twins

from tilewright._models import masks


def dense(pattern, batch_size, length):
    """The mask that an exact pattern stands for, or the most that another allows."""
    position = torch.arange(length)
    distance = position[:, None] - position
    left, right = pattern.window or (length, length)
    mask = ((distance >= (0 if pattern.causal else -right)) & (distance <= left)).expand(batch_size, length, length)
    if pattern.keys is not None:
        mask = mask & pattern.keys[:, 0]
    if pattern.boundaries is not None:
        assert pattern.boundaries[0] == 0
        assert pattern.longest == pattern.boundaries.diff().max()
        owner = torch.bucketize(torch.arange(batch_size * length), pattern.boundaries, right=True).view(-1, length)
        assert (owner[1:, 0] != owner[:-1, -1]).all()
        mask = mask & (owner[:, :, None] == owner[:, None, :])
    if (spans := pattern.spans) is not None:
        every = torch.arange(batch_size * length)
        queries, keys = (torch.bucketize(every, each, right=True).view(-1, length) for each in spans[:2])
        assert torch.equal(queries[:, :, None] == keys[:, None, :], mask)
        assert (spans.max_seqlen_q, spans.max_seqlen_k) == tuple(each.diff().max() for each in spans[:2])
    return mask


@settings(max_examples=500)
@given(
    st.integers(0, 2**32),
    st.sampled_from([0, 1, 3, 6, 7, 7, 7]),
    st.sampled_from([0, 0, 2, 7, 7]),
    st.sets(st.sampled_from(["pad", "ends", "pack", "flip", "share", "additive", "by keys"])),
)
def test_a_pattern_never_differs_from_its_mask(seed, left, right, features):
    torch.manual_seed(seed)
    mask = torch.ones(3, 8, 8, dtype=torch.bool).tril(right).triu(-left)
    if "pad" in features:
        mask &= torch.rand(3, 1, 8) < 0.7
    if "ends" in features:
        mask &= (torch.arange(8) >= torch.randint(3, (3, 1, 1))) & (torch.arange(8) < torch.randint(2, 9, (3, 1, 1)))
    if "pack" in features:
        owner = (torch.rand(3, 8) < 0.3).cumsum(1)
        mask &= owner[:, :, None] == owner[:, None, :]
    if "flip" in features:
        mask.view(-1)[torch.randint(mask.numel(), ())] ^= True
    if "share" in features:
        mask = mask[:1].expand(3, -1, -1)
    given_mask = torch.where(mask, 0.0, torch.finfo().min) if "additive" in features else mask
    pattern = masks._read_any(given_mask, 8, True, "by keys" in features)
    # A sequence's start is the token that sees none before it, which padding or a window with no left side hides.
    irregular = "flip" in features or ("pack" in features and bool(features & {"pad", "ends"} or left == 0 < right))
    if pattern is None:
        assert irregular
        assert mask.triu(1).any()
    else:
        assert torch.equal(dense(pattern, 3, 8) & (pattern.exact | mask), mask)
        assert pattern.exact or irregular
        assert mask.float().mean() <= pattern.share + 1e-6
        assert pattern.blind == (not mask.any(2).all())


def test_a_bias_has_no_pattern():
    mask = torch.zeros(1, 8, 8)
    assert masks._read_any(mask, 8, True, True).exact
    mask[0, 3, 5] = -1e4
    assert masks._read_any(mask, 8, True, True) is None


@pytest.mark.parametrize("layout", ["plain", "left padding", "right padding", "packed", "with holes"])
def test_long_batches_with_windowed_and_full_layers(native, layout):
    length = masks.SHORTEST + 3
    stock, patched = twins("qwen2", native.device, sliding_window=70, patch={"padding": "keep"})
    inputs = batch(native.device, (2, length)) | {"use_cache": False}
    if layout == "packed":
        positions = [[*range(100), *range(length - 100)], [0, *range(length - 9), *range(8)]]
        inputs["position_ids"] = torch.tensor(positions, device=native.device)
    elif layout == "with holes":
        inputs["attention_mask"] = (torch.rand(2, 1, length, length, device=native.device) < 0.9).tril()
    elif layout != "plain":
        inputs["attention_mask"] = torch.ones_like(inputs["labels"])
        inputs["attention_mask"][1, slice(90) if layout == "left padding" else slice(-90, None)] = 0
    if layout == "left padding":  # what a token that sees nothing gets differs between PyTorch's own kernels
        inputs["labels"][1, :91] = -100
    assert ("attention_varlen" in ops_called(patched, **inputs)) == (layout == "packed")
    assert_close_to(loss_and_gradients(patched, inputs), loss_and_gradients(stock, inputs), 5e-5)


def test_a_mask_is_read_once_a_pass_and_again_in_the_next(monkeypatch):
    (stock, patched), ids = twins(), batch(shape=(1, masks.SHORTEST))["input_ids"]
    reads = []
    monkeypatch.setattr(masks, "_read", lambda mask, read=masks._read: reads.append(1) or read(mask))
    with torch.inference_mode():
        mask = torch.ones(1, 1, masks.SHORTEST, masks.SHORTEST, dtype=torch.bool).tril()
        for passes in (1, 2):
            ours, theirs = (model(ids, attention_mask=mask).logits for model in (patched, stock))
            assert_close_to({"logits": ours}, {"logits": theirs})
            assert len(reads) == passes
            mask.triu_(-5)
