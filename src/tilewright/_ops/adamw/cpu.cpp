// A step of AdamW over a list of dense tensors. rounding.py has the random bits, and moments.py the 8-bit codes.
#include <cmath>
#include <type_traits>

#include "_kernels/dropout/hash.h"
#include "_kernels/formats/packing.h"
#include "_kernels/multi_tensor/pieces.h"
#include "cpu_vectors.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kBlock = 64;
constexpr float kLastStep = 0x1p24f, kLeastScale = 0x1p-120f;
constexpr uint32_t kStride = 0x9E3779B1u;
static_assert(kPiece % kBlock == 0);

struct Moments {
  Vec first, second;
};

// One parameter's step.
struct Rule {
  float factor, beta1, rest1, beta2, rest2, eps, decay, step_size, root_correction;
  uint32_t key;

  TW_INLINE Moments advance(Moments old, Vec grad) const {
    grad *= factor;
    return {fma(grad, splat(rest1), old.first * beta1), fma(grad * rest2, grad, old.second * beta2)};
  }
  TW_INLINE Vec denominator(Vec second) const { return fma(sqrt(second), splat(root_correction), splat(eps)); }
  TW_INLINE Vec move(Vec param, Vec ratio) const { return fma(ratio, splat(-step_size), param * decay); }

  TW_INLINE Bits noise(Index position) const {
    const Bits word = (Bits)lane_numbers() * kStride + (static_cast<uint32_t>(position) * kStride + key);
    return (word ^ (word >> 16)) * 0x85EBCA6Bu;
  }
};

// Stochastically for bfloat16, by the low 16 bits of `noise`. Arithmetic gives only NaNs that truncate to NaN.
template <class T, class Lanes> TW_INLINE void store_rounded(T* target, Vec value, Bits noise, Lanes lanes) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits bits = value == value ? (Bits)value + (noise & 0xffff) : (Bits)value;
    store_upper_halves(target, bits, lanes);
  } else {
    store(target, value, lanes);
  }
}

template <class T, class G, class M>
void update(const Rule rule, Index start, Index length, T* param, const G* grad, M* first, M* second) {
  for_each_vector(length, [=](Index i, auto lanes) TW_LAMBDA {
    prefetch_ahead(param + i), prefetch_ahead(grad + i), prefetch_ahead(first + i), prefetch_ahead(second + i);
    const Moments moved = rule.advance({load(first + i, lanes), load(second + i, lanes)}, load(grad + i, lanes));
    const Bits noise = rule.noise(start + i);
    store_rounded(param + i, rule.move(load(param + i, lanes), moved.first / rule.denominator(moved.second)),
                  noise >> 16, lanes);
    store_rounded(first + i, moved.first, noise >> 8, lanes);
    store_rounded(second + i, moved.second, noise, lanes);
  });
}

template <int kPower> TW_INLINE Vec raised(Vec x) { return kPower == 2 ? x * x : (x * x) * (x * x); }

// The largest whole number below `kTop` whose power is at most `x`; 1 for NaN.
template <int kPower, int kTop> TW_INLINE Vec whole_root(Vec x) {
  // A rough root finds a number next to x's, and its power says on which side.
  constexpr float kMost = kPower == 2 ? (kTop - 1.f) * (kTop - 1) : (kTop - 1.f) * (kTop - 1) * (kTop - 1) * (kTop - 1);
  const Vec bounded = min(splat(kMost), x > 1.f ? x : splat(1.f)), inverse = rough_inverse_root(bounded);
  const Vec near = nearest_whole(kPower == 2 ? bounded * inverse : rough_inverse_root(inverse));
  return near - (Vec)((x < raised<kPower>(near)) & (Ints)splat(1.f));
}

// The code `low`, which is x's whole root, or the one above, whichever makes the mean of its power `x`.
template <int kPower> TW_INLINE Ints round_to_code(Vec x, Vec low, Bits noise) {
  const Vec below = raised<kPower>(low), above = raised<kPower>(low + 1.f);
  const Vec chance = fma(__builtin_convertvector((Ints)(noise & 0xffff), Vec), splat(0x1p-16f), splat(0x1p-17f));
  return __builtin_convertvector(low, Ints) - (x > fma(chance, above - below, below));
}

// Writes code_at(i, its block) for whole blocks.
template <class Byte, class Codes> TW_INLINE void store_codes(Byte* target, Index count, Codes code_at) {
  static_assert(kBlock % (4 * kLanes) == 0);
  for (Index i = 0; i < count; i += 4 * kLanes) {
    const auto codes = [&](int vector) TW_LAMBDA { return (Bits)code_at(i + vector * kLanes, i / kBlock); };
    prefetch_ahead(target + i);
    write_bytes(target + i, low_bytes(codes(0), codes(1), codes(2), codes(3)));
  }
}

TW_INLINE float scale_for(Vec top, float largest_power) {
  return std::max(largest_of(top) * (1 / largest_power), kLeastScale);
}

// Whole blocks, a few at a time. One loop with all the work would be a chain too long for a core to overlap its turns.
template <class T, class G>
void update_coded(const Rule rule, Index start, Index length, T* param, const G* grad, int8_t* first, uint8_t* second,
                  float* scales) {
  constexpr Index kRun = 8 * kBlock;
  alignas(64) float firsts[kRun], seconds[kRun], first_roots[kRun], second_roots[kRun], ratios[kRun];
  alignas(64) uint32_t noises[kRun];
  float inverses[2 * kRun / kBlock];
  for (Index run = 0; run < length; run += kRun) {
    const Index count = std::min(kRun, length - run);
    for (Index block = 0; block < count; block += kBlock) {
      float* scale = scales + (run + block) / kBlock * 2;
      const float first_scale = scale[0], second_scale = scale[1];
      Vec top_first{}, top_second{};
      for (Index j = block; j < block + kBlock; j += kLanes) {
        const Vec code = to_floats(load_bytes(first + run + j));
        const Vec root = to_floats((Ints)load_bytes(second + run + j));
        const Moments old{code * abs(code) * first_scale, raised<4>(root) * second_scale};
        const Moments moved = rule.advance(old, load(grad + run + j));
        store(firsts + j, moved.first), store(seconds + j, moved.second);
        top_first = larger_magnitude(top_first, abs(moved.first));
        top_second = larger_magnitude(top_second, abs(moved.second));
      }
      inverses[block / kBlock * 2] = 1 / (scale[0] = scale_for(top_first, 127.f * 127));
      inverses[block / kBlock * 2 + 1] = 1 / (scale[1] = scale_for(top_second, 65025.f * 65025));
    }
    for (Index j = 0; j < count; j += kLanes) {
      prefetch_ahead(param + run + j), prefetch_ahead(grad + run + j);
      store(first_roots + j, whole_root<2, 127>(abs(load(firsts + j)) * inverses[j / kBlock * 2]));
      store(second_roots + j, whole_root<4, 255>(load(seconds + j) * inverses[j / kBlock * 2 + 1]));
      write_bytes(noises + j, rule.noise(start + run + j));
    }
    // The divider's work is spread over these two loops, which hide it.
    store_codes(second + run, count, [&](Index j, Index block) TW_LAMBDA {
      const Vec v = load(seconds + j);
      store(ratios + j, rule.denominator(v));
      const Ints code =
          round_to_code<4>(v * inverses[2 * block + 1], load(second_roots + j), read_bytes<Bits>(noises + j));
      return code - ((v > 0.f) & (code == 0));
    });
    store_codes(first + run, count, [&](Index j, Index block) TW_LAMBDA {
      const Vec m = load(firsts + j);
      store(ratios + j, m / load(ratios + j));
      const Ints code =
          round_to_code<2>(abs(m) * inverses[2 * block], load(first_roots + j), read_bytes<Bits>(noises + j) >> 8);
      return m < 0.f ? -code : code;
    });
    for (Index j = 0; j < count; j += kLanes) {
      const Vec moved = rule.move(load(param + run + j), load(ratios + j));
      store_rounded(param + run + j, moved, read_bytes<Bits>(noises + j) >> 16, Full{});
    }
  }
}

// A tensor's last block may be short. It is padded with zeros, which no scale notices.
template <class T, class G>
void update_any_coded(const Rule& rule, Index start, Index length, T* param, const G* grad, int8_t* first,
                      uint8_t* second, float* scales) {
  const Index whole = length / kBlock * kBlock, left = length - whole;
  update_coded(rule, start, whole, param, grad, first, second, scales);
  if (!left) return;
  T p[kBlock] = {};
  G g[kBlock] = {};
  int8_t m[kBlock] = {};
  uint8_t v[kBlock] = {};
  std::copy_n(param + whole, left, p), std::copy_n(grad + whole, left, g);
  std::copy_n(first + whole, left, m), std::copy_n(second + whole, left, v);
  update_coded(rule, start + whole, kBlock, p, static_cast<const G*>(g), m, v, scales + whole / kBlock * 2);
  std::copy_n(p, left, param + whole), std::copy_n(m, left, first + whole), std::copy_n(v, left, second + whole);
}

// The arguments from `held_lr` on are the `Scalars` of records.py. A gradient is float32 or of its parameter's dtype.
void adamw_step(TensorList params, TensorList grads, TensorList steps, TensorList firsts, TensorList seconds,
                TensorList scales, Tensor seeds, Tensor held_lr, Tensor norm, Tensor grad_scale, Tensor found_inf,
                double lr, double beta1, double beta2, float eps, double weight_decay, float max_norm) {
  if (found_inf && *found_inf.as<float>() != 0) return;
  if (held_lr) lr = *held_lr.as<float>();
  const float ratio = norm ? max_norm / (*norm.as<float>() + 1e-6f) : 1;
  const float factor = (ratio > 1 ? 1 : ratio) / (grad_scale ? *grad_scale.as<float>() : 1);

  const Pieces pieces(params);
  const Buffer<Rule> rules(params.count);
  for (Index i = 0; i < params.count; ++i) {
    float& step = *steps[i].as<float>();
    step = step < kLastStep ? step + 1 : kLastStep / 2;
    const uint32_t seed = static_cast<uint32_t>(seeds.as<int64_t>()[i]);
    rules[i] = {.factor = factor,
                .beta1 = static_cast<float>(beta1),
                .rest1 = static_cast<float>(1 - beta1),
                .beta2 = static_cast<float>(beta2),
                .rest2 = static_cast<float>(1 - beta2),
                .eps = eps,
                .decay = static_cast<float>(1 - lr * weight_decay),
                .step_size = static_cast<float>(lr / (1 - std::pow(beta1, step))),
                .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(beta2, step))),
                .key = dropout::mix(dropout::mix(seed) + static_cast<uint32_t>(std::max(step, 0.f)))};
  }

  pieces.for_each([&]<class T>(T, Index, Index tensor, Index start, Index length) {
    using M = std::conditional_t<std::is_same_v<T, Half>, float, T>;
    const auto from = [&]<class G>(const G* grad) {
      T* param = params[tensor].as<T>() + start;
      if (!scales.count) {
        return update(rules[tensor], start, length, param, grad + start, firsts[tensor].as<M>() + start,
                      seconds[tensor].as<M>() + start);
      }
      update_any_coded(rules[tensor], start, length, param, grad + start, firsts[tensor].as<int8_t>() + start,
                       seconds[tensor].as<uint8_t>() + start, scales[tensor].as<float>() + start / kBlock * 2);
    };
    if (grads[tensor].dtype == DType::f32) from(grads[tensor].as<const float>());
    else from(grads[tensor].as<const T>());
  });
}

TW_EXPORT(adamw_step);

}  // namespace
}  // namespace tw::TW_ISA
