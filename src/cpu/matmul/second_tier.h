// The second tier of the float32 log product, on float64 vectors: see core/math/wide_factors.h.
#pragma once

#include <atomic>
#include <span>

#include "core/matmul/problems.h"
#include "cpu/base/simd.h"

namespace sparring::SPARRING_BACKEND {

// Whether it beats going term by term for `failed` vectors of the outputs of one matrix. The costs are instructions.
inline bool second_tier_pays(int64_t failed, int64_t rows, int64_t columns, int64_t depth) {
  const int64_t vectors = rows * ceil_div(columns, kLanes<float>);
  const int64_t packing = 48 * (rows + columns) / kLanes<float>;
  return 16 * failed * depth > (3 * vectors + packing) * depth + 128 * vectors + 50'000;
}

// Replaces the outputs that are NaN, of which each matrix has `failed` vectors. What this tier cannot certify, or does
// not pay for, goes term by term.
void run_second_tier(const Call& call, const Product<float>& product, std::span<const std::atomic<int64_t>> failed);

// Adds the shares of the outputs that have a wide quotient to to_b, in the chosen matrices. The quotients' bits are
// stored as floats.
void add_wide_shares(const Call& call, const Marginals<float>& problem, const Matrices<const float>& quotients,
                     std::span<const std::atomic<bool>> chosen);

}  // namespace sparring::SPARRING_BACKEND
