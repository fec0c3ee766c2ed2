// Products on Intel's matrix unit (AMX). Its tiles are 16 rows of 16 floats, or of 16 pairs of bfloat16.
#pragma once

#include "amx.h"
#include "gemm.h"

namespace tw::TW_ISA {

template <class F> struct LeftOperand {
  const F* data;
  Index row_stride, step_stride;
  LeftOperand after(Index steps) const { return {data + steps * step_stride, row_stride, step_stride}; }
};
template <class F> struct MatrixView {
  F* data;
  Index pitch;
};

#ifdef TW_AMX

template <int tile> TW_INLINE void start_tile(const float* sums, Index pitch, bool add) {
  if (add) load_tile<tile>(sums, pitch);
  else zero_tile<tile>();
}

// Up to 2×2 tiles of sums: a second row of tiles if kTall, and a second column if kWide.
template <bool kTall, bool kWide>
TW_INLINE void multiply_2x2_tiles(LeftOperand<BFloat16Pair> left, MatrixView<BFloat16Pair> right, Index steps,
                                  MatrixView<float> sums, bool add) {
  float* lower = sums.data + kAmxSide * sums.pitch;
  start_tile<0>(sums.data, sums.pitch, add);
  if (kWide) start_tile<1>(sums.data + kAmxSide, sums.pitch, add);
  if (kTall) start_tile<2>(lower, sums.pitch, add);
  if (kTall && kWide) start_tile<3>(lower + kAmxSide, sums.pitch, add);
  for (Index step = 0; step < steps; step += kAmxSide) {
    load_tile<4>(left.data + step, left.row_stride);
    load_tile<6>(right.data + step * right.pitch, right.pitch);
    add_tile_product<0, 4, 6>();
    if (kWide) load_tile<7>(right.data + step * right.pitch + kAmxSide, right.pitch), add_tile_product<1, 4, 7>();
    if (kTall)
      load_tile<5>(left.data + kAmxSide * left.row_stride + step, left.row_stride), add_tile_product<2, 5, 6>();
    if (kTall && kWide) add_tile_product<3, 5, 7>();
  }
  store_tile<0>(sums.data, sums.pitch);
  if (kWide) store_tile<1>(sums.data + kAmxSide, sums.pitch);
  if (kTall) store_tile<2>(lower, sums.pitch);
  if (kTall && kWide) store_tile<3>(lower + kAmxSide, sums.pitch);
}

// `rows` and `steps` are multiples of kAmxSide, and the left operand's steps are dense.
inline void multiply_on_amx(LeftOperand<BFloat16Pair> left, MatrixView<BFloat16Pair> right, Index rows, Index columns,
                            Index steps, MatrixView<float> sums, bool add) {
  for (Index row = 0; row < rows; row += 2 * kAmxSide) {
    for (Index column = 0; column < columns; column += 2 * kAmxSide) {
      with_count<2>((rows - row) / kAmxSide, [&]<int TileRows>() {
        with_count<2>(ceil_div(columns - column, kAmxSide), [&]<int TileColumns>() {
          multiply_2x2_tiles<TileRows == 2, TileColumns == 2>({left.data + row * left.row_stride, left.row_stride, 1},
                                                              {right.data + column, right.pitch}, steps,
                                                              {sums.data + row * sums.pitch + column, sums.pitch}, add);
        });
      });
    }
  }
}

#endif

}  // namespace tw::TW_ISA
