// A few rows times a right operand whose columns are each dense, as a linear layer's weights are. It is decoded in
// registers as it streams in from memory, and the left rows are put in whatever order the decoding gives.
//
// A codec takes kStep weights at a time, from kBytes bytes. It has registers for kSums sums and up to kRows rows.
//   prepare(product, row, k, size_k, steps)  lays a left row out as its `Left`s
// A reader applies it, with whatever scales there are:
//   start(k, size_k)                         before a part of K; gives how many columns of a stream `fetch` may take
//   fetch(stream, column, columns)           before those columns
//   add(step, is_rest, stream, nth, ...)     adds a step of the nth of them to each row's sums
//   scale(sums, column, columns)             finishes some columns' sums
#pragma once

#include "_kernels/formats/packing.h"
#include "_kernels/simd/reduce_four.h"
#include "cpu_blocks.h"

namespace tw::TW_ISA {

// A task reads its columns as this many runs, far apart. Neighbouring columns side by side, or a single run, get only
// 80 to 90% of a core's bandwidth from small pages.
constexpr int kStreams = 4;

// The right operand's bytes.
struct Lines {
  const uint8_t* data;
  Index pitch, bits;
};

// For the codecs that give floats.
template <int kVectors> struct Floats {
  static constexpr Index kStep = kVectors * kLanes;
  struct Left {
    Vec vectors[kVectors];
  };

  static void prepare(const Product& p, Index row, Index k, Index size_k, Left* steps) {
    float* values = reinterpret_cast<float*>(steps);
    widen_left(p, row, k, size_k, values);
    std::fill(values + size_k, values + round_up(size_k, kStep), 0.f);
  }

  static TW_INLINE Vec dot(const Left& weights, const Left& left) {
    Vec sum = weights.vectors[0] * left.vectors[0];
#pragma GCC unroll 8
    for (int i = 1; i < kVectors; ++i) sum = fma(weights.vectors[i], left.vectors[i], sum);
    return sum;
  }
};

// One part of K, of a task's columns.
struct Pass {
  const uint8_t* streams[kStreams];
  const uint8_t* end;  // of the whole operand
  Index pitch, steps, rest_bytes, ahead;
  Index left_pitch;
};

// A column's last step, with zeros after its own bytes.
template <Index kBytes> struct Rest {
  alignas(64) uint8_t bytes[round_up(kBytes, kVectorBytes)];

  TW_INLINE Rest(const uint8_t* source, const Pass& pass) {
    if (pass.end - source < Index{sizeof bytes}) [[unlikely]] {
      std::memcpy(std::memset(bytes, 0, sizeof bytes), source, pass.rest_bytes);
      return;
    }
    const Bytes places = (Bytes)(lane_numbers() * 0x04040404 + 0x03020100);
    for (Index i = 0; i < kBytes; i += kVectorBytes)
      write_bytes(bytes + i, read_bytes<Bytes>(source + i) & (Bytes)(places + uint8_t(i) < uint8_t(pass.rest_bytes)));
  }
};

// Adds to sums[row][i][stream], for `count` columns of each stream from its `first` on.
template <int Rows, class Reader>
__attribute__((noinline)) void sum_streams(const Reader reader, const Pass pass, const typename Reader::Left* left,
                                           Index first, Index count, float* sums) {
  constexpr int kTogether = std::bit_floor<unsigned>(std::clamp(Reader::kSums / Rows, 1, kStreams));
  for (Index nth = 0; nth < count; ++nth) {
    Vec finished[Rows][kStreams];
#pragma GCC unroll 1
    for (int some = 0; some < kStreams; some += kTogether) {
      Vec totals[kTogether][Rows] = {};
      const auto each = [&](auto body) TW_LAMBDA {
#pragma GCC unroll 4
        for (int i = 0; i < kTogether; ++i) body(some + i, totals[i]);
      };
      Index at = (first + nth) * pass.pitch;
      for (Index step = 0; step < pass.steps; ++step, at += Reader::kBytes) {
        each([&](int stream, Vec(&own)[Rows]) TW_LAMBDA {
          __builtin_prefetch(pass.streams[stream] + at + pass.ahead);
          reader.add(step, false, stream, nth, pass.streams[stream] + at, left + step, pass.left_pitch, own);
        });
      }
      if (pass.rest_bytes) {
        each([&](int stream, Vec(&own)[Rows]) TW_LAMBDA {
          __builtin_prefetch(pass.streams[stream] + at + pass.ahead);
          const Rest<Reader::kBytes> rest(pass.streams[stream] + at, pass);
          reader.add(pass.steps, true, stream, nth, rest.bytes, left + pass.steps, pass.left_pitch, own);
        });
      }
      each([&](int stream, Vec(&own)[Rows]) TW_LAMBDA {
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) finished[row][stream] = own[row];
      });
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      float* target = sums + row * kSumsPitch + (first + nth) * kStreams;
      write_bytes(target, read_bytes<FourSums>(target) + reduce_four(finished[row]));
    }
  }
}

template <class Reader> void multiply_dots(const Block& block, const Lines lines, Reader reader) {
  using Left = typename Reader::Left;
  constexpr Index kAhead = 2048;
  const Product& p = *block.product;
  Scratch& scratch = thread_scratch();
  const Index block_k = block.plan->block_k, left_pitch = ceil_div(block_k, Reader::kStep) + 1;
  const PreparedLeft<Left> prepared(block, p.rows * left_pitch, scratch);

  // The last streams start early, so that all are as long.
  const Index length = ceil_div(block.columns, kStreams);
  const auto start_of = [&](int stream) { return std::min(stream * length, block.columns - length); };
  // The streams' first bytes, which no step fetches ahead, arrive while the rows are laid out.
  for (Index byte = 0; byte < std::min(kAhead, length * lines.pitch); byte += 64) {
    for (int stream = 0; stream < kStreams; ++stream)
      __builtin_prefetch(lines.data + (block.column + start_of(stream)) * lines.pitch + byte);
  }
  for (int stream = 0; stream < kStreams && p.right.packed; ++stream)
    prefetch_blocks(*p.right.packed, block.column + start_of(stream), 0, 128);
  for (Index row = 0; row < p.rows; ++row) std::fill_n(scratch.sums + row * kSumsPitch, kStreams * length, 0.f);
  for (Index k = 0; k < p.size_k; k += block_k) {
    const Index size_k = std::min(block_k, p.size_k - k), bytes = ceil_div(size_k * lines.bits, 8);
    Left* left = prepared.part(k / block_k);
    for (Index row = 0; row < p.rows && !prepared.ready; ++row)
      Reader::prepare(p, row, k, size_k, left + row * left_pitch);
    Pass pass{.end = lines.data + (p.columns - 1) * lines.pitch + ceil_div(p.size_k * lines.bits, 8),
              .pitch = lines.pitch,
              .steps = size_k / Reader::kStep,
              .rest_bytes = bytes - size_k / Reader::kStep * Reader::kBytes,
              .ahead = bytes == lines.pitch && p.rows <= Reader::kRows ? kAhead : ceil_div(kAhead, bytes) * lines.pitch,
              .left_pitch = left_pitch};
    for (int stream = 0; stream < kStreams; ++stream)
      pass.streams[stream] = lines.data + (block.column + start_of(stream)) * lines.pitch + k * lines.bits / 8;
    // Later rows find the columns in the nearest cache.
    const Index most = std::min(reader.start(k, size_k), p.rows <= Reader::kRows ? length : ceil_div(2048, bytes));
    for (Index first = 0; first < length; first += most) {
      const Index count = std::min(most, length - first);
      for (int stream = 0; stream < kStreams; ++stream)
        reader.fetch(stream, block.column + start_of(stream) + first, count);
      for (Index row = 0; row < p.rows; row += Reader::kRows) {
        with_count<Reader::kRows>(p.rows - row, [&]<int Rows>() {
          sum_streams<Rows>(reader, pass, left + row * left_pitch, first, count, scratch.sums + row * kSumsPitch);
        });
      }
    }
  }
  for (Index row = 0; row < p.rows; ++row) {
    for_each_vector(length, [&](Index i, auto lanes) TW_LAMBDA {
      const Vec* sums = reinterpret_cast<const Vec*>(scratch.sums + row * kSumsPitch + i * kStreams);
      const Vec even[] = {alternate<0>(sums[0], sums[1]), alternate<0>(sums[2], sums[3])},
                odd[] = {alternate<1>(sums[0], sums[1]), alternate<1>(sums[2], sums[3])};
      store(scratch.decoded + start_of(0) + i, alternate<0>(even[0], even[1]), lanes);
      store(scratch.decoded + start_of(1) + i, alternate<0>(odd[0], odd[1]), lanes);
      store(scratch.decoded + start_of(2) + i, alternate<1>(even[0], even[1]), lanes);
      store(scratch.decoded + start_of(3) + i, alternate<1>(odd[0], odd[1]), lanes);
    });
    reader.scale(scratch.decoded, block.column, block.columns);
    finish_row(p, row, block.column, block.columns, scratch.decoded);
  }
}

}  // namespace tw::TW_ISA
