"""What the batch wrappers share: a plan made on the host, and running it on a paged cache or on ragged tensors."""

import dataclasses
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._ops.rope_into.indices import look_up, refuse_any
from tilewright._runtime import checks
from tilewright.compat.flashinfer import _attention, _layouts
from tilewright.compat.flashinfer._attention import Delivery, Variant
from tilewright.compat.flashinfer.page import get_seq_lens


@dataclasses.dataclass(frozen=True)
class Plan:
    variant: Variant
    q_shape: tuple[int, int]  # heads and their size
    kv_shape: tuple[int, ...]  # the keys' axes after the first
    out_dtype: torch.dtype | None
    q_bounds: list[int]
    kv_bounds: list[int]  # in tokens, or in entries of the page indices
    kv_lens: list[int]
    masks: list[Tensor] | None
    least_kv_rows: int  # the tokens or pages that the keys must have

    @property
    def one_by_one(self) -> bool:
        """Whether the scores need a mask or bias of their own, which only `tw.attention` takes."""
        return self.masks is not None or (self.variant.alibi and not self.variant.causal)


class Wrapper:
    """Under `use_cuda_graph`, every plan goes to the same device tensors, where a captured `run` reads it."""

    def __init__(self, workspace: Any, kv_layout: str, use_cuda_graph: bool) -> None:
        self._op = type(self).__name__
        checks.one_of(self._op, "kv_layout", kv_layout, ("NHD", "HND"))
        self._kv_layout, self._use_cuda_graph = kv_layout, bool(use_cuda_graph)
        self._device = workspace.device if isinstance(workspace, Tensor) else None
        self._plan: Plan | None = None
        self._tensors: dict[str, Tensor] = {}

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._use_cuda_graph

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Does nothing: the kernels allocate what they need."""

    def end_forward(self) -> None:
        """Does nothing, as in the releases of FlashInfer that had it."""

    def _read_bounds(self, name: str, indptr: Tensor, requests: int | None = None) -> Tensor:
        _layouts.count_segments(self._op, name, indptr)
        _layouts.check_vector(self._op, name, indptr, None, None if requests is None else requests + 1)
        bounds = indptr.to("cpu", torch.int64)
        falls = bounds.diff(prepend=bounds.new_zeros(1)) < 0
        refuse_any(self._op, name, falls, bounds, "start at 0 or more and never fall")
        return bounds

    def _heads(self, num_qo_heads: int, num_kv_heads: int, head_dim: int) -> tuple[tuple[int, int], tuple[int, int]]:
        named = {"num_qo_heads": num_qo_heads, "num_kv_heads": num_kv_heads, "the head size": head_dim}
        heads, kv_heads, size = (checks.integer(self._op, name, value, 1) for name, value in named.items())
        if heads % kv_heads:
            raise ValueError(f"{self._op}: num_kv_heads must divide num_qo_heads, {heads}; got {kv_heads}")
        return (heads, size), (kv_heads, size)

    def _masks(self, masks: tuple[Any, Any], q_bounds: Tensor, kv_lens: Tensor) -> list[Tensor] | None:
        return _attention.unpack_mask(
            self._op, *masks, list(zip(q_bounds.diff().tolist(), kv_lens.tolist(), strict=True))
        )

    def _adopt(
        self, plan: Plan, device: torch.device, tensors: dict[str, Tensor], room: dict[str, tuple[int, ...]]
    ) -> None:
        """Replaces the plan. `room` has the shapes to reserve for those of `tensors` that may grow under a graph."""
        device = self._device or device
        if not self._use_cuda_graph:
            self._tensors = {name: tensor.to(device, torch.int32, copy=True) for name, tensor in tensors.items()}
        else:
            self._check_capturable(plan)
            if self._plan and len(plan.kv_lens) != len(self._plan.kv_lens):
                sizes = f"{len(self._plan.kv_lens)}; got {len(plan.kv_lens)}"
                raise ValueError(f"{self._op}: with use_cuda_graph the batch size must stay {sizes}")
            for name, tensor in tensors.items():
                if name not in self._tensors:
                    self._tensors[name] = torch.zeros(room.get(name, tensor.shape), dtype=torch.int32, device=device)
                self._tensors[name][..., : tensor.shape[-1]].copy_(tensor)
        self._plan = plan

    def _check_capturable(self, plan: Plan) -> None:
        if self._use_cuda_graph and plan.one_by_one:
            raise ValueError(f"{self._op}: use_cuda_graph is not supported with a custom mask or non-causal ALIBI")

    def _current_plan(self) -> Plan:
        if self._plan is None:
            raise ValueError(f"{self._op}: plan() must be called before run()")
        return self._plan

    def _replace_options(self, pos_encoding_mode: str, *scoring: Any, **mask: bool) -> None:
        """What `forward` does to the plan. `scoring` is the fields of `Variant` from `sm_scale` to `rope_theta`."""
        plan = self._current_plan()
        names = "sm_scale", "window_left", "logits_soft_cap", "rope_scale", "rope_theta"
        changes: dict[str, Any] = dict(zip(names, scoring, strict=True)) | mask
        if pos_encoding_mode != "NONE":  # FlashInfer compiles the plan's into its kernel
            changes["pos_encoding_mode"] = pos_encoding_mode
        plan = dataclasses.replace(plan, variant=dataclasses.replace(plan.variant, **changes))
        self._check_capturable(plan)
        self._plan = plan

    def _planned(
        self, q: Tensor, k: Tensor, extra: tuple[Any, ...], out: Any
    ) -> tuple[Tensor, Plan, dict[str, Tensor]]:
        """`q` as the kernels take it; the plan, once `q` and `k` are seen to fit it; and its tensors beside them."""
        op, plan = self._op, self._current_plan()
        _attention.refuse(op, args=extra or None)
        q = _attention.widened_queries(op, q, plan.out_dtype or getattr(out, "dtype", None))
        if q.shape[1:] != plan.q_shape or q.shape[0] < plan.q_bounds[-1]:
            raise ValueError(
                f"{op}: q must have the planned shape {(plan.q_bounds[-1], *plan.q_shape)}; got {tuple(q.shape)}"
            )
        if k.shape[1:] != plan.kv_shape:
            raise ValueError(
                f"{op}: the keys must end in the planned axes {plan.kv_shape}, as NHD; got {tuple(k.shape)}"
            )
        if k.shape[0] < plan.least_kv_rows:
            raise IndexError(
                f"{op}: the keys must have the planned {plan.least_kv_rows} pages or tokens; got {k.shape[0]}"
            )
        return q, plan, {name: tensor.to(q.device) for name, tensor in self._tensors.items()}


class RaggedWrapper(Wrapper):
    def _plan_ragged(
        self,
        variant: Variant,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        heads: tuple[int, int, int],
        masks: tuple[Any, Any],
        out_dtype: Any,
    ) -> None:
        q_bounds = self._read_bounds("qo_indptr", qo_indptr)
        kv_bounds = self._read_bounds("kv_indptr", kv_indptr, len(q_bounds) - 1)
        kv_lens = kv_bounds.diff()
        layout = q_bounds.tolist(), kv_bounds.tolist(), kv_lens.tolist()
        dtype = _attention.as_dtype(self._op, "o_data_type", out_dtype)
        plan = Plan(
            variant, *self._heads(*heads), dtype, *layout, self._masks(masks, q_bounds, kv_lens), int(kv_bounds[-1])
        )
        self._adopt(plan, qo_indptr.device, {"q_bounds": q_bounds, "kv_bounds": kv_bounds, "kv_lens": kv_lens}, {})

    def _run_ragged(
        self, q: Tensor, k: Tensor, v: Tensor, extra: tuple[Any, ...], changes: tuple[Any, ...], delivery: Delivery
    ) -> Any:
        k, v = (_layouts.tokens_first(self._op, name, x, self._kv_layout, 3) for name, x in (("k", k), ("v", v)))
        q, plan, tensors = self._planned(q, k, extra, delivery.out)
        variant = plan.variant.for_call(q, *changes)
        if plan.one_by_one:
            requests = [(k[start:end], v[start:end]) for start, end in pairwise(plan.kv_bounds)]
            return delivery.of(_one_by_one(plan, variant, q, v, requests), plan.out_dtype)
        if not _attention.readable(variant, k, v):
            k, v = _attention.widened(k, q), _attention.widened(v, q)
        if variant.rope:
            q = variant.rotate(q, _query_positions(tensors, q))
            k = variant.rotate(k, _places(tensors["kv_bounds"], k.shape[0]))
        longest = [
            max((end - start for start, end in pairwise(bounds)), default=0)
            for bounds in (plan.q_bounds, plan.kv_bounds)
        ]
        if self._use_cuda_graph:  # a later plan may have longer requests
            longest = [q.shape[0], k.shape[0]]
        packing = tensors["q_bounds"], tensors["kv_bounds"], longest[0], longest[1]
        result = tw.attention_varlen(q, k, v, *packing, **variant.options(q, delivery.needs_lse))
        return delivery.of(_with_alibi_shift(result, variant, tensors, q), plan.out_dtype)


class PagedWrapper(Wrapper):
    def __init__(self, workspace: Any, kv_layout: str, use_cuda_graph: bool, indices_buffer: Tensor | None) -> None:
        super().__init__(workspace, kv_layout, use_cuda_graph)
        self._most_pages = 0
        if use_cuda_graph:
            if not isinstance(indices_buffer, Tensor):
                raise ValueError(
                    f"{self._op}: use_cuda_graph needs the page indices' buffer, whose length bounds a plan"
                )
            self._most_pages = indices_buffer.numel()

    def workspace_size(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The bytes of float and integer workspace that `plan` needs with these arguments: none."""
        return 0, 0

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """Does nothing: one kernel serves keys and values with any strides."""

    def _plan_paged(
        self,
        variant: Variant,
        qo_indptr: Tensor | int,
        paging: tuple[Tensor, Tensor, Tensor, int],
        heads: tuple[int, int, int],
        masks: tuple[Any, Any],
        out_dtype: Any,
        seq_lens: Tensor | None,
    ) -> None:
        """`paging` is (indptr, indices, last_page_len, page_size). `qo_indptr` may be the queries of every request."""
        op, page_size = self._op, checks.integer(self._op, "page_size", paging[3], 1)
        bounds, indices, kv_lens = self._read_pages(*paging[:3], page_size)
        requests = len(kv_lens)
        if not (seq_lens is None or isinstance(seq_lens, Tensor)):
            raise TypeError(f"{op}: seq_lens must be a tensor; got {checks.describe(seq_lens)}")
        if seq_lens is not None and seq_lens.flatten().tolist() != kv_lens.tolist():
            raise ValueError(f"{op}: seq_lens must be what the pages hold, {kv_lens.tolist()}; got {seq_lens.tolist()}")
        q_bounds = (
            torch.arange(requests + 1, device="cpu") * qo_indptr
            if isinstance(qo_indptr, int)
            else self._read_bounds("qo_indptr", qo_indptr, requests)
        )

        q_shape, kv_shape = self._heads(*heads)
        layout = q_bounds.tolist(), bounds.tolist(), kv_lens.tolist()
        dtype = _attention.as_dtype(op, "o_data_type", out_dtype)
        least_pages = int(indices.max()) + 1 if len(indices) else 0
        plan = Plan(
            variant, q_shape, (page_size, *kv_shape), dtype, *layout, self._masks(masks, q_bounds, kv_lens), least_pages
        )
        entries = _entries(bounds, int(bounds.diff().max()) if requests else 0)
        table = look_up(indices, entries.flatten(), 0).view(entries.shape)
        tensors = {"q_bounds": q_bounds, "kv_bounds": bounds, "kv_lens": kv_lens, "indices": indices, "table": table}
        self._adopt(
            plan, paging[1].device, tensors, {"indices": (self._most_pages,), "table": (requests, self._most_pages)}
        )

    def _read_pages(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """On the host: the requests' bounds in the page indices, those indices, and the requests' lengths."""
        op, bounds = self._op, self._read_bounds("the pages' indptr", indptr)
        _layouts.check_vector(op, "the page indices", indices)
        _layouts.check_vector(op, "last_page_len", last_page_len, None, len(bounds) - 1)
        used = int(bounds[-1])
        if used > len(indices):
            raise IndexError(f"{op}: the page indices must number at least {used}; got {len(indices)}")
        if self._use_cuda_graph and used > self._most_pages:
            raise ValueError(f"{op}: the page indices must fit their buffer of {self._most_pages}; got {used}")
        indices, last = indices[:used].to("cpu", torch.int64), last_page_len.to("cpu", torch.int64)
        refuse_any(op, "the page indices", (indices < 0) | (indices >= 2**31), indices, "be between 0 and 2^31")
        last = last.masked_fill(bounds.diff() == 0, 0)
        refuse_any(op, "last_page_len", (last < 0) | (last > page_size), last, f"be between 0 and {page_size}")
        return bounds, indices, get_seq_lens(bounds, last, page_size)

    def _run_paged(
        self,
        q: Tensor,
        cache: Any,
        extra: tuple[Any, ...],
        changes: tuple[Any, ...],
        delivery: Delivery,
        *,
        decoding: bool,
    ) -> Any:
        k, v = _layouts.split_cache(self._op, cache, self._kv_layout)
        q, plan, tensors = self._planned(q, k, extra, delivery.out)
        variant = plan.variant.for_call(q, *changes)
        table, indices = tensors["table"], tensors["indices"]
        if plan.one_by_one:
            requests = (
                (k[indices[start:end]].flatten(0, 1)[:length], v[indices[start:end]].flatten(0, 1)[:length])
                for (start, end), length in zip(pairwise(plan.kv_bounds), plan.kv_lens, strict=True)
            )
            return delivery.of(_one_by_one(plan, variant, q, v, requests), plan.out_dtype)
        if not _attention.readable(variant, k, v):  # so work on a copy of the pages in use
            k, v = _attention.widened(k[indices], q), _attention.widened(v[indices], q)
            table = _entries(tensors["kv_bounds"], table.shape[1])
        if variant.rope:
            page_size = k.shape[1]
            q = variant.rotate(q, _query_positions(tensors, q))
            k = variant.rotate(
                k.flatten(0, 1), _places(tensors["kv_bounds"].long() * page_size, len(k) * page_size)
            ).view(k.shape)
        q_bounds = None if decoding and q.shape[0] == table.shape[0] else tensors["q_bounds"]
        sinks = None
        if delivery.sinks is not None and not variant.alibi:  # whose shift of the LSE has to come first
            checks.shaped(self._op, "sinks", delivery.sinks, q, q.shape[1:2])
            sinks, delivery = delivery.sinks.detach().float(), dataclasses.replace(delivery, sinks=None)
        options = variant.options(q, delivery.needs_lse)
        result = tw.paged_attention(q, k, v, table, tensors["kv_lens"], cu_seqlens_q=q_bounds, sinks=sinks, **options)
        return delivery.of(_with_alibi_shift(result, variant, tensors, q), plan.out_dtype)


def _entries(bounds: Tensor, width: int) -> Tensor:
    """A page table whose items are places in the page indices."""
    return bounds[:-1, None] + torch.arange(width, dtype=bounds.dtype, device=bounds.device)


def _places(bounds: Tensor, count: int) -> Tensor:
    return _layouts.spread(bounds, torch.zeros_like(bounds[1:]), count)[1]


def _query_positions(tensors: dict[str, Tensor], q: Tensor) -> Tensor:
    """A request's queries are its last tokens."""
    return _layouts.spread(tensors["q_bounds"], tensors["kv_lens"] - tensors["q_bounds"].diff(), q.shape[0])[1]


def _with_alibi_shift(result: Any, variant: Variant, tensors: dict[str, Tensor], q: Tensor) -> Any:
    """FlashInfer's ALiBi counts a request's queries from 0, which adds a constant to their LSE."""
    if not (variant.alibi and isinstance(result, tuple)):
        return result
    earlier_keys = _query_positions(tensors, q) - _places(tensors["q_bounds"], q.shape[0])
    return result[0], result[1] + _attention.alibi_slopes(q) * earlier_keys[:, None]


def _one_by_one(plan: Plan, variant: Variant, q: Tensor, v: Tensor, requests: Any) -> tuple[Tensor, Tensor]:
    """`requests` yields each one's keys and values."""
    out = q.new_zeros((*q.shape[:2], v.shape[-1]))
    lse = q.new_full(q.shape[:2], -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
    for i, (keys, values) in enumerate(requests):
        rows = slice(*plan.q_bounds[i : i + 2])
        mask = plan.masks[i].to(q.device) if plan.masks else None
        out[rows], lse[rows] = _attention.attend(variant, q[rows], keys, values, mask, True)
    return out, lse
