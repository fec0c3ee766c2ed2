// The matrix product. A task owns one block of the output and packs its own operands, so threads never wait for each
// other. A packed slab of the right operand stays in the L2 cache while strips of the left one pass through L1.
#include <cmath>
#include <vector>

#include "_simd/gemm.h"
#include "product.h"

namespace tw::TW_ISA {
namespace {

constexpr Index kSlabSteps = 256;
constexpr Index kBlockColumns = kLanes == 16 ? 512 : 256;  // a slab fills half of a typical L2 cache
constexpr Index kBlockRows = 172 * kTileRows;
constexpr Index kChunkRows = 8 * kTileRows;  // a transposed left operand is packed a few cache lines at a time

// With this few rows a product is bound by reading the right operand, and packing it would only add to that.
constexpr Index kFewRowsAlong = 16, kFewRowsAcross = 8;
constexpr Index kFewRowsColumns = 4096;  // memory is fastest in long runs

struct Block { const Product* product; Index row, rows, column, columns; };

struct Scratch {
  alignas(64) float slab[kSlabSteps * kBlockColumns];
  alignas(64) float strips[kChunkRows * kSlabSteps + kChunkRows * kLanes];
  alignas(64) float sums[kBlockRows * (kBlockColumns + kLanes)];
};

// Kept from call to call: fresh pages would cost a small product more than its arithmetic.
Scratch& thread_scratch() {
  static thread_local Buffer<Scratch> scratch(1);
  return scratch[0];
}

// Writes finished sums to the output. They may be the output itself, which then already holds what it accumulates.
void finish_row(const Product& p, Index row, Index column, Index count, const float* sums) {
  with_float_type(p.out_dtype, [&]<class T>(T) {
    T* out = static_cast<T*>(p.out) + row * p.out_stride + column;
    const float* bias = p.bias ? p.bias + column : nullptr;
    const bool accumulate = p.accumulate && static_cast<const void*>(sums) != out;
    for_each_vector(count, [=](Index i, auto lanes) TW_LAMBDA {
      Vec sum = load(sums + i, lanes);
      if (bias) sum += load(bias + i, lanes);
      if (accumulate) sum += load(out + i, lanes);
      store(out + i, sum, lanes);
    });
  });
}

bool is_dense_along_depth(const Operand& operand, Index depth) {
  return operand.line_index || (!operand.depth_index && (operand.depth_stride == 1 || depth == 1));
}

template <int Width, class T, class F>
void pack_across(const Operand& operand, Index line, Index lines, Index first, Index depth, F* panels) {
  pack_panels_across<Width>([=](Index k) { return operand.at<T>(line, first + k); }, lines, depth, panels);
}

template <class T> void multiply_packed(const Block& block, Scratch& scratch) {
  using F = Factor<T>;
  const auto [product, first_row, rows, column, columns] = block;
  const Product& p = *product;
  F *slab = reinterpret_cast<F*>(scratch.slab), *strips = reinterpret_cast<F*>(scratch.strips);
  const bool left_along = is_dense_along_depth(p.left, p.depth), right_along = is_dense_along_depth(p.right, p.depth);
  const bool in_place = p.out_dtype == DType::f32 && p.columns % kLanes == 0;
  const Index pitch = in_place ? p.out_stride : round_up(columns, kLanes);
  const Index slabs = ceil_div(steps_for<F>(p.depth), kSlabSteps), slab_depth = round_up(ceil_div(p.depth, slabs), 32);

  for (Index k = 0; k < p.depth; k += slab_depth) {
    const Index depth = std::min(slab_depth, p.depth - k), steps = steps_for<F>(depth);
    if (right_along) pack_panels_along<kTileColumns>(p.right.at<T>(column, k), p.right.line_stride, columns, depth, slab);
    else pack_across<kTileColumns, T>(p.right, column, columns, k, depth, slab);

    for (Index i = 0; i < rows; i += kTileRows) {
      const Index row = first_row + i, count = std::min<Index>(kTileRows, rows - i);
      float* sums = in_place ? static_cast<float*>(p.out) + row * pitch + column : scratch.sums + (slabs > 1 ? i * pitch : 0);
      const bool add = k > 0 || (in_place && p.accumulate);
      if (left_along) {
        for (Index r = 0; r < count; ++r) pack_row(p.left.at<T>(row + r, k), depth, strips + r * kSlabSteps);
        multiply_strip(strips, kSlabSteps, 1, count, slab, columns, steps, sums, pitch, add);
      } else {
        if (i % kChunkRows == 0) pack_across<kTileRows, T>(p.left, row, std::min(kChunkRows, rows - i), k, depth, strips);
        const F* strip = strips + i % kChunkRows / kTileRows * panel_size<kTileRows>(steps);
        multiply_strip(strip, 1, kTileRows, count, slab, columns, steps, sums, pitch, add);
      }
      if (k + depth < p.depth || (in_place && !p.bias)) continue;
      for (Index r = 0; r < count; ++r) finish_row(p, row + r, column, columns, sums + r * pitch);
    }
  }
}

// A run of each of a few left rows, as float32 with zeros up to a whole vector.
template <class T> void widen_rows(const Product& p, Index k, Index depth, float* target, Index pitch) {
  for (Index row = 0; row < p.rows; ++row, target += pitch) {
    if (is_dense_along_depth(p.left, p.depth)) {
      pack_row(p.left.at<T>(row, k), depth, target);
    } else {
      for (Index i = 0; i < round_up(depth, kLanes); ++i) target[i] = i < depth ? load_one(p.left.at<T>(row, k + i)) : 0.f;
    }
  }
}

// Few rows are multiplied a run of the depth at a time. The padding spreads rows over the cache's sets.
constexpr Index kRun = 2048, kRunPitch = kRun + 16, kSumsPitch = kFewRowsColumns + 16;
constexpr int kDotColumns = 4, kDotRows = kLanes == 16 ? 4 : 3;

template <int Rows, class T> void add_dots(const float* left, const T* const* lines, Index ahead, Index depth, float* sums) {
  Tile<Rows, kDotColumns> tile{};
  const auto step = [&](Index k, Index count) TW_LAMBDA {
#pragma GCC unroll 4
    for (int column = 0; column < kDotColumns; ++column) {
      __builtin_prefetch(lines[column] + k + ahead);
      const Vec right = load_up_to(lines[column] + k, count);
#pragma GCC unroll 4
      for (int row = 0; row < Rows; ++row) {
        tile.sums[row][column] = fma(load(left + row * kRunPitch + k), right, tile.sums[row][column]);
      }
    }
  };
  Index k = 0;
  for (; k + kLanes <= depth; k += kLanes) step(k, kLanes);
  if (k < depth) step(k, depth - k);
  tile.for_each([=](int row, int lane, Vec sum) TW_LAMBDA { sums[row * kSumsPitch + lane / kLanes] += reduce_sum(sum); });
}

// Few rows times columns that are each dense, as a linear layer's weights are: dot products.
template <class T> void sum_along(const Block& block, const float* left, Index k, Index depth, float* sums) {
  const Product& p = *block.product;
  for (Index column = 0; column < block.columns; column += kDotColumns) {
    const T* lines[kDotColumns];
    for (int i = 0; i < kDotColumns; ++i) lines[i] = p.right.at<T>(block.column + std::min(column + i, block.columns - 1), k);
    for (Index row = 0; row < p.rows; row += kDotRows) {
      with_count<kDotRows>(p.rows - row, [&]<int Rows>() {
        add_dots<Rows>(left + row * kRunPitch, lines, kDotColumns * p.right.line_stride, depth, sums + row * kSumsPitch + column);
      });
    }
  }
}

// Few rows times a right operand whose rows are dense: each of those is scaled and added.
template <class T> void sum_across(const Block& block, const float* left, Index first, Index depth, float* sums) {
  constexpr int kTogether = 4;  // more would evict each other when their stride is a power of two
  const Product& p = *block.product;
  for (Index k = 0; k < depth; k += kTogether) {
    const Index count = std::min<Index>(kTogether, depth - k), ahead = kTogether * p.right.depth_stride, rows = p.rows;
    const T* lines[kTogether];
    for (int i = 0; i < kTogether; ++i) lines[i] = p.right.at<T>(block.column, first + k + std::min<Index>(i, count - 1));
    for_each_vector(block.columns, [=](Index column, auto lanes) TW_LAMBDA {
      Vec right[kTogether];
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; ++i) {
        __builtin_prefetch(lines[i] + column + ahead, 0, 2);
        right[i] = i < count ? load(lines[i] + column, lanes) : Vec{};
      }
      for (Index row = 0; row < rows; ++row) {
        Vec sum{};
#pragma GCC unroll 8
        for (int i = 0; i < kTogether; ++i) sum = fma(splat(left[row * kRunPitch + k + i]), right[i], sum);
        float* total = sums + row * kSumsPitch + column;
        store(total, load(total) + sum);
      }
    });
  }
}

template <class T> void multiply_few_rows(const Block& block, Scratch& scratch) {
  static_assert(kFewRowsAlong * kRunPitch <= kSlabSteps * kBlockColumns);
  static_assert(kFewRowsAlong * kSumsPitch <= kBlockRows * kBlockColumns);
  const Product& p = *block.product;
  const auto sum = is_dense_along_depth(p.right, p.depth) ? sum_along<T> : sum_across<T>;
  for (Index row = 0; row < p.rows; ++row) std::fill_n(scratch.sums + row * kSumsPitch, round_up(block.columns, kLanes), 0.f);
  for (Index k = 0; k < p.depth; k += kRun) {
    const Index depth = std::min(kRun, p.depth - k);
    widen_rows<T>(p, k, depth, scratch.slab, kRunPitch);
    sum(block, scratch.slab, k, depth, scratch.sums);
  }
  for (Index row = 0; row < p.rows; ++row) finish_row(p, row, block.column, block.columns, scratch.sums + row * kSumsPitch);
}

bool has_few_rows(const Product& p) {
  return p.rows <= (is_dense_along_depth(p.right, p.depth) ? kFewRowsAlong : kFewRowsAcross);
}

void multiply_block(const Block& block) {
  const Product& p = *block.product;
  Scratch& scratch = thread_scratch();
  if (p.depth == 0) {
    std::fill_n(scratch.sums, block.columns, 0.f);
    for (Index i = 0; i < block.rows; ++i) finish_row(p, block.row + i, block.column, block.columns, scratch.sums);
    return;
  }
  with_float_type(p.dtype, [&]<class T>(T) { (has_few_rows(p) ? multiply_few_rows<T> : multiply_packed<T>)(block, scratch); });
}

// In multiply-adds. Reading an element of the right operand costs about as much as eight of them.
double cost_of(const Product& p) { return (p.rows + 8.0) * p.columns * (p.depth + 1.0) * (p.rows > 0); }

// Cuts a product into blocks that fit the scratch memory, and further until `threads` can share them evenly.
void cut_into_blocks(const Product& p, Index threads, std::vector<Block>& blocks) {
  const Index strips = ceil_div(p.rows, kTileRows), panels = ceil_div(p.columns, kTileColumns);
  const Index most_down = has_few_rows(p) ? 1 : strips;
  Index down = ceil_div(p.rows, kBlockRows), across = ceil_div(p.columns, has_few_rows(p) ? kFewRowsColumns : kBlockColumns);
  while (down * across * 16 < round_up(down * across, threads) * 15) {
    // The right operand is the dearer one to pack again, so blocks are kept tall.
    if (across < panels && (down == most_down || 3 * p.columns * down > p.rows * across)) ++across;
    else if (down < most_down) ++down;
    else break;
  }
  for (Index j = 0; j < across; ++j) {
    const Index column = panels * j / across * kTileColumns;
    const Index columns = std::min(p.columns, panels * (j + 1) / across * kTileColumns) - column;
    for (Index i = 0; i < down; ++i) {
      const Index row = strips * i / down * kTileRows, rows = std::min(p.rows, strips * (i + 1) / down * kTileRows) - row;
      blocks.push_back({&p, row, rows, column, columns});
    }
  }
}

// A single dense column is the transpose of a single row, which has the faster path.
void lay_column_flat(Product& p) {
  if (p.columns != 1 || p.out_stride != 1 || p.bias) return;
  std::swap(p.left, p.right);
  std::swap(p.rows, p.columns);
}

// a: (M, K), b: (K, N) and out: (M, N), or all three with a leading batch axis.
void matmul(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& out, bool accumulate) {
  if (!out.numel()) return;
  if (!accumulate) advise_huge_pages(out);
  Buffer<float> wide_bias(bias ? out.size(-1) : 0);
  if (bias) widen_vector(bias, out.size(-1), 0.f, 0.f, wide_bias.data());
  std::vector<Product> products(out.ndim == 3 ? out.size(0) : 1);
  for (size_t i = 0; i < products.size(); ++i) {
    products[i] = {.left = {item_address(a, i), a.stride(-2), a.stride(-1)},
                   .right = {item_address(b, i), b.stride(-1), b.stride(-2)},
                   .rows = out.size(-2), .columns = out.size(-1), .depth = a.size(-1),
                   .out = item_address(out, i), .out_stride = out.stride(-2),
                   .dtype = a.dtype, .out_dtype = out.dtype, .accumulate = accumulate, .bias = wide_bias.data()};
    lay_column_flat(products[i]);
  }
  multiply(products);
}

}  // namespace

void multiply(std::span<const Product> products) {
  constexpr double kCostPerThread = 1 << 17;
  double total = 0;
  for (const Product& p : products) total += cost_of(p);
  const double threads = std::clamp<double>(total / kCostPerThread, 1, thread_count());
  std::vector<Block> blocks;
  for (const Product& p : products) {
    if (p.rows && p.columns) cut_into_blocks(p, std::max<Index>(1, std::lround(threads * cost_of(p) / total)), blocks);
  }
  if (threads < 2) std::for_each(blocks.begin(), blocks.end(), multiply_block);
  else parallel_tasks(blocks.size(), [&](Index task) { multiply_block(blocks[task]); });
}

TW_EXPORT(matmul);

}  // namespace tw::TW_ISA
