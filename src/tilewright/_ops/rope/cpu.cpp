// Rotary embedding. The angles of a few tokens are widened once and then serve every head of q and k.
#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kTokensPerBlock = 16;

// For each feature: result = x · direct + (its partner) · crossed.
struct Turns {
  const float *direct, *crossed;
  Index rotary;
  bool interleaved;
};

void widen_angles(const Tensor& table, Index batch, Index token, float* target) {
  with_float_type(table.dtype, [&]<class T>(T) {
    const T* source = table.as<T>() + (table.size(0) == 1 ? 0 : batch) * table.stride(0) + token * table.stride(1);
    for_each_vector(table.size(2),
                    [=](Index i, auto lanes) TW_LAMBDA { store(target + i, load(source + i, lanes), lanes); });
  });
}

// The first of a pair takes minus the sine. Transposed, each feature takes what its partner would have.
void sign_sines(float* sines, Index rotary, bool interleaved, bool transposed) {
  if (interleaved) {
    const Vec signs = (lane_numbers() & 1) == 0 ? splat(-1.f) : splat(1.f);
    return for_each_vector(rotary, [=](Index i, auto lanes) TW_LAMBDA {
      const Vec crossed = load(sines + i, lanes) * signs;
      store(sines + i, transposed ? swap_pairs(crossed) : crossed, lanes);
    });
  }
  for_each_vector(rotary / 2, [=, upper = sines + rotary / 2](Index i, auto lanes) TW_LAMBDA {
    const Vec first = -load(sines + i, lanes), second = load(upper + i, lanes);
    store(sines + i, transposed ? second : first, lanes);
    store(upper + i, transposed ? first : second, lanes);
  });
}

template <class T> TW_INLINE void rotate_head(const T* x, T* out, Index size, Turns turns, bool streaming) {
  const float *direct = turns.direct, *crossed = turns.crossed;
  const Index half = turns.rotary / 2;
  if (turns.interleaved) {
    for_each_vector(turns.rotary, streaming, [=](Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(x + i);
      const Vec value = load(x + i, lanes);
      store(out + i, fma(value, load(direct + i, lanes), swap_pairs(value) * load(crossed + i, lanes)), lanes);
    });
  } else {
    // One half after the other, so that streamed cache lines fill in order.
    for (const Index own : {Index{0}, half}) {
      for_each_vector(half, streaming, [=, partner = x + half - own](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(x + own + i);
        const Vec cross = load(partner + i, lanes) * load(crossed + own + i, lanes);
        store(out + own + i, fma(load(x + own + i, lanes), load(direct + own + i, lanes), cross), lanes);
      });
    }
  }
  if (size > turns.rotary) std::memcpy(out + turns.rotary, x + turns.rotary, (size - turns.rotary) * sizeof(T));
}

void rotate_block(const Tensor& x, const Tensor& out, Index batch, Index first, Index tokens, Turns turns,
                  bool streaming) {
  with_float_type(x.dtype, [&]<class T>(T) {
    const Index heads = x.size(1), size = x.size(3);
    const bool heads_inside = x.stride(1) < x.stride(2);  // walk in the order of memory
    for (Index outer = 0; outer < (heads_inside ? tokens : heads); ++outer) {
      for (Index inner = 0; inner < (heads_inside ? heads : tokens); ++inner) {
        const Index head = heads_inside ? inner : outer, token = heads_inside ? outer : inner,
                    skip = token * turns.rotary;
        const auto at = [&](const Tensor& tensor) TW_LAMBDA {
          return tensor.as<T>() + batch * tensor.stride(0) + head * tensor.stride(1) +
                 (first + token) * tensor.stride(2);
        };
        rotate_head(at(x), at(out), size, {turns.direct + skip, turns.crossed + skip, turns.rotary, turns.interleaved},
                    streaming);
      }
    }
  });
}

void rope_rotate(Tensor q, Tensor k, Tensor cos, Tensor sin, Tensor q_out, Tensor k_out, bool interleaved,
                 bool transposed) {
  const Tensor& either = q ? q : k;
  const Index length = either.size(2), size = either.size(3), rotary = cos.size(2),
              blocks = ceil_div(length, kTokensPerBlock);
  const bool whole_lines = rotary == size && size % 32 == 0;
  const bool stream_q = prepare_output(q_out) && whole_lines, stream_k = prepare_output(k_out) && whole_lines;
  const Index heads = (q ? q.size(1) : 0) + (k ? k.size(1) : 0);

  parallel_for(either.size(0) * blocks, std::min(length, kTokensPerBlock) * heads * size, [&](Index begin, Index end) {
    Buffer<float> direct(kTokensPerBlock * rotary), crossed(kTokensPerBlock * rotary);
    for (Index block = begin; block < end; ++block) {
      const Index batch = block / blocks, first = block % blocks * kTokensPerBlock,
                  tokens = std::min(kTokensPerBlock, length - first);
      for (Index token = 0; token < tokens; ++token) {
        widen_angles(cos, batch, first + token, direct.data() + token * rotary);
        widen_angles(sin, batch, first + token, crossed.data() + token * rotary);
        sign_sines(crossed.data() + token * rotary, rotary, interleaved, transposed);
      }
      const Turns turns{direct.data(), crossed.data(), rotary, interleaved};
      if (q) rotate_block(q, q_out, batch, first, tokens, turns, stream_q);
      if (k) rotate_block(k, k_out, batch, first, tokens, turns, stream_k);
    }
    finish_streaming();
  });
}

TW_EXPORT(rope_rotate);

}  // namespace
}  // namespace tw::TW_ISA
