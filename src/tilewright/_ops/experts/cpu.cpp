// Grouped products, and the sort that makes the groups. cpu.py has checked sizes and ids.
#include <numeric>
#include <vector>

#include "_kernels/product/product.h"

namespace tw::TW_ISA {
namespace {

// A stable counting sort of the (token, choice) pairs. `sizes` starts as zeros.
void sort_by_expert(const Tensor& ids, const Tensor& weights, const Tensor& sizes, const Tensor& tokens,
                    const Tensor& positions, const Tensor& scales) {
  const Index *expert = ids.as<Index>(), count = ids.numel(), top_k = ids.size(1);
  Index* size = sizes.as<Index>();
  for (Index choice = 0; choice < count; ++choice) ++size[expert[choice]];
  std::vector<Index> next(sizes.numel());
  std::exclusive_scan(size, size + sizes.numel(), next.begin(), Index{0});
  for (Index choice = 0; choice < count; ++choice) {
    const Index row = next[expert[choice]]++;
    positions.as<int32_t>()[choice] = static_cast<int32_t>(row);
    tokens.as<int32_t>()[row] = static_cast<int32_t>(choice / top_k);
    scales.as<float>()[row] = weights.as<float>()[choice];
  }
}

// Multiplies describe(expert, first row, rows) for every expert.
template <class Describe> void multiply_groups(const Tensor& sizes, Describe describe) {
  std::vector<Product> products;
  for (Index expert = 0, first = 0; expert < sizes.numel(); first += sizes.as<Index>()[expert++]) {
    products.push_back(describe(expert, first, sizes.as<Index>()[expert]));
  }
  multiply(products);
}

// The rows of x from `first` on, or those that `tokens` names from there on, along an operand's MN axis.
Operand rows_as_mn(const Tensor& x, const Tensor& tokens, Index first) {
  if (tokens) return {x.data, x.stride(0), 1, tokens.as<int32_t>() + first};
  return {item_address(x, first), x.stride(0), 1};
}

// The same rows along its K axis.
Operand rows_as_k(const Tensor& x, const Tensor& tokens, Index first) {
  const Operand rows = rows_as_mn(x, tokens, first);
  return {rows.data, 1, rows.mn_stride, nullptr, rows.mn_index};
}

template <class Right>
void multiply_rows(const Tensor& sizes, const Tensor& x, const Tensor& tokens, const Tensor& out, bool accumulate,
                   Right right_of) {
  if (out.stride(0) == out.size(1)) advise_huge_pages(out);
  multiply_groups(sizes, [&](Index expert, Index first, Index rows) -> Product {
    return {.left = rows_as_mn(x, tokens, first),
            .right = right_of(expert),
            .rows = rows,
            .columns = out.size(1),
            .size_k = x.size(1),
            .out = item_address(out, first),
            .out_stride = out.stride(0),
            .dtype = x.dtype,
            .out_dtype = out.dtype,
            .epilogue = {.accumulate = accumulate}};
  });
}

void grouped_product(const Tensor& sizes, const Tensor& x, const Tensor& tokens, const Tensor& weights,
                     const Tensor& out, bool accumulate) {
  multiply_rows(sizes, x, tokens, out, accumulate, [&](Index expert) -> Operand {
    return {item_address(weights, expert), weights.stride(2), weights.stride(1)};
  });
}

void grouped_product_packed(const Tensor& sizes, const Tensor& x, const Tensor& tokens, const Tensor& out,
                            bool accumulate, bool transposed, const Packed& stack) {
  std::vector<Packed> chosen;
  chosen.reserve(sizes.numel());  // the products point into it
  multiply_rows(sizes, x, tokens, out, accumulate,
                [&](Index expert) { return packed_right(&chosen.emplace_back(stack.matrix(expert)), transposed); });
}

// out[expert] = left[its rows]ᵀ · right[its rows]
void grouped_weight_gradient(const Tensor& sizes, const Tensor& left, const Tensor& left_tokens, const Tensor& right,
                             const Tensor& right_tokens, const Tensor& out) {
  advise_huge_pages(out);
  multiply_groups(sizes, [&](Index expert, Index first, Index rows) -> Product {
    return {.left = rows_as_k(left, left_tokens, first),
            .right = rows_as_k(right, right_tokens, first),
            .rows = out.size(1),
            .columns = out.size(2),
            .size_k = rows,
            .out = item_address(out, expert),
            .out_stride = out.stride(1),
            .dtype = left.dtype,
            .out_dtype = out.dtype};
  });
}

TW_EXPORT(sort_by_expert);
TW_EXPORT(grouped_product);
TW_EXPORT(grouped_product_packed);
TW_EXPORT(grouped_weight_gradient);

}  // namespace
}  // namespace tw::TW_ISA
