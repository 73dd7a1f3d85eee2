// The gate as the epilogue of an expert's first product.
#pragma once

#include "cuda/blocks/gate_pieces.cuh"
#include "cuda/blocks/kernels.cuh"
#include "cuda/gemm/tile.cuh"

namespace sparring::cuda::blocks {

// Each 128 columns of a tile are the g and u of 64 units: see `RowOrder`. They are rounded and pass through a warp's
// 4 KiB of shared memory, so that a lane gets 8 units of a row and one short loop holds every activation.
//
// All rows have whole pieces, and so has the number of units. `before` may be absent.
struct GateEpilogue {
  ExpertFormula formula;
  AnyMatrices before, hidden;

  // `own_target` is that of the warp's row lane % 16, and negative if there is none.
  template <class Element, class Shape>
  __device__ __forceinline__ void take(float* staging, const AnyMatrices& bias, const typename Shape::Sums& sums,
                                       int own_target, int left) const {
    const unsigned rows = shared_address(staging);
#pragma unroll 1
    for (int half = 0; half < Shape::kTokens / 128; ++half) {
      const int unit = left / 2 + half * 64;
      if (unit >= hidden.columns) break;
      __syncwarp();
      with_constant<Shape::kTokens / 128>(half, [&]<int Half>() {
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const auto pair = [&](int item) {
            const uint32_t* first = &sums[0][64 * Half + 8 * n + 2 * item];
            return pack_pair<Element>(__uint_as_float(first[0]), __uint_as_float(first[1]));
          };
          asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4}; // half %5" ::"r"(
                           rows + place(lane() % 16, 2 * n + lane() / 16)),
                       "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3)), "n"(Half)
                       : "memory");
        }
      });
      __syncwarp();
      finish_units<Element>(rows, bias, own_target, unit + lane() % 8 * 8);
    }
  }

 private:
  using Runs = GateRuns<float, 8>;

  __device__ __forceinline__ static unsigned place(int row, int piece) { return row * 256 + 16 * (piece ^ row % 8); }

  template <class Element>
  __device__ __forceinline__ void finish_units(unsigned rows, const AnyMatrices& bias, int own_target, int unit) const {
    const auto inner = static_cast<int>(hidden.columns);
    const auto column_of = [&](int run) { return Runs::column_of(formula.gate, inner, unit, run); };
    Runs biases{};
    if (bias && unit < inner) {
#pragma unroll
      for (int n = 0; n < 16; ++n)
        biases.item[n / 8][n % 8] = static_cast<float>(bias.as<const Element>()(0, 0, column_of(n / 8) + n % 8));
    }
#pragma unroll 1
    for (int row = lane() / 8; row < 16; row += 4) {
      const int target = __shfl_sync(kWholeWarp, own_target, row);
      if (target < 0 || unit >= inner) continue;
      Runs runs;
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const int piece = Runs::column_of(formula.gate, 64, lane() % 8 * 8, run) / 8;
        auto stored = load_run<8>(&shared_at<Element>(rows + place(row, piece)));
        if (bias) {
          runs.take(run, stored);
#pragma unroll
          for (int n = 0; n < 8; ++n) runs.item[run][n] += biases.item[run][n];
          stored = rounded_run<8, Element>(runs.item[run]);
        }
        runs.take(run, stored);
        if (before)
          *reinterpret_cast<uint4*>(line<Element>(before, target) + column_of(run)) = reinterpret_bits<uint4>(stored);
      }
      runs.sort(formula.gate);
      float values[8];
      with_gating<ScalarMath<float>>(formula, [&](const auto& gating) {
#pragma unroll
        for (int n = 0; n < 8; ++n) values[n] = gating.gated(runs.item[0][n], runs.item[1][n]).value;
      });
      store_run<8>(line<Element>(hidden, target) + unit, values);
    }
  }

  template <class Element>
  __device__ __forceinline__ static Element* line(const AnyMatrices& all, int row) {
    return static_cast<Element*>(all.data) + row * all.row_stride;
  }
};

}  // namespace sparring::cuda::blocks
