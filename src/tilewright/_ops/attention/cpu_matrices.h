// Small matrices in scratch memory: filling them from rows of any dtype, and multiplying them.
// F is the factor of gemm.h: a float, or a pair of bfloat16 along the axis that a product sums over.
#pragma once

#include "_kernels/formats/float8.h"
#include "_kernels/simd/amx_gemm.h"
#include "cpu_problem.h"

namespace tw::TW_ISA::attention {

template <class F> constexpr bool kPaired = kDepthPerStep<F> == 2;

// The pitch is an odd number of cache lines, so that reading down a column uses every cache set.
template <class F> struct Matrix {
  Index pitch;
  Buffer<F> memory;
  Matrix(Index rows, Index columns) : pitch((ceil_div(columns, 16) | 1) * 16), memory(round_up(rows, kLanes) * pitch) {}
  TW_INLINE F* operator[](Index row) const { return memory.data() + row * pitch; }
};

// target[i] = the row at address(i), for i in `rows`, counted from its start. Up to `ahead` more rows are prefetched.
template <class F, class Address>
void pack_rows(DType dtype, Address address, Range rows, Index width, const Matrix<F>& target, Index ahead = 0) {
  const auto for_each_row = [&]<class T>(T, auto pack) TW_LAMBDA {
    for (Index i = 0; i < rows.size(); ++i) {
      if (i < ahead) {
        const char* later = address(rows.end + i);
        for (size_t byte = 0; byte < width * sizeof(T); byte += 64) __builtin_prefetch(later + byte, 0, 2);
      }
      pack(reinterpret_cast<const T*>(address(rows.begin + i)), target[i]);
    }
  };
  if (is_float8(dtype)) {
    return with_float8(dtype, [&](auto format) {
      for_each_row(uint8_t{}, [=](const uint8_t* codes, F* row) TW_LAMBDA {
        format.widen_row(codes, width, reinterpret_cast<std::conditional_t<kPaired<F>, BFloat16, float>*>(row));
      });
    });
  }
  with_float_type(dtype, [&]<class T>(T) {
    if constexpr (!kPaired<F> || std::is_same_v<T, BFloat16>)
      for_each_row(T{}, [=](const T* source, F* row) TW_LAMBDA { pack_row(source, width, row); });
  });
}

template <class Address>
void unpack_rows(const Matrix<float>& source, float factor, DType dtype, Address address, Range rows, Index width) {
  with_float_type(dtype, [&]<class T>(T) {
    for (Index i = 0; i < rows.size(); ++i) {
      T* target = reinterpret_cast<T*>(address(rows.begin + i));
      const float* values = source[i];
      for_each_vector(width,
                      [=](Index j, auto lanes) TW_LAMBDA { store(target + j, load(values + j) * factor, lanes); });
    }
  });
}

// target[column][row] = source[row][column], with zeros up to a whole vector of rows.
template <class F> void transpose_into(const Matrix<F>& source, Index rows, Index columns, const Matrix<F>& target) {
  std::memset(source[rows], 0, (round_up(rows, kLanes) - rows) * source.pitch * sizeof(F));
  const Index from_pitch = source.pitch, to_pitch = target.pitch;
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      const F* from = source[row] + column;
      F* to = target[column] + row;
      Vec subtile[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) subtile[i] = read_bytes<Vec>(from + i * from_pitch);
      transpose(subtile);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) write_bytes(to + i * to_pitch, subtile[i]);
    }
  }
}

// Packed rows, ready for a product that sums over them. Floats are so already; pairs are made anew, across rows.
template <class F> struct PairedRows {
  Matrix<F> pairs;
  PairedRows(Index rows, Index width) : pairs(kPaired<F> ? steps_for<F>(rows) : 0, width) {}

  const Matrix<F>& of(const Matrix<F>& source, [[maybe_unused]] Index rows, [[maybe_unused]] Index width) const {
    if constexpr (!kPaired<F>) return source;
    for (Index row = 0; row < rows; row += 2) {
      const auto *first = reinterpret_cast<const BFloat16*>(source[row]), *second = first + 2 * source.pitch;
      F* target = pairs[row / 2];
      for (Index i = 0; i < width; i += kLanes)
        write_bytes(target + i, pair_up(load(first + i), row + 1 < rows ? load(second + i) : Vec{}));
    }
    return pairs;
  }
};

// Packed rows as the left operand of a product that sums over them. AMX wants each column's pairs side by side.
template <class F> struct LeftFromRows {
  PairedRows<F> paired;
  Matrix<F> transposed;
  LeftFromRows(Index rows, Index width) : paired(rows, width), transposed(kPaired<F> ? width : 0, steps_for<F>(rows)) {}

  LeftOperand<F> of(const Matrix<F>& source, Index rows, Index width) const {
    const Matrix<F>& steps = paired.of(source, rows, width);
    if (!kPaired<F> || !has_amx()) return {steps[0], 1, steps.pitch};
    transpose_into(steps, steps_for<F>(rows), width, transposed);
    return {transposed[0], transposed.pitch, 1};
  }
};

// A vector of factors, from one step's vectors of values.
template <class F> TW_INLINE Vec to_factors(const Vec (&values)[kDepthPerStep<F>]) {
#ifdef TW_ISA_avx512bf16
  if constexpr (kPaired<F>) {
    const __m512i order = (__m512i)(lane_numbers() * 0x10001 + 0x100000);
    return (Vec)_mm512_permutexvar_epi16(order, (__m512i)_mm512_cvtne2ps_pbh(values[1], values[0]));
  }
#endif
  return values[0];
}

// Stores a vector of values at a column of a row whose factors run along it.
template <class F> TW_INLINE void store_in_row(F* row, Index column, Vec values) {
  store(reinterpret_cast<std::conditional_t<kPaired<F>, BFloat16, float>*>(row) + column, values);
}

template <int Rows, int Vectors, class F>
__attribute__((noinline)) void multiply_tiles(LeftOperand<F> left, MatrixView<F> right, Index tiles, Index steps,
                                              MatrixView<float> sums, bool add) {
  const Index pitch = sums.pitch;
  for (float* at = sums.data; tiles > 0; --tiles, left.data += Rows * left.row_stride, at += Rows * pitch) {
    Tile<Rows, Vectors> tile{};
    tile.add_product(left.data, left.row_stride, left.step_stride, static_cast<const F*>(right.data), right.pitch,
                     steps);
    if (add) tile.for_each([=](int row, int column, Vec& sum) TW_LAMBDA { sum += load(at + row * pitch + column); });
    tile.for_each([=](int row, int column, Vec sum) TW_LAMBDA { store(at + row * pitch + column, sum); });
  }
}

template <class F>
void multiply_on_vectors(LeftOperand<F> left, MatrixView<F> right, Index rows, Index columns, Index steps,
                         MatrixView<float> sums, bool add) {
  // A last tile of one or two rows would wait on its own latency, so it shares the rows of the tile before.
  const Index rest = rows % kTileRows + (rows > kTileRows && rows % kTileRows && rows % kTileRows < 3 ? kTileRows : 0);
  const Index middle = rest > kTileRows ? rest / 2 : 0;
  for (Index column = 0; column < columns; column += kTileColumns) {
    Index row = 0;
    for (const Index count : {rows - rest, middle, rest - middle}) {
      if (count == 0) continue;
      const LeftOperand<F> left_rows{left.data + row * left.row_stride, left.row_stride, left.step_stride};
      const MatrixView<float> target{sums.data + row * sums.pitch + column, sums.pitch};
      with_count<kTileRows>(count, [&]<int Rows>() {
        with_count<kTileVectors>(ceil_div(columns - column, kLanes), [&]<int Vectors>() {
          multiply_tiles<Rows, Vectors>(left_rows, MatrixView<F>{right.data + column, right.pitch}, count / Rows, steps,
                                        target, add);
        });
      });
      row += count;
    }
  }
}

// sums = (sums if add) + left · right, in whole vectors of columns.
template <class F>
void multiply(LeftOperand<F> left, MatrixView<F> right, Index rows, Index columns, Index steps, MatrixView<float> sums,
              bool add) {
#ifdef TW_AMX
  if constexpr (kPaired<F>) {
    const Index whole_rows = rows / kAmxSide * kAmxSide, whole_steps = steps / kAmxSide * kAmxSide;
    if (has_amx() && whole_rows && whole_steps) {
      multiply_on_amx(left, right, whole_rows, columns, whole_steps, sums, add);
      const MatrixView<F> rest{right.data + whole_steps * right.pitch, right.pitch};
      if (steps > whole_steps)
        multiply_on_vectors(left.after(whole_steps), rest, whole_rows, columns, steps - whole_steps, sums, true);
      left.data += whole_rows * left.row_stride, sums.data += whole_rows * sums.pitch, rows -= whole_rows;
    }
  }
#endif
  if (rows) multiply_on_vectors(left, right, rows, columns, steps, sums, add);
}

// The part of `whole` that covers `some`, in multiples of what a product takes at a time, counted from its start.
template <class F> Range aligned_cover(Range some, Range whole) {
  const Index multiple = kDepthPerStep<F> * (kPaired<F> && has_amx() ? kAmxSide : 1);
  some = some.within(whole);
  if (some.size() == 0) return some;
  return whole.within(
      {some.begin - (some.begin - whole.begin) % multiple, whole.begin + round_up(some.end - whole.begin, multiple)});
}

}  // namespace tw::TW_ISA::attention
