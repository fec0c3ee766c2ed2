// The cache append: a scatter of whole tokens.
#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

// Threads divide the slots among them in runs of this many, so the last token for a repeated slot always wins.
constexpr Index kSlotRun = 16;

template <class Raw> void copy_token(const Tensor& tokens, Index token, const Tensor& cache, Index slot) {
  const Raw* source = tokens.as<Raw>() + token * tokens.stride(0);
  Raw* target = cache.as<Raw>() + slot / cache.size(1) * cache.stride(0) + slot % cache.size(1) * cache.stride(1);
  Index heads = tokens.size(1), size = tokens.size(2);
  const Index source_step = tokens.stride(2), target_step = cache.stride(3);
  const bool dense = source_step == 1 && target_step == 1;
  if (dense && tokens.stride(1) == size && cache.stride(2) == size) size *= std::exchange(heads, 1);
  for (Index head = 0; head < heads; ++head, source += tokens.stride(1), target += cache.stride(2)) {
    if (dense) std::memcpy(target, source, size * sizeof(Raw));
    else
      for (Index i = 0; i < size; ++i) target[i * target_step] = source[i * source_step];
  }
}

void copy_token(const Tensor& tokens, Index token, const Tensor& cache, Index slot) {
  if (!tokens.numel()) return;
  (tokens.dtype == DType::f32 ? copy_token<uint32_t> : copy_token<uint16_t>)(tokens, token, cache, slot);
}

void append_paged_kv(Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, Tensor slots) {
  const Index tokens = k.size(0), capacity = k_cache.size(0) * k_cache.size(1);
  for (Index token = 0; token < tokens; ++token) {
    if (const Index slot = index_at(slots, token); slot < -1 || slot >= capacity) {
      fail_index("append_paged_kv: slots must be between -1 and %lld; got %lld", capacity - 1LL, slot + 0LL);
    }
  }
  const Index threads = std::clamp<Index>((k.numel() + v.numel()) / (4 * kElementsPerThread), 1, thread_count());
  parallel_tasks(threads, [&](Index thread) {
    for (Index token = 0; token < tokens; ++token) {
      const Index slot = index_at(slots, token);
      if (slot < 0 || slot >= capacity || slot / kSlotRun % threads != thread) continue;
      copy_token(k, token, k_cache, slot);
      copy_token(v, token, v_cache, slot);
    }
  });
}

TW_EXPORT(append_paged_kv);

}  // namespace
}  // namespace tw::TW_ISA
