// The divergence of a student's softmax p from a teacher's q, a row at a time. With m = β q + (1-β) p:
//   β = 0:      D = Σ q log(q/p)                            dD/dz = p - q
//   β = 1:      D = Σ p log(p/q)                            dD/dz = p log(p/q) - p D
//   otherwise:  D = β Σ q log(q/m) + (1-β) Σ p log(p/m)     dD/dz = (1-β) (p log(p/m) - p Σ p log(p/m))
// Each gradient is a term less p times the sum of the row's terms.
#include <cmath>

#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

struct Softmax {
  float largest, log_sum;
  TW_INLINE Vec log_prob(Vec z) const { return z - largest - log_sum; }
};

// Writes a row of logits to `z` as the loss sees them: scaled, and capped unless `softcap` is 0.
Softmax stage(const Tensor& logits, Index row, float scale, float softcap, float* z) {
  const Index classes = logits.size(-1);
  float largest = 0;
  with_float_type(logits.dtype, [&]<class T>(T) {
    const auto step = [=, source = logits.row<T>(row)](Vec top, Index i, auto lanes) TW_LAMBDA {
      prefetch_ahead(source + i);
      const Vec stored = load(source + i, lanes);
      const Vec value = softcap ? tanh(stored * (scale / softcap)) * softcap : stored * scale;
      store(z + i, value, lanes);
      return max(top, pad(value, lanes, -kInfinity));
    };
    largest = reduce_max(fold_vectors(0, classes, splat(-kInfinity), step, [](Vec a, Vec b) { return max(a, b); }));
  });
  const double sum = sum_vectors(classes, [=](Vec total, Index i, auto lanes) TW_LAMBDA {
    return total + pad(exp_bounded(load(z + i, lanes) - largest), lanes, 0.f);
  });
  return {largest, static_cast<float>(std::log(sum))};
}

// 0 where `probability` is, whatever the logarithm.
TW_INLINE Vec weighted(Vec probability, Vec logarithm) {
  return probability == 0.f ? probability : probability * logarithm;
}

struct Sums {
  double divergence = 0, entropy = 0, terms = 0;
};

// Replaces the student's logits with p, and the teacher's with the gradient's terms.
Sums compare(float* student, float* teacher, Softmax of_student, Softmax of_teacher, Index classes, float beta) {
  constexpr Index kRun = 32 * kLanes;  // of float32 sums
  Sums total;
  for (Index begin = 0; begin < classes; begin += kRun) {
    Vec divergence{}, entropy{}, terms{};
    float *p_out = student + begin, *term_out = teacher + begin;
    for_each_vector(std::min(kRun, classes - begin), [=, &divergence, &entropy, &terms](Index i, auto lanes) TW_LAMBDA {
      const Vec log_p = of_student.log_prob(load(p_out + i, lanes));
      const Vec log_q = of_teacher.log_prob(load(term_out + i, lanes));
      const Vec p = pad(exp_bounded(log_p), lanes, 0.f), q = pad(exp_bounded(log_q), lanes, 0.f);
      Vec term = -q;
      if (beta == 0) {
        divergence += weighted(q, log_q - log_p);
      } else if (beta == 1) {
        divergence += term = weighted(p, log_p - log_q);
      } else {
        const Vec log_m = log(max(splat(0x1p-126f), fma(q, splat(beta), p * (1 - beta))));
        term = weighted(p, log_p - log_m) * (1 - beta);
        divergence += fma(weighted(q, log_q - log_m), splat(beta), term);
      }
      entropy -= weighted(p, log_p);
      terms += term;
      store(p_out + i, p, lanes);
      store(term_out + i, term, lanes);
    });
    total.divergence += reduce_sum(divergence);
    total.entropy += reduce_sum(entropy);
    total.terms += reduce_sum(terms);
  }
  return total;
}

// With `differentiate`, the student's logits are replaced by their gradient times `dlosses` and `factor`.
void divergence_rows(Tensor logits, Tensor teacher_logits, Tensor mask, Tensor dlosses, Tensor losses, Tensor entropy,
                     Tensor factor, bool differentiate, float beta, float scale, float softcap, float teacher_scale,
                     float teacher_softcap) {
  const Index classes = logits.size(-1);
  const float multiplier = scale * (factor ? *factor.as<float>() : 1.f);
  parallel_for(logits.rows(), 8 * classes, [&](Index begin, Index end) {
    const Buffer<float> student(classes), teacher(classes);
    for (Index row = begin; row < end; ++row) {
      const bool counts = !mask || mask.as<Index>()[row];
      Sums sums;
      if (counts) {
        const Softmax of_student = stage(logits, row, scale, softcap, student.data());
        const Softmax of_teacher = stage(teacher_logits, row, teacher_scale, teacher_softcap, teacher.data());
        sums = compare(student.data(), teacher.data(), of_student, of_teacher, classes, beta);
      }
      losses.as<float>()[row] = static_cast<float>(sums.divergence);
      entropy.as<float>()[row] = static_cast<float>(sums.entropy);
      if (!differentiate) continue;
      with_float_type(logits.dtype, [&]<class T>(T) {
        T* out = logits.row<T>(row);
        if (!counts) return (void)std::fill_n(out, classes, T{});
        const float incoming = multiplier * (dlosses ? dlosses.as<float>()[row] : 1.f);
        const float on_p = static_cast<float>(-sums.terms), *p = student.data(), *terms = teacher.data();
        for_each_vector(classes, [=](Index i, auto lanes) TW_LAMBDA {
          Vec gradient = fma(load(p + i, lanes), splat(on_p), load(terms + i, lanes)) * incoming;
          if (softcap) {
            const Vec squashed = tanh(load(out + i, lanes) * (scale / softcap));
            gradient *= 1.f - squashed * squashed;
          }
          store(out + i, gradient, lanes);
        });
      });
    }
  });
}

TW_EXPORT(divergence_rows);

}  // namespace
}  // namespace tw::TW_ISA
