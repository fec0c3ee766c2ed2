// The last step of a linear loss's backward. Its row kernels are cross_entropy's.
#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

// What no token contributed to stays 0 under any factor, such as that of a division by a count of 0.
void scale_and_round(Tensor sums, Tensor factor, Tensor result) {
  constexpr Index kPiece = 4096;
  const Index count = sums.numel();
  const float multiplier = *factor.as<float>();
  const bool streaming = prepare_output(result);
  with_float_type(result.dtype, [&]<class T>(T) {
    parallel_for(ceil_div(count, kPiece), kPiece, [&](Index begin, Index end) {
      const float* source = sums.as<float>() + begin * kPiece;
      T* target = result.as<T>() + begin * kPiece;
      for_each_vector(std::min(count, end * kPiece) - begin * kPiece, streaming, [=](Index i, auto lanes) TW_LAMBDA {
        prefetch_ahead(source + i);
        const Vec sum = load(source + i, lanes);
        store(target + i, sum == 0.f ? sum : sum * multiplier, lanes);
      });
      finish_streaming();
    });
  });
}

TW_EXPORT(scale_and_round);

}  // namespace
}  // namespace tw::TW_ISA
