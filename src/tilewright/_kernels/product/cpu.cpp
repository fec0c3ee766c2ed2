// The matrix product. A task owns one block of the output and packs its own operands, so threads never wait for each
// other. A packed slab of the right operand stays in the L2 cache while strips of the left one pass through L1.
#include <cmath>
#include <cstdio>
#include <vector>

#include "_kernels/simd/gemm.h"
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

struct Block {
  const Product* product;
  Plan plan;
  Index row, rows, column, columns;
};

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
    const float* bias = p.epilogue.bias ? p.epilogue.bias + column : nullptr;
    const bool accumulate = p.epilogue.accumulate && static_cast<const void*>(sums) != out;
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

template <class T> void multiply_panels(const Block& block, Scratch& scratch) {
  using F = Factor<T>;
  const auto [product, plan, first_row, rows, column, columns] = block;
  const Product& p = *product;
  F *slab = reinterpret_cast<F*>(scratch.slab), *strips = reinterpret_cast<F*>(scratch.strips);
  const bool left_along = is_dense_along_depth(p.left, p.depth), right_along = is_dense_along_depth(p.right, p.depth);
  const bool in_place = plan.sums_in_output;
  const Index pitch = in_place ? p.out_stride : round_up(columns, kLanes);
  const Index slabs = ceil_div(steps_for<F>(p.depth), kSlabSteps), slab_depth = plan.depth;

  for (Index k = 0; k < p.depth; k += slab_depth) {
    const Index depth = std::min(slab_depth, p.depth - k), steps = steps_for<F>(depth);
    if (right_along)
      pack_panels_along<kTileColumns>(p.right.at<T>(column, k), p.right.line_stride, columns, depth, slab);
    else pack_across<kTileColumns, T>(p.right, column, columns, k, depth, slab);

    for (Index i = 0; i < rows; i += kTileRows) {
      const Index row = first_row + i, count = std::min<Index>(kTileRows, rows - i);
      float* sums =
          in_place ? static_cast<float*>(p.out) + row * pitch + column : scratch.sums + (slabs > 1 ? i * pitch : 0);
      const bool add = k > 0 || (in_place && p.epilogue.accumulate);
      if (left_along) {
        for (Index r = 0; r < count; ++r) pack_row(p.left.at<T>(row + r, k), depth, strips + r * kSlabSteps);
        multiply_strip(strips, kSlabSteps, 1, count, slab, columns, steps, sums, pitch, add);
      } else {
        if (i % kChunkRows == 0)
          pack_across<kTileRows, T>(p.left, row, std::min(kChunkRows, rows - i), k, depth, strips);
        const F* strip = strips + i % kChunkRows / kTileRows * panel_size<kTileRows>(steps);
        multiply_strip(strip, 1, kTileRows, count, slab, columns, steps, sums, pitch, add);
      }
      if (k + depth < p.depth || (in_place && !p.epilogue.bias)) continue;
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
      for (Index i = 0; i < round_up(depth, kLanes); ++i)
        target[i] = i < depth ? load_one(p.left.at<T>(row, k + i)) : 0.f;
    }
  }
}

// Few rows are multiplied a run of the depth at a time. The padding spreads rows over the cache's sets.
constexpr Index kRun = 2048, kRunPitch = kRun + 16, kSumsPitch = kFewRowsColumns + 16;
constexpr int kDotColumns = 4, kDotRows = kLanes == 16 ? 4 : 3;

template <int Rows, class T>
void add_dots(const float* left, const T* const* lines, Index ahead, Index depth, float* sums) {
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
  tile.for_each([=](int row, int lane, Vec sum)
                    TW_LAMBDA { sums[row * kSumsPitch + lane / kLanes] += reduce_sum(sum); });
}

// Few rows times columns that are each dense, as a linear layer's weights are: dot products.
template <class T> void sum_along(const Block& block, const float* left, Index k, Index depth, float* sums) {
  const Product& p = *block.product;
  for (Index column = 0; column < block.columns; column += kDotColumns) {
    const T* lines[kDotColumns];
    for (int i = 0; i < kDotColumns; ++i)
      lines[i] = p.right.at<T>(block.column + std::min(column + i, block.columns - 1), k);
    for (Index row = 0; row < p.rows; row += kDotRows) {
      with_count<kDotRows>(p.rows - row, [&]<int Rows>() {
        add_dots<Rows>(left + row * kRunPitch, lines, kDotColumns * p.right.line_stride, depth,
                       sums + row * kSumsPitch + column);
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
    for (int i = 0; i < kTogether; ++i)
      lines[i] = p.right.at<T>(block.column, first + k + std::min<Index>(i, count - 1));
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
  const auto sum = block.plan.kernel == Kernel::dot ? sum_along<T> : sum_across<T>;
  for (Index row = 0; row < p.rows; ++row)
    std::fill_n(scratch.sums + row * kSumsPitch, round_up(block.columns, kLanes), 0.f);
  for (Index k = 0; k < p.depth; k += kRun) {
    const Index depth = std::min(kRun, p.depth - k);
    widen_rows<T>(p, k, depth, scratch.slab, kRunPitch);
    sum(block, scratch.slab, k, depth, scratch.sums);
  }
  for (Index row = 0; row < p.rows; ++row)
    finish_row(p, row, block.column, block.columns, scratch.sums + row * kSumsPitch);
}

void multiply_dense(const Block& block) {
  const Product& p = *block.product;
  Scratch& scratch = thread_scratch();
  if (p.depth == 0) {
    std::fill_n(scratch.sums, block.columns, 0.f);
    for (Index i = 0; i < block.rows; ++i) finish_row(p, block.row + i, block.column, block.columns, scratch.sums);
    return;
  }
  with_float_type(p.dtype, [&]<class T>(T) {
    (block.plan.kernel == Kernel::panels ? multiply_panels<T> : multiply_few_rows<T>)(block, scratch);
  });
}

// Decodes the block's own columns of the right operand, and multiplies by those.
void multiply_decoded(Block block) {
  Product p = *block.product;
  const bool along = p.right.depth_stride == 1;
  const Index item = item_size(p.dtype), skipped = along ? 0 : block.column % kWholeBlocks;
  const Index rows = along ? block.columns : p.depth, width = along ? p.depth : skipped + block.columns;
  const Index pitch = round_up(width + 1, kWholeBlocks);
  Buffer<char> values(rows * pitch * item);
  for (Index row = 0; row < rows; ++row) {
    decode(*p.right.packed, along ? block.column + row : row, along ? 0 : block.column - skipped, width, p.dtype,
           values.data() + row * pitch * item);
  }
  p.right = {values.data() + skipped * item, along ? pitch : 1, along ? 1 : pitch};
  p.out = static_cast<char*>(p.out) + block.column * item_size(p.out_dtype);
  if (p.epilogue.bias) p.epilogue.bias += block.column;
  block.product = &p, block.column = 0;
  multiply_dense(block);
}

void multiply_block(const Block& block) {
  block.product->right.packed ? multiply_decoded(block) : multiply_dense(block);
}

// In multiply-adds. Reading an element of the right operand costs about as much as eight of them.
double cost_of(const Product& p) { return (p.rows + 8.0) * p.columns * (p.depth + 1.0) * (p.rows > 0); }

double threads_for(double cost) {
  constexpr double kCostPerThread = 1 << 17;
  return std::clamp<double>(cost / kCostPerThread, 1, thread_count());
}

void cut_into_blocks(const Product& p, const Plan& plan, std::vector<Block>& blocks) {
  const Index strips = ceil_div(p.rows, kTileRows), panels = ceil_div(p.columns, kTileColumns);
  const Index down = plan.down, across = plan.across;
  for (Index j = 0; j < across; ++j) {
    const Index column = panels * j / across * kTileColumns;
    const Index columns = std::min(p.columns, panels * (j + 1) / across * kTileColumns) - column;
    for (Index i = 0; i < down; ++i) {
      const Index row = strips * i / down * kTileRows,
                  rows = std::min(p.rows, strips * (i + 1) / down * kTileRows) - row;
      blocks.push_back({&p, plan, row, rows, column, columns});
    }
  }
}

// A single dense column is the transpose of a single row, which has the faster path.
void lay_column_flat(Product& p) {
  if (p.columns != 1 || p.out_stride != 1 || p.epilogue.bias || p.right.packed) return;
  std::swap(p.left, p.right);
  std::swap(p.rows, p.columns);
}

// a: (M, K) and out: (M, N), or both with a leading batch axis.
Product describe(const Tensor& a, const Operand& right, const Tensor& out, Index item, Epilogue epilogue) {
  Product p{.left = {item_address(a, item), a.stride(-2), a.stride(-1)},
            .right = right,
            .rows = out.size(-2),
            .columns = out.size(-1),
            .depth = a.size(-1),
            .out = item_address(out, item),
            .out_stride = out.stride(-2),
            .dtype = a.dtype,
            .out_dtype = out.dtype,
            .epilogue = epilogue};
  lay_column_flat(p);
  return p;
}

Operand dense_right(const Tensor& b, Index item) { return {item_address(b, item), b.stride(-1), b.stride(-2)}; }

Operand packed_right(const Packed* packed, bool along) {
  return {.line_stride = along ? 0 : 1, .depth_stride = along ? 1 : 0, .packed = packed};
}

template <class Right>
void multiply_batch(const Tensor& a, Right right_of, const Tensor& out, const Tensor& bias, bool accumulate) {
  if (!out.numel()) return;
  if (!accumulate) advise_huge_pages(out);
  Buffer<float> wide_bias(bias ? out.size(-1) : 0);
  if (bias) widen_vector(bias, out.size(-1), 0.f, 0.f, wide_bias.data());
  std::vector<Product> products(out.ndim == 3 ? out.size(0) : 1);
  for (size_t i = 0; i < products.size(); ++i)
    products[i] = describe(a, right_of(i), out, i, {wide_bias.data(), accumulate});
  multiply(products);
}

void matmul(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias, bool accumulate) {
  multiply_batch(a, [&](Index item) { return dense_right(b, item); }, out, bias, accumulate);
}

// The right operand is the matrix in `data`, or its transpose.
void matmul_packed(const Tensor& a, const Tensor& out, const Tensor& bias, bool accumulate, const Tensor& data,
                   const Tensor& scale, const Tensor& block_scales, bool transposed, bool has_infinity, int bits,
                   int mantissa, int exponent_bias, float largest, int nan_code, int block) {
  const Packed packed{.data = data.as<uint8_t>(),
                      .block_scales = block_scales.as<uint8_t>(),
                      .scale = *scale.as<float>(),
                      .row_bytes = data.size(1),
                      .row_blocks = block ? block_scales.size(1) : 0,
                      .element = {bits, mantissa, exponent_bias, largest, nan_code},
                      .has_infinity = has_infinity,
                      .block = block};
  multiply_batch(a, [&](Index) { return packed_right(&packed, transposed); }, out, bias, accumulate);
}

// Writes the kernel's number and its largest block to `found`, and the reason as text. `b` only lends its layout.
void matmul_plan(const Tensor& a, const Tensor& b, const Tensor& out, const Tensor& bias, bool is_packed,
                 const Tensor& found, const Tensor& reason) {
  const Packed packed{.element = {8, 3, 7, 448.f, 0}};
  const Product p =
      describe(a, is_packed ? packed_right(&packed, b.stride(0) == 1) : dense_right(b, 0), out, 0, {bias.as<float>()});
  const Plan chosen = plan(p, std::lround(threads_for(cost_of(p))));
  const Index numbers[] = {static_cast<Index>(chosen.kernel), ceil_div(p.rows, chosen.down),
                           ceil_div(p.columns, chosen.across), chosen.depth};
  std::ranges::copy(numbers, found.as<Index>());
  std::snprintf(reason.as<char>(), reason.numel(), "%s%s", chosen.reason,
                is_packed ? "; each task decodes its own columns" : "");
}

}  // namespace

Plan plan(const Product& p, Index threads) {
  Plan chosen{
      .kernel = Kernel::panels, .reason = "there are enough rows to repay packing the right operand", .depth = kRun};
  const bool along = is_dense_along_depth(p.right, p.depth);
  if (p.rows <= (along ? kFewRowsAlong : kFewRowsAcross)) {
    chosen.kernel = along ? Kernel::dot : Kernel::axpy;
    chosen.reason = "with so few rows, reading the right operand takes all the time";
  } else {
    chosen.sums_in_output = p.out_dtype == DType::f32 && p.columns % kLanes == 0;
    with_float_type(p.dtype, [&]<class T>(T) {
      const Index slabs = std::max<Index>(1, ceil_div(steps_for<Factor<T>>(p.depth), kSlabSteps));
      chosen.depth = round_up(ceil_div(p.depth, slabs), 32);
    });
  }

  // Blocks fit the scratch memory, and are cut further until the threads can share them evenly.
  const bool few_rows = chosen.kernel != Kernel::panels;
  const Index panels = ceil_div(p.columns, kTileColumns), most_down = few_rows ? 1 : ceil_div(p.rows, kTileRows);
  Index &down = chosen.down, &across = chosen.across;
  down = std::max<Index>(1, ceil_div(p.rows, kBlockRows));
  across = std::max<Index>(1, ceil_div(p.columns, few_rows && !p.right.packed ? kFewRowsColumns : kBlockColumns));
  while (down * across * 16 < round_up(down * across, threads) * 15) {
    // The right operand is the dearer one to pack again, so blocks are kept tall.
    if (across < panels && (down == most_down || 3 * p.columns * down > p.rows * across)) ++across;
    else if (down < most_down) ++down;
    else break;
  }
  return chosen;
}

void multiply(std::span<const Product> products) {
  double total = 0;
  for (const Product& p : products) total += cost_of(p);
  const double threads = threads_for(total);
  std::vector<Block> blocks;
  for (const Product& p : products) {
    if (p.rows && p.columns)
      cut_into_blocks(p, plan(p, std::max<Index>(1, std::lround(threads * cost_of(p) / total))), blocks);
  }
  if (threads < 2) std::for_each(blocks.begin(), blocks.end(), multiply_block);
  else parallel_tasks(blocks.size(), [&](Index task) { multiply_block(blocks[task]); });
}

TW_EXPORT(matmul);
TW_EXPORT(matmul_packed);
TW_EXPORT(matmul_plan);

}  // namespace tw::TW_ISA
