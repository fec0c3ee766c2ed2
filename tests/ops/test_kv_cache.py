import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from places import EVERYWHERE

import tilewright as tw


def tokens_and_caches(device, tokens=4):
    k, v = torch.randn(2, tokens, 3, 64, device=device)
    return k, v, *torch.zeros(2, 3, 4, 3, 64, device=device)


def test_padding_is_not_written(place):
    k, v, k_cache, v_cache = tokens_and_caches(place.device)
    tw.append_paged_kv(k, v, k_cache, v_cache, torch.tensor([0, 1, -1, -1], device=place.device))
    for new, cache in ((k, k_cache), (v, v_cache)):
        assert torch.equal(cache[0, :2], new[:2])
        assert not cache.flatten(0, 1)[2:].any()


@pytest.mark.parametrize("slot", [12, -2, 2**40, -(2**63)])
def test_a_slot_outside_raises_on_the_cpu_and_is_skipped_by_triton(place, slot):
    k, v, *_ = tokens_and_caches(place.device, 2)
    room = torch.zeros(2, 5, 4, 3, 64, device=place.device)
    arguments = (k, v, room[0, 1:4], room[1, 1:4], torch.tensor([5, slot], device=place.device))
    if place.backend == "cpu":
        with pytest.raises(IndexError, match=f"^append_paged_kv: slots must be between -1 and 11; got {slot}"):
            tw.append_paged_kv(*arguments)
    else:
        tw.append_paged_kv(*arguments)
        assert torch.equal(room[:, 2, 1], torch.stack((k[0], v[0])))
        room[:, 2, 1] = 0
    assert not room.any()


@pytest.mark.gpu
def test_debugging_checks_slots_on_the_gpu(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEBUG", "1")
    with pytest.raises(IndexError, match="got 12"):
        tw.append_paged_kv(*tokens_and_caches("cuda", 1), torch.tensor([12], device="cuda"))


def test_the_last_token_for_a_slot_wins_on_the_cpu(two_threads):
    k = torch.arange(4096.0)[:, None, None].expand(4096, 2, 64)
    k_cache, v_cache = torch.zeros(2, 4, 16, 2, 64)
    tw.append_paged_kv(k, k, k_cache, v_cache, torch.arange(4096) % 64)
    assert torch.equal(k_cache.flatten(0, 1), k[-64:])


def test_a_cache_can_be_shifted_within_itself(place):
    k_cache, v_cache = torch.randn(2, 3, 4, 3, 64, device=place.device)
    expected = k_cache[0].clone()
    tw.append_paged_kv(k_cache[0], v_cache[0], k_cache, v_cache, torch.arange(1, 5, device=place.device))
    assert torch.equal(k_cache.flatten(0, 1)[1:5], expected)


def test_autograd_sees_the_write_and_no_gradient_passes(native):
    k, v, k_cache, v_cache = tokens_and_caches(native.device)
    weight = torch.ones((), device=native.device, requires_grad=True)
    used = (k_cache * weight).sum()
    tw.append_paged_kv(k * weight, v, k_cache, v_cache, torch.arange(4, device=native.device))
    assert not k_cache.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        used.backward()


def test_inductor_writes_to_the_right_part_of_a_shared_tensor(native):
    def append(k, v, caches, layer, slots):
        tw.append_paged_kv(k, v, caches[layer, :, 0], caches[layer, :, 1], slots)

    compiled = torch.compile(append, fullgraph=True, dynamic=True)
    k, v, *_ = tokens_and_caches(native.device)
    caches = torch.zeros(9, 3, 2, 6, 3, 64, device=native.device)
    expected, slots = caches.clone(), torch.tensor([0, 7, 17, 3], device=native.device)
    for layer in (0, 2):
        compiled(k, v, caches[1:6], layer, slots)
        append(k, v, expected[1:6], layer, slots)
    assert torch.equal(caches, expected)


@pytest.mark.parametrize("where", EVERYWHERE, ids=str)
@settings(max_examples=8)
@given(st.permutations(range(5)), st.integers(1, 5), st.integers(0, 3), st.integers(0, 40), st.integers(0, 6))
def test_any_layout(where, order, page_size, heads, size, tokens):
    shape = (2, 6, page_size, heads, size)
    both = torch.empty_permuted(shape, order, device=where.device).normal_()
    new, slots = torch.randn(2, tokens, heads, size, device=where.device), torch.randperm(6 * page_size)[:tokens]
    expected = both.clone()
    for token, slot in enumerate(slots.tolist()):
        expected[:, slot // page_size, slot % page_size] = new[:, token]
    with where.entered():
        tw.append_paged_kv(*new, *both, slots.to(where.device, torch.int16))
    assert torch.equal(both, expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": torch.ones(4, 192)}, ValueError, "k must have shape"),
        ({"k": torch.ones(4, 3, 64).half()}, TypeError, "k must have dtype torch.float32"),
        ({"v": torch.ones(3, 3, 64)}, ValueError, r"v must have shape \(4, 3, 64\)"),
        ({"k_cache": torch.zeros(3, 4, 2, 64)}, ValueError, r"k_cache must have shape \(pages, page_size, 3, 64\)"),
        ({"v_cache": torch.zeros(2, 4, 3, 64)}, ValueError, r"v_cache must have shape \(3, 4, 3, 64\)"),
        ({"v_cache": torch.zeros(4, 3, 64).expand(3, 4, 3, 64)}, ValueError, "v_cache must not be an expanded"),
        ({"v_cache": torch.zeros(3, 4, 3, 64, requires_grad=True)}, ValueError, "v_cache must not require grad"),
        ({"slots": torch.arange(4.0)}, TypeError, "slots must be an integer tensor"),
        ({"slots": torch.arange(5)}, ValueError, r"slots must have shape \(4,\)"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    arguments = dict(zip(("k", "v", "k_cache", "v_cache"), tokens_and_caches("cpu"), strict=True))
    arguments = arguments | {"slots": torch.arange(4)} | changes
    with pytest.raises(error, match=f"^append_paged_kv: {message}"):
        tw.append_paged_kv(**arguments)
    assert not arguments["k_cache"].any()


@pytest.mark.gpu
@pytest.mark.huge
def test_a_slot_past_2_to_the_31_elements():
    cache = torch.empty(2**17 + 1, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    k = torch.randn(1, 8, 128, device="cuda").bfloat16()
    tw.append_paged_kv(k, k, cache, cache, torch.tensor([2**21 + 15], dtype=torch.int32, device="cuda"))
    assert torch.equal(cache[-1, -1], k[0])


def test_one_cache_given_twice_ends_with_the_values(place):
    k, v, cache, _ = tokens_and_caches(place.device)
    tw.append_paged_kv(k, v, cache, cache[:], torch.arange(4, device=place.device))
    assert torch.equal(cache[0], v)
