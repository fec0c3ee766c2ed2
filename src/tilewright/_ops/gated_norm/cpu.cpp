// Gated RMSNorm. Short rows go a few at a time, so that one's square root overlaps the next one's sums.
#include "_kernels/norms/shared.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kLongestBatch = 8;

Index rows_in_batch(Index width) { return std::clamp<Index>(1024 / width, 1, kLongestBatch); }

// A tensor's rows in order. Finding one by its index takes divisions, which would cost a short row too much.
template <class T> class Rows {
 public:
  Rows(const Tensor& tensor, Index first) : tensor_(tensor), index_(first) {}

  TW_INLINE const T* next() {
    if (left_) {
      row_ += tensor_.stride(-2);
    } else {
      row_ = tensor_.row<T>(index_);
      left_ = tensor_.ndim < 2 ? 1 : tensor_.size(-2) - index_ % tensor_.size(-2);
    }
    ++index_, --left_;
    return row_;
  }

 private:
  const Tensor& tensor_;
  const T* row_ = nullptr;
  Index index_, left_ = 0;
};

template <class T> TW_INLINE float inverse_rms(const T* x, Index width, float eps) {
  return static_cast<float>(1 / std::sqrt(sum_squares(x, width) / width + eps));
}

void gated_rms_norm_forward(Tensor x, Tensor gate, Tensor weight, Tensor y, float eps) {
  if (x.numel() == 0) return;
  const Index width = x.size(-1), batch = rows_in_batch(width);
  Buffer<float> scales(width);
  widen_vector(weight, width, 0.f, 1.f, scales.data());
  const bool streaming = prepare_output(y);
  with_float_type(x.dtype, [&]<class T>(T) {
    parallel_for(x.rows(), 2 * width, [&](Index begin, Index end) {
      Rows<T> xs(x, begin), gates(gate, begin);
      for (Index first = begin; first < end; first += batch) {
        const Index count = std::min(batch, end - first);
        const T* sources[kLongestBatch];
        float rstds[kLongestBatch];
        for (Index row = 0; row < count; ++row) rstds[row] = inverse_rms(sources[row] = xs.next(), width, eps);
        for (Index row = 0; row < count; ++row) {
          const T *source = sources[row], *gate_row = gates.next();
          T* target = y.as<T>() + (first + row) * width;
          const float rstd = rstds[row], *scale = scales.data();
          const Index ahead = batch * width;
          for_each_vector(width, streaming, [=](Index i, auto lanes) TW_LAMBDA {
            prefetch_ahead(norms::beyond(source + i, ahead)), prefetch_ahead(gate_row + i);
            const Vec normed = load(source + i, lanes) * rstd * load(scale + i, lanes);
            store(target + i, normed * Silu::at(load(gate_row + i, lanes)).value, lanes);
          });
        }
      }
      finish_streaming();
    });
  });
}

template <class T> struct Backward {
  const Tensor &dy, &x, &gate, &dx, &dgate;
  const float* scales;
  float eps;
  bool streaming;

  // `dnormed` has room for a batch of rows, and `dweight` may be null.
  void run(Index begin, Index end, float* dnormed, float* dweight) const {
    const Index width = x.size(-1), batch = rows_in_batch(width), ahead = batch * width;
    Rows<T> dys(dy, begin), xs(x, begin), gates(gate, begin);
    for (Index first = begin; first < end; first += batch) {
      const Index count = std::min(batch, end - first);
      const T* sources[kLongestBatch];
      float rstds[kLongestBatch], projections[kLongestBatch];
      for (Index row = 0; row < count; ++row) rstds[row] = inverse_rms(sources[row] = xs.next(), width, eps);
      for (Index row = 0; row < count; ++row) {
        const T *source = sources[row], *gate_row = gates.next(), *incoming = dys.next();
        T* target = dgate.as<T>() + (first + row) * width;
        const float rstd = rstds[row], *scale = scales;
        float* kept = dnormed + row * width;
        const double sum = sum_vectors(width, [=](Vec projection, Index i, auto lanes) TW_LAMBDA {
          prefetch_ahead(norms::beyond(source + i, ahead)), prefetch_ahead(gate_row + i), prefetch_ahead(incoming + i);
          const Activated activated = Silu::at(load(gate_row + i, lanes));
          const Vec normed = load(source + i, lanes) * rstd, grad = load(incoming + i, lanes);
          const Vec scaled = grad * load(scale + i, lanes), inner = scaled * activated.value;
          store(target + i, scaled * normed * activated.slope, lanes);
          store(kept + i, inner, lanes);
          if (dweight) store(dweight + i, fma(grad * activated.value, normed, load(dweight + i, lanes)), lanes);
          return fma(inner, normed, projection);
        });
        projections[row] = static_cast<float>(sum / width);
      }
      for (Index row = 0; row < count; ++row) {
        const T* source = sources[row];
        T* target = dx.as<T>() + (first + row) * width;
        const float rstd = rstds[row], slope = -projections[row], *kept = dnormed + row * width;
        for_each_vector(width, streaming, [=](Index i, auto lanes) TW_LAMBDA {
          store(target + i, fma(load(source + i, lanes) * rstd, splat(slope), load(kept + i, lanes)) * rstd, lanes);
        });
      }
    }
  }
};

// Each band of rows has its own partial weight gradient, and the bands do not depend on the thread count.
void gated_rms_norm_backward(Tensor dy, Tensor x, Tensor gate, Tensor weight, Tensor dx, Tensor dgate, Tensor dweight,
                             float eps) {
  const Index rows = x.rows(), width = x.size(-1);
  if (width == 0) return;
  const Index band = std::min<Index>(128, std::max(rows / 32, ceil_div(1 << 14, width))), bands = ceil_div(rows, band);
  Buffer<float> scales(width);
  widen_vector(weight, width, 0.f, 1.f, scales.data());
  const norms::ParameterPartials partials(dweight ? bands : 0, width);
  const bool streaming = prepare_output(dx);  // two streamed outputs would evict each other
  advise_huge_pages(dgate);
  with_float_type(x.dtype, [&]<class T>(T) {
    const Backward<T> backward{dy, x, gate, dx, dgate, scales.data(), eps, streaming};
    parallel_for(bands, 2 * band * width, [&](Index begin, Index end) {
      Buffer<float> dnormed(rows_in_batch(width) * width);
      for (Index part = begin; part < end; ++part) {
        if (dweight) partials.clear(part);
        backward.run(part * band, std::min(rows, (part + 1) * band), dnormed.data(),
                     dweight ? partials.dweight(part) : nullptr);
      }
      finish_streaming();
    });
  });
  if (dweight) partials.sum_into(dweight, {});
}

TW_EXPORT(gated_rms_norm_forward);
TW_EXPORT(gated_rms_norm_backward);

}  // namespace
}  // namespace tw::TW_ISA
