// RoPE for serving. A head is rotated into scratch memory, so its target may be the head itself.
#include "_kernels/formats/float8.h"

namespace tw::TW_ISA {
namespace {

// Threads divide the slots among them in runs of this many, so the last token for a repeated slot always wins.
constexpr Index kSlotRun = 4;

// Paging in indices.py.
struct Paging {
  Tensor batch_indices, positions, kv_indices, kv_indptr;

  Index checked_slot(Index token, long long pages, Index page_size) const {
    const long long request = index_at(batch_indices, token), requests = kv_indptr.size(0) - 1;
    if (request == -1) return -1;
    if (request < 0 || request >= requests)
      fail_index("rope_into: batch_indices must be between -1 and %lld; got %lld", requests - 1, request);
    const long long position = index_at(positions, token);
    const __int128 entry =
        static_cast<__int128>(index_at(kv_indptr, request)) + position / std::max<Index>(page_size, 1);
    if (position < 0 || !page_size || entry >= index_at(kv_indptr, request + 1))
      fail_index("rope_into: positions must lie in their requests' pages; got %lld", position);
    const long long page = entry < 0 || entry >= kv_indices.size(0) ? -1 : index_at(kv_indices, entry);
    if (page < 0 || page >= pages)
      fail_index("rope_into: kv_indices must be between 0 and %lld; got %lld", pages - 1, page);
    return page * page_size + position % page_size;
  }
};

// One token's rotation. Feature i becomes x[i] × cos[i] + its partner × sin[i].
class Rotation {
 public:
  Rotation(Index size, bool interleaved)
      : size_(size), interleaved_(interleaved), memory_(3 * round_up(size, kLanes)) {}

  void start(const Tensor& table, Index position) {
    with_float_type(table.dtype, [&]<class T>(T) {
      const T* row = table.row<T>(position);
      for_each_vector(size_, [=, this](Index i, auto lanes) TW_LAMBDA { store(result_ + i, load(row + i, lanes)); });
    });
    const Index half = size_ / 2;
    if (!interleaved_) return (void)(std::copy_n(result_, half, cos_), std::copy_n(result_ + half, half, sin_));
    for (Index pair = 0; pair < half; ++pair) {
      cos_[2 * pair] = cos_[2 * pair + 1] = result_[pair];
      sin_[2 * pair] = -result_[half + pair], sin_[2 * pair + 1] = result_[half + pair];
    }
  }

  template <class T> const float* apply(const T* x) const {
    const float *cos = cos_, *sin = sin_;
    float* result = result_;
    const Index half = size_ / 2;
    if (interleaved_) {
      for_each_vector(size_, [=](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(x + i);
        const Vec value = load(x + i, lanes);
        store(result + i, fma(value, load(cos + i, lanes), swap_pairs(value) * load(sin + i, lanes)));
      });
    } else {
      for_each_vector(half, [=](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(x + 2 * i);
        const Vec a = load(x + i, lanes), b = load(x + half + i, lanes);
        store(result + i, fma(a, load(cos + i, lanes), -(b * load(sin + i, lanes))), lanes);
        store(result + half + i, fma(b, load(cos + i, lanes), a * load(sin + i, lanes)), lanes);
      });
    }
    return result;
  }

 private:
  Index size_;
  bool interleaved_;
  Buffer<float> memory_;
  float *cos_ = memory_.data(), *sin_ = cos_ + round_up(size_, kLanes), *result_ = sin_ + round_up(size_, kLanes);
};

template <class T> void write_head(const T* x, Index size, float scale, DType dtype, char* target) {
  store_row(dtype, target, size, [=](Index i, auto lanes) TW_LAMBDA {
    if constexpr (!std::is_same_v<T, float>) prefetch_ahead(x + i);
    return load(x + i, lanes) * scale;
  });
}

// `offset` is where the token's first head lies in `out`.
void write_token(const Tensor& part, Index token, const Rotation* rotation, float scale, const Tensor& out,
                 Index offset) {
  if (part.numel() == 0) return;
  with_float_type(part.dtype, [&]<class T>(T) {
    for (Index head = 0; head < part.size(1); ++head) {
      const T* x = part.as<T>() + token * part.stride(0) + head * part.stride(1);
      char* target = out.as<char>() + (offset + head * out.stride(-2)) * item_size(out.dtype);
      if (rotation) write_head(rotation->apply(x), part.size(2), scale, out.dtype, target);
      else write_head(x, part.size(2), scale, out.dtype, target);
    }
  });
}

void rope_into(Tensor table, Tensor pos_ids, Tensor batch_indices, Tensor positions, Tensor kv_indices,
               Tensor kv_indptr, TensorList parts, TensorList targets, Index first_kv, bool interleaved, float q_scale,
               float kv_scale) {
  const Paging paging{batch_indices, positions, kv_indices, kv_indptr};
  const Index tokens = pos_ids.size(0), page_size = targets[first_kv].size(1);
  Index pages = targets[first_kv].size(0), elements = 0;
  for (Index i = 0; i < parts.count; ++i) {
    if (i >= first_kv) pages = std::min(pages, targets[i].size(0));
    elements += parts[i].numel();
  }
  const Buffer<Index> slots(tokens);
  for (Index token = 0; token < tokens; ++token) {
    if (const long long position = index_at(pos_ids, token); position < 0 || position >= table.size(0)) {
      fail_index("rope_into: %s must be between 0 and %lld; got %lld", positions ? "pos_ids" : "positions",
                 table.size(0) - 1LL, position);
    }
    slots[token] = positions ? paging.checked_slot(token, pages, page_size) : token;
  }
  const Index threads = std::clamp<Index>(elements / kElementsPerThread, 1, thread_count());
  parallel_tasks(threads, [&](Index thread) {
    Rotation rotation(table.size(1), interleaved);
    for (Index token = 0; token < tokens; ++token) {
      const Index slot = slots[token];
      if ((slot < 0 ? token : slot) / kSlotRun % threads != thread) continue;
      rotation.start(table, index_at(pos_ids, token));
      for (Index i = 0; i < (slot < 0 ? first_kv : parts.count); ++i) {
        const Tensor& out = targets[i];
        const Index offset =
            out.ndim == 4 ? slot / page_size * out.stride(0) + slot % page_size * out.stride(1) : token * out.stride(0);
        write_token(parts[i], token, i == 0 || i == first_kv ? &rotation : nullptr, i < first_kv ? q_scale : kv_scale,
                    out, offset);
      }
    }
  });
}

TW_EXPORT(rope_into);

}  // namespace
}  // namespace tw::TW_ISA
