// The last step of a linear loss's backward. Its row kernels are cross_entropy's.
#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

// `factor` has one value, or one for each row of `sums`. `result` may be `sums`.
// What no token contributed to stays 0 under any factor, such as that of a division by a count of 0.
void scale_and_round(Tensor sums, Tensor factor, Tensor result) {
  constexpr Index kPiece = 4096;
  if (!sums.numel()) return;
  const Index width = sums.numel() / factor.numel(), pieces = ceil_div(width, kPiece);
  const bool streaming = result.data != sums.data && prepare_output(result);
  with_float_type(result.dtype, [&]<class T>(T) {
    parallel_for(factor.numel() * pieces, std::min(width, kPiece), [&](Index begin, Index end) {
      for (Index piece = begin; piece < end; ++piece) {
        const Index row = piece / pieces, first = piece % pieces * kPiece;
        const float multiplier = factor.as<float>()[row], *source = sums.as<float>() + row * width + first;
        T* target = result.as<T>() + row * width + first;
        for_each_vector(std::min(kPiece, width - first), streaming, [=](Index i, auto lanes) TW_LAMBDA {
          prefetch_ahead(source + i);
          const Vec sum = load(source + i, lanes);
          store(target + i, sum == 0.f ? sum : sum * multiplier, lanes);
        });
      }
      finish_streaming();
    });
  });
}

TW_EXPORT(scale_and_round);

}  // namespace
}  // namespace tw::TW_ISA
