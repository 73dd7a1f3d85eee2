// Turns a warp's sums into rows of the result, which may lie anywhere.
#pragma once

#include "cuda/blocks/kernels.cuh"
#include "cuda/linear/tile.cuh"
#include "cuda/runs.cuh"

namespace sparring::cuda::blocks {

using linear::lane;

// A warp's 16 rows pass through shared memory 64 columns at a time, so that each is written in whole cache lines, and
// so that one short loop holds every activation.
template <class Element, class Shape>
class RowWriter {
 public:
  static constexpr int kColumns = 64;
  static constexpr int kWarpWords = 16 * kColumns;

  // `own` is the member in the warp's row lane % 16, with a negative target if there is none.
  __device__ __forceinline__ static void run(const RowFinish& finish, const typename Shape::Sums& sums, float* staging,
                                             const Member<float>& own, int left) {
    const bool in_runs = has_whole_pieces(finish.out) && finish.out.columns % 8 == 0 && !finish.accumulates &&
                         (!finish.pre_activation || has_whole_pieces(finish.pre_activation));
    const int columns = min(Shape::kTokens, static_cast<int>(finish.out.columns) - left);
    Member<float> members[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) members[pass] = member_in(own, lane() / 8 + 4 * pass);
#pragma unroll 1
    for (int chunk = 0; chunk * kColumns < columns; ++chunk) {
      __syncwarp();
      stage(sums, shared_address(staging), chunk);
      __syncwarp();
      if (!in_runs) {
        write_singly(finish, staging, own, left + chunk * kColumns);
      } else if (finish.out.dtype == DType::float32) {
        write_runs<float>(finish, staging, members, left + chunk * kColumns);
      } else {
        write_runs<Element>(finish, staging, members, left + chunk * kColumns);
      }
    }
  }

 private:
  static constexpr int kPasses = 4;

  // Free of bank conflicts for the pairs that go in, and for both kinds of runs that come out.
  __device__ __forceinline__ static int place(int row, int column) {
    return row * kColumns + (column ^ row % 4 * 8 ^ column / 32 * 4);
  }

  __device__ __forceinline__ static Member<float> member_in(const Member<float>& own, int row) {
    return {0, __shfl_sync(kWholeWarp, own.target, row), __shfl_sync(kWholeWarp, own.in_scale, row),
            __shfl_sync(kWholeWarp, own.out_scale, row)};
  }

  // Registers cannot be indexed, so a search finds the chunk's.
  template <int First = 0, int End = Shape::kTokens / kColumns>
  __device__ __forceinline__ static void stage(const typename Shape::Sums& sums, unsigned staging, int chunk) {
    if constexpr (End - First > 1) {
      constexpr int kMiddle = (First + End) / 2;
      chunk < kMiddle ? stage<First, kMiddle>(sums, staging, chunk) : stage<kMiddle, End>(sums, staging, chunk);
    } else {
#pragma unroll
      for (int n = 0; n < kColumns / 2; n += 2) {
        const int word = place(lane() / 4, n / 4 * 8 + lane() % 4 * 2) + n / 2 % 2 * 8 * kColumns;
        // As plain stores, the branches would be merged into one that indexes the sums in local memory.
        asm volatile("st.shared.v2.u32 [%0], {%1, %2}; // chunk %3" ::"r"(staging + 4 * word),
                     "r"(sums[0][First * kColumns / 2 + n]), "r"(sums[0][First * kColumns / 2 + n + 1]), "n"(First)
                     : "memory");
      }
    }
  }

  __device__ __forceinline__ static void write_singly(const RowFinish& finish, const float* staging,
                                                      const Member<float>& own, int left) {
#pragma unroll 2
    for (int n = 0; n < kWarpWords / kWarp; ++n) {
      const Member<float> member = member_in(own, n / 2);
      const int column = n % 2 * kWarp + lane();
      if (member.target >= 0 && left + column < finish.out.columns)
        finish.apply(member, left + column, staging[place(n / 2, column)]);
    }
  }

  // A lane has two runs of 4 columns in each of a few rows. In a half type they are adjacent, and make one store.
  template <class Out>
  __device__ __forceinline__ static void write_runs(const RowFinish& finish, const float* staging,
                                                    const Member<float> (&members)[kPasses], int left) {
    constexpr int kGap = sizeof(Out) == 2 ? 4 : 32;
    const int first = lane() % 8 * (sizeof(Out) == 2 ? 8 : 4);
    const int remaining = static_cast<int>(finish.out.columns) - left - first;
    float z[kPasses][8];
    const auto each = [&](const auto& change) {
#pragma unroll
      for (int n = 0; n < 8 * kPasses; ++n) z[n / 8][n % 8] = change(z[n / 8][n % 8], members[n / 8], n % 8);
    };
    const auto write = [&](const AnyMatrices& target) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (members[pass].target < 0 || remaining <= 0) continue;
        Out* row = static_cast<Out*>(target.data) + members[pass].target * target.row_stride + left + first;
        store_run<16 / sizeof(Out)>(row, z[pass]);
        if (sizeof(Out) == 4 && remaining > kGap) store_run<4>(row + kGap, z[pass] + 4);
      }
    };
#pragma unroll
    for (int n = 0; n < 2 * kPasses; ++n) {
      const auto run = load_run<4>(staging + place(lane() / 8 + n / 2 * 4, first + n % 2 * kGap));
#pragma unroll
      for (int item = 0; item < 4; ++item) z[n / 2][n % 2 * 4 + item] = run.item[item] * members[n / 2].in_scale;
    }
    if (finish.bias) {
      float bias[8];
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int offset = n / 4 * kGap + n % 4;
        bias[n] =
            offset < remaining ? static_cast<float>(finish.bias.as<const Element>()(0, 0, left + first + offset)) : 0;
      }
      each([&](float sum, const Member<float>& member, int n) {
        return sum + (finish.bias_is_inside ? member.in_scale : 1) * bias[n];
      });
    }
    if constexpr (sizeof(Out) == 2) {
      if (finish.pre_activation) write(finish.pre_activation);
      const auto activate_all = [&](Activation activation) {
        each([&](float sum, const Member<float>&, int) { return activate<ScalarMath<float>>(activation, sum); });
      };
      if (finish.activation == Activation::relu) activate_all(Activation::relu);
      if (finish.activation == Activation::gelu) activate_all(Activation::gelu);
      if (finish.activation == Activation::silu) activate_all(Activation::silu);
      each([&](float sum, const Member<float>& member, int) { return sum * member.out_scale; });
    }
    write(finish.out);
  }
};

}  // namespace sparring::cuda::blocks
