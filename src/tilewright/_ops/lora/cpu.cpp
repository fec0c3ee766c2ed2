// An adapter's dropout. The products around it are _kernels/product's.
#include "_kernels/dropout/hash.h"
#include "_kernels/simd/kernel.h"

namespace tw::TW_ISA {
namespace {

using dropout::mix;

// Writes `x` to `out`, or adds it, with zeros for the elements that this adapter drops.
void lora_drop(Tensor x, Tensor out, Tensor seed, Index adapter, int threshold, bool accumulate) {
  const Index width = x.size(-1);
  const Buffer<uint32_t> column_words(round_up(width, kLanes));
  uint32_t* const columns = column_words.data();
  for (Index i = 0; i < width; i += kLanes) {
    write_bytes(columns + i, mix((Bits)lane_numbers() + static_cast<uint32_t>(seed.as<int64_t>()[1] + i)));
  }
  const uint32_t first = mix(static_cast<uint32_t>(seed.as<int64_t>()[0] + adapter));
  with_float_type(x.dtype, [&]<class T>(T) {
    parallel_for(x.rows(), width, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const uint32_t word = mix(first + static_cast<uint32_t>(row));
        const T* source = x.row<T>(row);
        T* target = out.row<T>(row);
        for_each_vector(width, [=](Index i, auto lanes) TW_LAMBDA {
          const Ints bits = (Ints)(mix(read_bytes<Bits>(columns + i) ^ word) >> 8);
          const Vec value = bits >= threshold ? load(source + i, lanes) : Vec{};
          store(target + i, accumulate ? value + load(target + i, lanes) : value, lanes);
        });
      }
    });
  });
}

TW_EXPORT(lora_drop);

}  // namespace
}  // namespace tw::TW_ISA
