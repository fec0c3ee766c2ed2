"""Checks of the numbers that group sizes and expert ids hold. Reading them synchronises a GPU."""

from torch import Tensor


def checked_sizes(op: str, group_sizes: Tensor, rows: int) -> list[int]:
    sizes = group_sizes.tolist()
    if min(sizes) < 0:
        raise ValueError(f"{op}: group_sizes must not be negative; got {min(sizes)} at {sizes.index(min(sizes))}")
    if sum(sizes) != rows:
        raise ValueError(f"{op}: group_sizes must add up to the {rows} rows of x; got {sum(sizes)}")
    return sizes


def check_ids(expert_ids: Tensor, experts: int) -> None:
    for extreme in map(int, expert_ids.aminmax() if expert_ids.numel() else ()):
        if not 0 <= extreme < experts:
            raise IndexError(f"moe_swiglu: expert_ids must be between 0 and {experts - 1}; got {extreme}")
