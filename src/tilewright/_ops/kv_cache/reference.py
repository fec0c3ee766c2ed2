"""The cache append in plain PyTorch."""

from torch import Tensor


def check_slots(slots: Tensor, capacity: int) -> None:
    """Reads the slots, so on a GPU it synchronises."""
    outside = slots[(slots < -1) | (slots >= capacity)]
    if outside.numel():
        raise IndexError(f"append_paged_kv: slots must be between -1 and {capacity - 1}; got {outside[0].item()}")


def append_paged_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    if slots.is_meta:
        return
    pages, page_size = k_cache.shape[:2]
    slots = slots.long()
    if slots.is_cpu:
        check_slots(slots, pages * page_size)
    written = (slots >= 0) & (slots < pages * page_size)
    page, row = slots[written] // max(page_size, 1), slots[written] % max(page_size, 1)
    k_cache[page, row] = k.detach()[written]
    v_cache[page, row] = v.detach()[written]
