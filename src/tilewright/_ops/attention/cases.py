"""Sample inputs and benchmarks for attention."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention import peers
from tilewright._runtime.layout import ceil_div
from tilewright._testing.comparison import rounded_intermediates
from tilewright._testing.suite import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    HALVES,
    Arguments,
    Benchmark,
    Case,
    Inputs,
    Peer,
    Suite,
    call,
)

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

Maker = Callable[[Inputs], Arguments]


def _made(make: Inputs, options: dict[str, Any]) -> dict[str, Any]:
    return {name: value(make) if callable(value) else value for name, value in options.items()}


def dense(
    batch: int, heads: tuple[int, int], lengths: tuple[int, int], head_dim: int, v_head_dim: int = 0, **options: Any
) -> Maker:
    """`heads` and `lengths` are the queries' and the keys'. An option may be a function of the `Inputs`."""

    def arguments(make: Inputs) -> Arguments:
        q, k = (make.randn(batch, count, length, head_dim) for count, length in zip(heads, lengths, strict=True))
        return call(q, k, make.randn(*k.shape[:3], v_head_dim or head_dim), **_made(make, options))

    return arguments


def _bounds(make: Inputs, lengths: Sequence[int]) -> Tensor:
    return make.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def packed(
    lengths: Sequence[int],
    heads: tuple[int, int],
    head_dim: int,
    k_lengths: Sequence[int] | None = None,
    padding: int = 0,
    v_head_dim: int = 0,
    **options: Any,
) -> Maker:
    def arguments(make: Inputs) -> Arguments:
        keys, cu_q = k_lengths or lengths, _bounds(make, lengths)
        q = make.randn(sum(lengths) + padding, heads[0], head_dim)
        k, v = (make.randn(sum(keys) + padding, heads[1], size) for size in (head_dim, v_head_dim or head_dim))
        cu_k = _bounds(make, keys) if k_lengths else cu_q
        return call(q, k, v, cu_q, cu_k, max(lengths, default=0), max(keys, default=0), **_made(make, options))

    return arguments


def paged(
    kv_lens: Sequence[int],
    page_size: int,
    heads: tuple[int, int],
    head_dim: int,
    q_lens: Sequence[int] | None = None,
    cache: torch.dtype | None = None,
    **options: Any,
) -> Maker:
    """The pages are in a random order, and the table's unused entries are -1."""

    def arguments(make: Inputs) -> Arguments:
        entries = ceil_div(max(kv_lens, default=0), page_size)
        pages = entries * len(kv_lens)
        q = make.randn(sum(q_lens) if q_lens else len(kv_lens), heads[0], head_dim, grad=False)
        k, v = (make.randn(pages, page_size, heads[1], head_dim, dtype=cache, grad=False) for _ in "kv")
        lengths = make.tensor(kv_lens, dtype=torch.int32)
        used = torch.arange(entries, device=q.device) * page_size < lengths[:, None]
        table = make.tensor(make.noise(pages).argsort().view(used.shape).where(used, -1), dtype=torch.int32)
        chunks = {"cu_seqlens_q": _bounds(make, q_lens)} if q_lens else {}
        return call(q, k, v, table, lengths, **chunks, **_made(make, options))

    return arguments


def _float8_decode(device: Any, requests: int) -> Benchmark:
    arguments = paged((4096,) * requests, 16, (32, 8), 128, cache=_E4M3)
    return Benchmark(f"decode {requests}x4096, 32/8x128, float8", device, arguments, requests * 4096 * 2048)


def seeded(function: Callable[..., Any], q: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Every back end then draws the same seed for dropout."""
    with torch.random.fork_rng([q.device] if q.is_cuda else []):
        (torch.cuda if q.is_cuda else torch.default_generator).manual_seed(7)
        return function(q, *args, **kwargs)


def _projected(make: Inputs) -> Arguments:
    """Views of one fused projection, as a model passes them."""
    q, k, v = make.randn(1, 70, 4, 64).transpose(1, 2).split((2, 1, 1), 1)
    return call(q, k, v, is_causal=True)


def _misaligned(make: Inputs) -> Arguments:
    q, k = make.randn(1, 2, 19, 21)[..., 1:], make.randn(1, 2, 20, 33).mT
    return call(q, k, make.randn(1, 1, 33, 7).expand(1, 2, 33, 7), scale=-0.3)


def _padding_mask(batch: int, queries: int, keys: int) -> Callable[[Inputs], Tensor]:
    """Random, but the first half of the keys is hidden from the first sequence, and one query sees nothing."""

    def mask(make: Inputs) -> Tensor:
        visible = make.noise(batch, 1, queries, keys) > -1
        visible[0, ..., : keys // 2] = visible[:, :, 3] = False
        return make.tensor(visible, dtype=torch.bool)

    return mask


def _bias(*shape: int) -> Callable[[Inputs], Tensor]:
    return lambda make: make.tensor(make.noise(*shape).masked_fill_(make.noise(*shape) > 1, -math.inf))


def _position_bias(heads: int, queries: int, keys: int) -> Callable[[Inputs], Tensor]:
    """As T5 has it, with the heads last in memory."""
    return lambda make: make.randn(1, queries, keys, heads).permute(0, 3, 1, 2)


def _slopes(*shape: int, grad: bool = True) -> Callable[[Inputs], Tensor]:
    return lambda make: make.tensor(make.noise(*shape).abs() / 8, dtype=torch.float32, grad=grad)


def sinks(heads: int, dtype: torch.dtype | None = None, grad: bool = True) -> Callable[[Inputs], Tensor]:
    """Large enough to take a good share of a softmax."""
    return lambda make: make.tensor(make.noise(heads) + 3, dtype=dtype, grad=grad)


def _benchmarks(
    name: str, device: Any, arguments: Maker, pairs: int, head_dim: int, **settings: Any
) -> list[Benchmark]:
    """Forward, and with backward. `pairs` counts the visible pairs of a query and a key."""
    return [
        Benchmark(name, device, arguments, flops=4 * pairs * head_dim, **settings),
        Benchmark(f"{name} +bwd", device, arguments, flops=14 * pairs * head_dim, backward=True, **settings),
    ]


def _causal_benchmarks(device: Any, batch: int, heads: int, length: int, head_dim: int) -> list[Benchmark]:
    name, pairs = f"causal {batch}x{heads}x{length}x{head_dim}", batch * heads * length**2 // 2
    arguments = dense(batch, (heads, heads), (length, length), head_dim, is_causal=True)
    if device == "cpu":
        return _benchmarks(name, device, arguments, pairs, head_dim, backend="cpu")
    own = _benchmarks(
        f"{name} own kernel", device, arguments, pairs, head_dim, backend="triton", hot=True, **_FUSED_SDPA
    )
    return own + _benchmarks(name, device, arguments, pairs, head_dim, **_FUSED_SDPA)


_LONG = functools.partial(dense, 1, (16, 16), (4096, 4096), 128, is_causal=True)
_DOCUMENTS = (3000, 517, 1200, 4096, 64, 2011, 900, 2500, 333, 1763)
_FLEX = Peer("flex", peers.flex)
_PEERS = [
    Peer("flash-2", functools.partial(peers.sdpa, "FLASH_ATTENTION")),
    Peer("cudnn", functools.partial(peers.sdpa, "CUDNN_ATTENTION")),
    Peer("efficient", peers.efficient),
    Peer("no sinks", peers.without_sinks),
    _FLEX,
]


def _beside(*names: str) -> dict[str, Any]:
    """The settings of a row that is timed beside eager PyTorch and these peers alone."""
    return {"without": ("compile", *(peer.name for peer in _PEERS if peer.name not in names))}


def _wide_benchmarks(heads: tuple[int, int], length: int, sizes: tuple[int, int], *beside: str) -> list[Benchmark]:
    """Two causal sequences. `sizes` are the keys' and the values' head sizes."""
    arguments, pairs = dense(2, heads, (length, length), *sizes, is_causal=True), heads[0] * length**2
    name = f"causal 2x{heads[0]}/{heads[1]}x{length}x{'/'.join(map(str, dict.fromkeys(sizes)))}"
    return _benchmarks(name, "cuda", arguments, pairs, sum(sizes) // 2, **_beside(*beside))


_FUSED_SDPA, _ONLY_FLEX = _beside("flash-2", "cudnn"), _beside("flex")
_GPT_OSS = functools.partial(dense, 2, (64, 8), (2048, 2048), 64, is_causal=True, sinks=sinks(64))
_BOTTOM_RIGHT: dict[str, Any] = {"is_causal": True, "causal_align": "bottom_right"}

_AT_THE_LIMIT = (
    "the accumulators leave no register for a few values of each tile; measured faster than a tile half the size"
)
ALLOWED_SPILLS = {
    ("sm90", "gpu_hopper_backward.tw_attention_backward_dq_hopper"): (32, _AT_THE_LIMIT),
    ("sm90", "gpu_hopper_backward.tw_attention_backward_dkdv_hopper"): (
        192,
        "outside the inner loop; measured faster than the portable kernel",
    ),
}

SUITES = {
    "attention": Suite(
        cases=[
            Case("causal, grouped", dense(2, (4, 2), (21, 21), 64, is_causal=True), FLOAT32 + BFLOAT16),
            Case("projected", _projected, BFLOAT16),
            Case("cross", dense(1, (1, 1), (70, 150), 64), BFLOAT16),
            Case("top left", dense(1, (2, 1), (40, 9), 64, is_causal=True), BFLOAT16),
            Case("fully masked rows, lse", dense(1, (1, 1), (100, 30), 64, return_lse=True, **_BOTTOM_RIGHT), BFLOAT16),
            Case("window", dense(1, (1, 1), (200, 230), 64, window=(140, 5)), BFLOAT16),
            Case("decode", dense(1, (6, 2), (1, 700), 64, **_BOTTOM_RIGHT), BFLOAT16),
            Case("boolean mask", dense(2, (2, 1), (20, 70), 32, attn_mask=_padding_mask(2, 20, 70)), FLOAT16),
            Case("masked decode", dense(2, (2, 1), (4, 70), 32, attn_mask=_padding_mask(2, 4, 70)), FLOAT16),
            Case("bias", dense(2, (2, 2), (18, 37), 32, attn_mask=_bias(2, 18, 37), **_BOTTOM_RIGHT), FLOAT32),
            Case(
                "soft cap, alibi, dropout",
                dense(2, (2, 1), (33, 40), 40, 24, softcap=2.0, alibi_slopes=_slopes(2, 2), dropout_p=0.3),
                FLOAT16,
                adapter=seeded,
            ),
            Case(
                "sinks, blind rows",
                dense(2, (4, 2), (90, 70), 64, sinks=sinks(4, torch.float32), return_lse=True, **_BOTTOM_RIGHT),
                BFLOAT16,
            ),
            Case(
                "sinks, bias, alibi",
                dense(1, (2, 1), (18, 37), 32, attn_mask=_bias(18, 37), alibi_slopes=_slopes(2), sinks=sinks(2)),
                FLOAT32,
            ),
            Case("misaligned", _misaligned, FLOAT32),
            Case("head size 256", dense(1, (1, 1), (35, 35), 256, is_causal=True), BFLOAT16),
            Case("head size 256, longer", dense(1, (1, 1), (80, 80), 256, is_causal=True), BFLOAT16, "large"),
            Case("head size 512", dense(1, (2, 1), (70, 70), 512, is_causal=True), BFLOAT16),
            Case(
                "wide, every option",
                dense(
                    1,
                    (2, 1),
                    (20, 40),
                    264,
                    24,
                    attn_mask=_bias(20, 40),
                    softcap=9.0,
                    alibi_slopes=_slopes(2),
                    sinks=sinks(2),
                ),
                FLOAT32 + FLOAT16,
            ),
            Case("latent", dense(1, (2, 2), (150, 150), 192, 128, is_causal=True), BFLOAT16, "large"),
            Case(
                "shared bias",
                dense(3, (2, 2), (70, 277), 64, attn_mask=_position_bias(2, 70, 277), scale=1.0),
                BFLOAT16,
                "large",
            ),
            Case("short, head size 128", dense(2, (2, 1), (3, 90), 128), FLOAT16, "large"),
            Case("no keys", dense(1, (2, 2), (20, 0), 64, return_lse=True), BFLOAT16),
            Case("sinks, no keys", dense(1, (2, 2), (20, 0), 64, sinks=sinks(2), return_lse=True), BFLOAT16),
            Case("no queries", dense(1, (2, 2), (0, 5), 64), BFLOAT16),
            Case("empty batch", dense(0, (2, 2), (5, 5), 64), BFLOAT16),
            Case("long", dense(1, (4, 2), (1100, 1100), 128, is_causal=True), BFLOAT16, "large"),
            Case(
                "long, masked", dense(2, (2, 1), (300, 520), 32, attn_mask=_padding_mask(2, 300, 520)), FLOAT16, "large"
            ),
            Case("over 2 GiB", dense(64, (32, 32), (8192, 8192), 128, is_causal=True), BFLOAT16, "huge"),
        ],
        benchmarks=[
            *_causal_benchmarks("cuda", 1, 8, 512, 64),
            *_causal_benchmarks("cuda", 1, 16, 1024, 128),
            *_causal_benchmarks("cuda", 1, 32, 4096, 128),
            *_causal_benchmarks("cuda", 4, 32, 8192, 128),
            *_benchmarks(
                "window 1024 of 1x16x4096x128", "cuda", _LONG(window=(1023, 0)), 16 * 3584 * 1024, 128, **_ONLY_FLEX
            ),
            *_benchmarks("soft cap 1x16x4096x128", "cuda", _LONG(softcap=50.0), 16 * 4096 * 2048, 128, **_ONLY_FLEX),
            *_benchmarks("sinks 2x64/8x2048x64", "cuda", _GPT_OSS(), 64 * 2048**2, 64, **_beside("no sinks")),
            *_benchmarks(
                "sinks, window 128 of 2x64/8x2048x64",
                "cuda",
                _GPT_OSS(window=(127, 0)),
                128 * 1984 * 128,
                64,
                **_beside("no sinks"),
            ),
            *_wide_benchmarks((16, 16), 4096, (192, 128), "cudnn"),
            *_wide_benchmarks((16, 8), 4096, (256, 256), "flash-2", "cudnn"),
            *_wide_benchmarks((16, 2), 4096, (512, 512), "efficient"),
            *_causal_benchmarks("cpu", 1, 16, 1024, 128),
        ],
        eager=peers.eager,
        peers=_PEERS,
        compare=rounded_intermediates,
    ),
    "attention_varlen": Suite(
        cases=[
            Case("causal", packed((20, 0, 37, 1), (2, 1), 64, padding=2, is_causal=True), BFLOAT16),
            Case(
                "every option",
                packed(
                    (30, 3, 25),
                    (2, 1),
                    16,
                    (9, 40, 0),
                    1,
                    window=(20, 2),
                    softcap=3.0,
                    alibi_slopes=_slopes(3, 2),
                    sinks=sinks(2),
                    dropout_p=0.2,
                    return_lse=True,
                ),
                FLOAT32,
                adapter=seeded,
            ),
            Case("cross, head size 72", packed((70, 130), (2, 2), 72, (200, 90)), BFLOAT16, "large"),
            Case("head size 512", packed((150, 0, 70), (4, 1), 512, padding=2, is_causal=True), BFLOAT16, "large"),
            Case("no sequences", packed((), (2, 1), 64, padding=20), BFLOAT16),
            Case("946 tokens", packed((500, 444), (2, 1), 64, padding=2, is_causal=True), BFLOAT16, "large"),
            Case("over 2 GiB", packed((8192,) * 64, (32, 32), 128, is_causal=True), BFLOAT16, "huge"),
        ],
        benchmarks=_benchmarks(
            "10 documents, 16384x16x128",
            "cuda",
            packed(_DOCUMENTS, (16, 16), 128, is_causal=True),
            16 * sum(length**2 for length in _DOCUMENTS) // 2,
            128,
            **_ONLY_FLEX,
        ),
        eager=peers.eager_varlen,
        peers=[_FLEX],
        compare=rounded_intermediates,
    ),
    "paged_attention": Suite(
        cases=[
            Case("decode", paged((37, 1, 80), 16, (4, 2), 64), HALVES),
            Case("split keys", paged((1100, 0), 16, (4, 1), 64, return_lse=True), BFLOAT16),
            Case(
                "sinks, split keys",
                paged((600, 0), 16, (4, 1), 64, sinks=sinks(4, grad=False), return_lse=True),
                BFLOAT16,
            ),
            Case("chunked prefill", paged((150, 9, 31), 16, (2, 1), 64, (70, 0, 1), return_lse=True), BFLOAT16),
            Case(
                "every option",
                paged(
                    (50, 23), 7, (3, 1), 24, (4, 2), window=(20, None), softcap=2.0, alibi_slopes=_slopes(3, grad=False)
                ),
                FLOAT32,
            ),
            Case("E4M3 cache", paged((37, 1, 80), 16, (4, 2), 128, cache=_E4M3), HALVES),
            Case("E5M2 prefill", paged((90, 9), 16, (2, 1), 64, (40, 1), cache=_E5M2), BFLOAT16),
            Case("E4M3 odd heads", paged((50, 23), 7, (3, 1), 40, (4, 2), cache=_E4M3), FLOAT32 + BFLOAT16),
            Case("E4M3 prefill", paged((300, 200), 16, (4, 1), 128, (70, 1), cache=_E4M3), BFLOAT16, "large"),
            Case("long E5M2 cache", paged((4000, 130), 1, (8, 2), 256, cache=_E5M2), BFLOAT16, "large"),
            Case("head size 512", paged((600, 9), 16, (4, 1), 512), BFLOAT16),
            Case("E4M3 prefill, head size 512", paged((90, 9), 16, (4, 1), 512, (20, 1), _E4M3), BFLOAT16, "large"),
            Case("no requests", paged((), 16, (4, 2), 64), BFLOAT16),
            Case("long", paged((4000, 130, 2049), 1, (8, 2), 128), BFLOAT16, "large"),
            Case("over 2 GiB", paged((32768,) * 64, 16, (32, 8), 128), BFLOAT16, "huge"),
        ],
        benchmarks=[
            Benchmark("decode 64x4096, 32/8x128", "cuda", paged((4096,) * 64, 16, (32, 8), 128), 64 * 4096 * 4096),
            Benchmark("decode 4x4096, 32/8x128", "cpu", paged((4096,) * 4, 16, (32, 8), 128), 4 * 4096 * 4096),
            _float8_decode("cuda", 64),
            _float8_decode("cpu", 4),
        ],
        eager=peers.eager_paged,
        compare=rounded_intermediates,
    ),
}
