// The register-blocked core of every matrix product. gemm_pack.h lays operands out for it.
//
//   using F = Factor<T>;
//   pack_panels_along<kTileColumns>(b, b_column_stride, columns, size_k, right);
//   pack_row(a + row * a_stride, size_k, left + row * pitch);  // each row; float32 rows can be read in place
//   Tile<kTileRows, kTileVectors> tile{};
//   tile.add_product(left, pitch, 1, right, kTileColumns, steps_for<F>(size_k));
//   tile.for_each([=](int row, int column, Vec sum) TW_LAMBDA { store(c + row * c_stride + column, sum); });
#pragma once

#include "gemm_pack.h"

namespace tw::TW_ISA {

// The largest tile whose sums, one row of the right operand and one broadcast fit in the registers.
#if defined(TW_MASKED_ACCESS) || defined(__aarch64__)
constexpr int kTileRows = 6, kTileVectors = 4;
#elif defined(TW_ISA_avx2)
constexpr int kTileRows = 6, kTileVectors = 2;
#else
constexpr int kTileRows = 4, kTileVectors = 2;
#endif
constexpr int kTileColumns = kTileVectors * kLanes;

TW_INLINE Vec broadcast(const float* factor) { return splat(*factor); }
TW_INLINE Vec multiply_add(Vec a, Vec b, Vec sum, float) { return fma(a, b, sum); }

#ifdef TW_ISA_avx512bf16
TW_INLINE Vec broadcast(const BFloat16Pair* factor) { return (Vec)(Bits{} + factor->bits); }
// The instruction takes subnormal inputs as zero.
TW_INLINE Vec multiply_add(Vec a, Vec b, Vec sum, BFloat16Pair) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#endif

// Rows × (Vectors · kLanes) float32 sums. Keep one in a local variable, so that it lives in registers.
template <int Rows, int Vectors> struct Tile {
  Vec sums[Rows][Vectors];

  // sums[row][column] += Σ left[row · row_stride + step · step_stride] · right[step · pitch + column]
  template <class F>
  TW_INLINE void add_product(const F* left, Index row_stride, Index step_stride, const F* right, Index pitch,
                             Index steps) {
#pragma GCC unroll 2
    for (; steps > 0; --steps, left += step_stride, right += pitch) {
      Vec right_row[Vectors];
#pragma GCC unroll 16
      for (int vector = 0; vector < Vectors; ++vector) right_row[vector] = read_bytes<Vec>(right + vector * kLanes);
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Vec factor = broadcast(left + row * row_stride);
#pragma GCC unroll 16
        for (int vector = 0; vector < Vectors; ++vector) {
          sums[row][vector] = multiply_add(factor, right_row[vector], sums[row][vector], F{});
        }
      }
    }
  }

  // Calls body(row, column, sum) on each vector. A body that takes `Vec& sum` may set it.
  template <class Body> TW_INLINE void for_each(Body body) {
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 16
      for (int vector = 0; vector < Vectors; ++vector) body(row, vector * kLanes, sums[row][vector]);
    }
  }
};

// Calls body.operator()<min(count, Most)>() for a count of at least 1: for the tiles at an edge.
template <int Most, class Body> TW_INLINE void with_count(Index count, Body&& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

template <int Rows, int Vectors, class F>
__attribute__((noinline)) void multiply_row_of_tiles(const F* left, Index row_stride, Index step_stride, const F* right,
                                                     Index tiles, Index steps, float* sums, Index pitch, bool add) {
  for (; tiles > 0; --tiles, right += steps * kTileColumns, sums += kTileColumns) {
    Tile<Rows, Vectors> tile{};
    tile.for_each([=](int row, int column, Vec) TW_LAMBDA {
      if (column % 16 == 0) __builtin_prefetch(sums + row * pitch + column, 1);
    });
    tile.add_product(left, row_stride, step_stride, right, kTileColumns, steps);
    if (add) tile.for_each([=](int row, int column, Vec& sum) TW_LAMBDA { sum += load(sums + row * pitch + column); });
    tile.for_each([=](int row, int column, Vec sum) TW_LAMBDA { store(sums + row * pitch + column, sum); });
  }
}

// sums = (sums if add) + left · right, for 1 to kTileRows rows of `left` and all the panels of
// kTileColumns columns. Whole vectors are written: a row of `sums` holds round_up(columns, kLanes).
template <class F>
void multiply_strip(const F* left, Index row_stride, Index step_stride, Index rows, const F* panels, Index columns,
                    Index steps, float* sums, Index pitch, bool add) {
  with_count<kTileRows>(rows, [&]<int Rows>() {
    const Index tiles = columns / kTileColumns, column = tiles * kTileColumns;
    multiply_row_of_tiles<Rows, kTileVectors>(left, row_stride, step_stride, panels, tiles, steps, sums, pitch, add);
    if (column == columns) return;
    with_count<kTileVectors>(ceil_div(columns - column, kLanes), [&]<int Vectors>() {
      multiply_row_of_tiles<Rows, Vectors>(left, row_stride, step_stride, panels + column * steps, 1, steps,
                                           sums + column, pitch, add);
    });
  });
}

}  // namespace tw::TW_ISA
