"""FlashInfer's prefill and decode, against its documented formulas in float64."""

import functools
import math
from itertools import accumulate

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import tilewright as tw
from tilewright.compat import flashinfer

HEADS, KV_HEADS, SIZE, PAGE = 6, 2, 64, 4
SLOPES = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]

VARIANTS = {
    "plain": {},
    "window and cap": {"window_left": 3, "logits_soft_cap": 2.0, "sm_scale": 0.3},
    "rope": {"pos_encoding_mode": "ROPE_LLAMA", "rope_theta": 500.0, "rope_scale": 2.0},
    "alibi": {"pos_encoding_mode": "ALIBI", "logits_soft_cap": 0.0},
}


def exact(
    q,
    k,
    v,
    mask=None,
    causal=False,
    pos_encoding_mode="NONE",
    sm_scale=SIZE**-0.5,
    window_left=-1,
    logits_soft_cap=0.0,
    rope_theta=1e4,
    rope_scale=1.0,
):
    """One request's output and base-2 LSE."""
    q, k, v = (x.cpu().double().repeat_interleave(HEADS // x.shape[1], 1) for x in (q, k, v))
    i, j, ahead = torch.arange(len(q))[:, None], torch.arange(len(k)), len(k) - len(q)
    if pos_encoding_mode == "ROPE_LLAMA":
        rates = rope_theta ** (torch.arange(SIZE // 2).double() * -2 / SIZE) / rope_scale
        q, k = (
            torch.complex(*x.chunk(2, -1)) * torch.exp(1j * at.view(-1, 1, 1) * rates)
            for x, at in ((q, i + ahead), (k, j))
        )
    scores = torch.einsum("ihd,jhd->hij", q, k.conj()).real * sm_scale
    if logits_soft_cap:
        scores = logits_soft_cap * torch.tanh(scores / logits_soft_cap)
    if pos_encoding_mode == "ALIBI":
        scores = scores + torch.tensor(SLOPES)[:, None, None] * (j - i)
    visible = mask.cpu() if mask is not None else (j <= i + ahead) | (not causal)
    scores = scores.masked_fill(~visible | ((window_left >= 0) & (j < i + ahead - window_left)), -math.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1).T / math.log(2)


def assert_close(results, expected):
    assert [(x.dtype, x.is_contiguous()) for x in results] == [(torch.float16, True), (torch.float32, True)]
    torch.testing.assert_close([x.cpu().double() for x in results], list(expected), rtol=3e-3, atol=3e-3)


def bounds(lengths):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


class Batch:
    """Requests, both ragged and in shuffled pages whose unused rows are NaN."""

    def __init__(self, device, q_lens, kv_lens=(9, 4, 0, 14), kv_dtype=torch.float16):
        self.q_lens, self.kv_lens = q_lens, kv_lens
        self.q = torch.randn(sum(q_lens), HEADS, SIZE).half().to(device)
        kv = torch.randn(sum(kv_lens), 2, KV_HEADS, SIZE)
        page_counts = [-(-length // PAGE) for length in kv_lens]
        indices = torch.randperm(12)[: sum(page_counts)]
        cache = torch.full((12, PAGE, 2, KV_HEADS, SIZE), math.nan)
        for tokens, pages in zip(kv.split(kv_lens), indices.split(page_counts), strict=True):
            place = torch.arange(len(tokens))
            cache[pages[place // PAGE], place % PAGE] = tokens
        self.k, self.v = kv.to(kv_dtype).to(device).unbind(1)
        self.cache = cache.transpose(1, 2).contiguous().to(kv_dtype).to(device)
        last = torch.tensor([(length - 1) % PAGE + 1 if length else 0 for length in kv_lens], dtype=torch.int32)
        self.paging = (bounds(page_counts), indices.int().to(device), last, HEADS, KV_HEADS, SIZE, PAGE)
        self.workspace = torch.empty(0, device=device)

    def exact(self, masks=None, **options):
        parts = (self.q.split(self.q_lens), self.k.split(self.kv_lens), self.v.split(self.kv_lens))
        requests = zip(*parts, masks or [None] * len(self.q_lens), strict=True)
        return [torch.cat(column) for column in zip(*(exact(*request, **options) for request in requests), strict=True)]

    def prefill(self, kind, layout="NHD", **options):
        def laid_out(x):
            return x if layout == "NHD" else x.transpose(-3, -2).contiguous()

        if kind == "paged":
            wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self.workspace, layout)
            wrapper.plan(bounds(self.q_lens), *self.paging, **options)
            return wrapper.run_return_lse(self.q, laid_out(self.cache))
        if kind == "ragged":
            wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(self.workspace, layout)
            wrapper.plan(bounds(self.q_lens), bounds(self.kv_lens), HEADS, KV_HEADS, SIZE, **options)
            return wrapper.run(self.q, laid_out(self.k), laid_out(self.v), return_lse=True)
        single = flashinfer.single_prefill_with_kv_cache_return_lse
        return single(self.q, laid_out(self.k), laid_out(self.v), kv_layout=layout, **options)

    def decoder(self, layout="NHD", **options):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(self.workspace, layout, use_tensor_cores=True)
        wrapper.plan(*self.paging, **options)
        return wrapper


def prefill_batch(kind, device, **options):
    return Batch(device, [5], [9], **options) if kind == "single" else Batch(device, [5, 4, 0, 1], **options)


@pytest.mark.parametrize("kind", ["single", "paged", "ragged"])
@pytest.mark.parametrize(("causal", "layout"), [(False, "HND"), (True, "NHD")])
@pytest.mark.parametrize("variant", VARIANTS)
def test_prefill(native, kind, causal, layout, variant):
    batch, options = prefill_batch(kind, native.device), {"causal": causal, **VARIANTS[variant]}
    seen = tw.explain(batch.prefill, kind, layout, **options)
    assert seen.backend == native.backend
    assert_close(seen.result, batch.exact(**options))


@pytest.mark.parametrize("kind", ["single", "paged", "ragged"])
@pytest.mark.parametrize(("packed", "variant"), [(False, "alibi"), (True, "window and cap"), (False, "rope")])
def test_a_custom_mask_replaces_causal(native, kind, packed, variant):
    batch = prefill_batch(kind, native.device)
    masks = [torch.rand(size) < 0.6 for size in zip(batch.q_lens, batch.kv_lens, strict=True)]
    parts = [
        torch.from_numpy(np.packbits(mask.numpy(), bitorder="little")) if packed else mask.flatten() for mask in masks
    ]
    given = {"packed_custom_mask" if packed else "custom_mask": torch.cat(parts).to(native.device)}
    assert_close(
        batch.prefill(kind, causal=True, **given, **VARIANTS[variant]), batch.exact(masks, **VARIANTS[variant])
    )


@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("variant", VARIANTS)
def test_decode(native, variant, kv_dtype):
    batch, options = Batch(native.device, [1] * 4, kv_dtype=kv_dtype), VARIANTS[variant]
    expected = batch.exact(**options)
    seen = tw.explain(batch.decoder(**options).run, batch.q, batch.cache.unbind(1), return_lse=True)
    assert seen.backend == native.backend
    assert_close(seen.result, expected)
    single = flashinfer.single_decode_with_kv_cache(batch.q[0], batch.k[:9], batch.v[:9], return_lse=True, **options)
    assert_close(single, [x[0] for x in expected])


@pytest.mark.parametrize("kind", ["single", "paged", "ragged"])
@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_keys_reach_the_kernel_uncopied(native, kind, kv_dtype):
    class Copies(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and args and getattr(args[0], "dtype", None) == kv_dtype:
                assert result.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr(), func
            return result

    batch = prefill_batch(kind, native.device, kv_dtype=kv_dtype)
    with Copies():
        seen = tw.explain(batch.prefill, kind, causal=True)
    assert seen.backend == native.backend
    assert_close(seen.result, batch.exact(causal=True))


def test_float8_queries_and_a_cache_of_two_dtypes(native):
    batch = Batch(native.device, [1] * 4, kv_dtype=torch.float8_e4m3fn)
    batch.q = batch.q.to(torch.float8_e4m3fn)
    cache = batch.cache[:, 0], batch.cache[:, 1].half()
    assert_close(batch.decoder(o_data_type=torch.float16).run_return_lse(batch.q, cache), batch.exact())


@pytest.mark.parametrize(("kind", "causal"), [("single", True), ("paged", True), ("ragged", False)])
def test_alibi_is_added_to_the_capped_score(native, kind, causal):
    batch = prefill_batch(kind, native.device)
    options = {"causal": causal, "pos_encoding_mode": "ALIBI", "logits_soft_cap": 1.5}
    with pytest.warns(UserWarning, match="other results than FlashInfer's"):
        assert_close(batch.prefill(kind, **options), batch.exact(**options))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("options", "right"), [({}, 0), ({"is_causal": False}, 9), ({"window_right": 1}, 1)])
def test_several_queries_a_request(native, variant, options, right):
    batch = Batch(native.device, [3] * 3, (9, 3, 14))
    masks = [torch.ones(3, keys, dtype=torch.bool).tril(keys - 3 + right) for keys in batch.kv_lens]
    wrapper = batch.decoder(q_len_per_req=3, **options, **VARIANTS[variant])
    assert_close(wrapper.run_return_lse(batch.q, batch.cache, q_len_per_req=3), batch.exact(masks, **VARIANTS[variant]))


def test_more_queries_than_planned_do_not_pass_for_padding_in_silence():
    batch = Batch("cpu", [4] * 3, (9, 5, 14))
    with pytest.raises(ValueError, match="q_len_per_req rows, 6; got 12"):
        batch.decoder(q_len_per_req=2).run(batch.q, batch.cache)
    with pytest.warns(UserWarning, match="pass q_len_per_req to plan") as caught:
        padded = batch.decoder().run(batch.q, batch.cache)
    assert caught[0].filename == __file__
    torch.testing.assert_close(padded[:3], batch.decoder().run(batch.q[:3], batch.cache))


@pytest.mark.parametrize("kind", ["decode", "paged", "ragged"])
def test_forward_replaces_the_plans_options(native, kind):
    batch = Batch(native.device, [1] * 4 if kind == "decode" else [5, 4, 0, 1])
    wrapper, layout, operands = {
        "decode": (flashinfer.BatchDecodeWithPagedKVCacheWrapper, batch.paging, [batch.cache]),
        "paged": (flashinfer.BatchPrefillWithPagedKVCacheWrapper, (bounds(batch.q_lens), *batch.paging), [batch.cache]),
        "ragged": (
            flashinfer.BatchPrefillWithRaggedKVCacheWrapper,
            (bounds(batch.q_lens), bounds(batch.kv_lens), HEADS, KV_HEADS, SIZE),
            [batch.k, batch.v],
        ),
    }[kind]
    wrapper = wrapper(batch.workspace)
    wrapper.begin_forward(*layout, pos_encoding_mode="ROPE_LLAMA", window_left=1)
    options = VARIANTS["window and cap"] | ({} if kind == "decode" else {"causal": True})
    results = wrapper.forward_return_lse(batch.q, *operands, **options)
    assert_close(results, batch.exact(pos_encoding_mode="ROPE_LLAMA", **options))
    assert torch.equal(wrapper.forward(batch.q, *operands, **options), results[0])
    wrapper.end_forward()


def test_sinks_and_the_forms_of_the_lse(native):
    batch, sinks = Batch(native.device, [5, 4, 1, 1]), torch.linspace(-1, 3, HEADS)
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(batch.workspace)
    wrapper.plan(bounds(batch.q_lens), *batch.paging)
    values, lse = batch.exact()
    total, sinks = lse.exp2() + sinks.exp(), sinks.to(native.device)
    results = wrapper.run_return_lse(batch.q, batch.cache, sinks=sinks, lse_base="ln", lse_layout="HN")
    assert_close(results, (values * (lse.exp2() / total)[..., None], total.log().T))
    assert torch.equal(wrapper.run(batch.q, batch.cache, sinks=sinks), results[0])


def test_the_fast_plan_may_replace_a_wrappers_plan(native):
    batch = Batch(native.device, [2] * 3, (9, 3, 14))
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(batch.workspace)
    wrapper.plan = functools.partial(flashinfer.fast_decode_plan, wrapper)
    wrapper.plan(*batch.paging, q_len_per_req=2, **VARIANTS["window and cap"])
    assert_close(wrapper.run_return_lse(batch.q, batch.cache), batch.exact(causal=True, **VARIANTS["window and cap"]))


def test_scales_and_the_callers_tensors(native):
    batch = Batch(native.device, [1] * 4)
    out, lse = torch.empty_like(batch.q), torch.empty(4, HEADS, device=native.device)
    scales = {"q_scale": 0.5, "k_scale": 3.0, "v_scale": 0.25}
    cache = batch.cache.transpose(2, 3)
    with torch.autocast(native.device, torch.bfloat16):
        results = batch.decoder("HND").run(batch.q.requires_grad_(), cache, out=out, lse=lse, return_lse=True, **scales)
    assert results[0] is out and results[1] is lse
    batch.q = batch.q.detach()
    values, expected_lse = batch.exact(sm_scale=1.5 * SIZE**-0.5)
    assert_close(results, (values / 4, expected_lse))
    assert batch.decoder(o_data_type="float32").run(batch.q, batch.cache).dtype == torch.float32


@pytest.mark.parametrize("variant", ["plain", "rope"])
def test_a_captured_run_follows_later_plans(native, variant):
    first, later = Batch(native.device, [1] * 4, [1, 1, 1, 1]), Batch(native.device, [1] * 4)
    buffers = [torch.empty(size, dtype=torch.int32, device=native.device) for size in (5, 12, 4)]
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(first.workspace, *buffers)
    wrapper.plan(*first.paging, **VARIANTS[variant])
    assert_close(wrapper.run_return_lse(first.q, first.cache), first.exact(**VARIANTS[variant]))
    if native.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = wrapper.run_return_lse(later.q, later.cache)
    wrapper.plan(*later.paging, **VARIANTS[variant])
    if native.device == "cuda":
        graph.replay()
    else:
        results = wrapper.run_return_lse(later.q, later.cache)
    assert_close(results, later.exact(**VARIANTS[variant]))
    with pytest.raises(ValueError, match="batch size must stay 4; got 1"):
        wrapper.plan(*Batch(native.device, [1], [3]).paging)


def changed(paging, position, change):
    return (*paging[:position], change(paging[position]), *paging[position + 1 :])


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda indptr: indptr.flip(0), IndexError, "indptr must start at 0 or more and never fall"),
        (1, lambda indices: indices[:-1], IndexError, "page indices must number at least 8; got 7"),
        (1, lambda indices: indices - 12, IndexError, "page indices must be between"),
        (1, lambda indices: indices.float(), TypeError, "page indices must be an integer tensor"),
        (2, lambda last: last + PAGE, IndexError, "last_page_len must be between 0 and 4"),
        (4, lambda heads: 4, ValueError, "num_kv_heads must divide num_qo_heads"),
    ],
)
def test_a_bad_plan_is_refused_and_leaves_the_last_one(native, position, change, error, message):
    batch = Batch(native.device, [1] * 4)
    wrapper = batch.decoder()
    with pytest.raises(error, match=message):
        wrapper.plan(*changed(batch.paging, position, change))
    assert_close(wrapper.run_return_lse(batch.q, batch.cache), batch.exact())


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda b: b.decoder().run(b.q, b.cache, sinks=torch.ones(2)), ValueError, "sinks must have shape"),
        (lambda b: b.decoder().run(b.q, b.cache, kv_cache_sf=b.cache), ValueError, "kv_cache_sf is not supported"),
        (lambda b: b.decoder(use_token_head_sf=True), ValueError, "use_token_head_sf is not supported"),
        (lambda b: type(b.decoder())(None, batch_invariant=True), ValueError, "batch_invariant is not supported"),
        (lambda b: b.decoder().run(b.q, b.cache, q_len_per_req=2), ValueError, "q_len_per_req must be the plan's"),
        (lambda b: b.decoder().run(b.q, b.cache, 0.5), ValueError, "args is not supported"),
        (lambda b: b.decoder().run(b.q[:3], b.cache), ValueError, "q must have the planned shape"),
        (lambda b: b.decoder().run(b.q.to(torch.float8_e4m3fn), b.cache), TypeError, "q must be"),
        (lambda b: b.decoder("HND").run(b.q, b.cache), ValueError, "keys must end in the planned axes"),
        (lambda b: b.decoder().run(b.q, b.cache[:2]), IndexError, "keys must have the planned"),
        (lambda b: b.decoder().run(b.q, b.cache, out=b.q.float()), TypeError, "out must have dtype"),
        (lambda b: b.decoder("BHD"), ValueError, "kv_layout must be one of"),
        (lambda b: b.decoder(pos_encoding_mode="T5"), ValueError, "pos_encoding_mode must be one of"),
        (lambda b: b.decoder(seq_lens=torch.tensor([1, 1, 1, 1])), ValueError, "seq_lens must be what the pages hold"),
        (lambda b: b.decoder(seq_lens=[9, 4, 0, 14]), TypeError, "seq_lens must be a tensor"),
        (lambda b: b.prefill("paged", prefix_len_ptr=torch.ones(4)), ValueError, "prefix_len_ptr is not supported"),
        (lambda b: b.prefill("ragged", custom_mask=torch.ones(3).bool()), ValueError, "custom_mask must have 27"),
        (lambda b: b.prefill("single", scale_k=torch.ones(2)), ValueError, "scale_k is not supported"),
        (lambda b: flashinfer.BatchDecodeWithPagedKVCacheWrapper(None, jit_args=[]), ValueError, "jit_args is not"),
        (lambda b: flashinfer.BatchDecodeWithPagedKVCacheWrapper(None).run(b.q, b.cache), ValueError, "before run"),
    ],
)
def test_refusals_name_the_argument(use, error, message):
    with pytest.raises(error, match=message):
        use(Batch("cpu", [1] * 4))
