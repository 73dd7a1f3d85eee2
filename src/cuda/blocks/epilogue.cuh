// Turns a warp's sums into rows of the result, which may lie anywhere.
#pragma once

#include "cuda/blocks/kernels.cuh"
#include "cuda/linear/tile.cuh"
#include "cuda/runs.cuh"

namespace sparring::cuda::blocks {

using linear::lane;

// A warp's 16 rows pass through shared memory 256 bytes at a time, so that each is written in whole cache lines.
// Results that need only a scale are rounded first. The rest pass as float32, so that one short loop holds every
// activation.
template <class Element, class Shape>
class RowWriter {
 public:
  static constexpr int kRowBytes = 256;
  static constexpr int kRoundedPitch = kRowBytes + 16;
  static constexpr int kWarpBytes = 15 * kRoundedPitch + kRowBytes;

  // `own` is the member in the warp's row lane % 16, with a negative target if there is none.
  __device__ __forceinline__ static void run(const RowFinish& finish, const typename Shape::Sums& sums, float* staging,
                                             const Member<float>& own, int left) {
    const bool in_runs = has_whole_pieces(finish.out) && finish.out.columns % 8 == 0 && !finish.accumulates &&
                         (!finish.pre_activation || has_whole_pieces(finish.pre_activation));
    const bool is_wide = finish.out.dtype == DType::float32;
    const int columns = min(Shape::kTokens, static_cast<int>(finish.out.columns) - left);
    if (in_runs && !is_wide && !finish.bias && finish.activation == Activation::none) {
#pragma unroll 1
      for (bool is_last = !finish.pre_activation;; is_last = true) {
        auto* const data = static_cast<Element*>(is_last ? finish.out.data : finish.pre_activation.data);
        write_rounded(data + left, is_last ? finish.out.row_stride : finish.pre_activation.row_stride, sums, staging,
                      own.target, own.in_scale * (is_last ? own.out_scale : 1), columns);
        if (is_last) return;
      }
    }
    Member<float> members[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto of_row = [&](auto value) { return __shfl_sync(kWholeWarp, value, lane() / 8 + 4 * pass); };
      members[pass] = {0, of_row(own.target), of_row(own.in_scale), of_row(own.out_scale)};
    }
#pragma unroll 1
    for (int chunk = 0; chunk * kColumns < columns; ++chunk) {
      __syncwarp();
      stage(sums, shared_address(staging), chunk);
      __syncwarp();
      is_wide ? write_chunk<float>(finish, staging, members, left + chunk * kColumns, in_runs)
              : write_chunk<Element>(finish, staging, members, left + chunk * kColumns, in_runs);
    }
  }

 private:
  static constexpr int kColumns = kRowBytes / sizeof(float);
  static constexpr int kPasses = 4;

  __device__ __forceinline__ static void write_rounded(Element* out, int64_t pitch, const typename Shape::Sums& sums,
                                                       float* staging, int own_target, float own_scale, int columns) {
    constexpr int kChunk = at_most<int>(kRowBytes / sizeof(Element), Shape::kTokens);
    constexpr int kPitch = kRoundedPitch / sizeof(Element);
    const float scales[] = {__shfl_sync(kWholeWarp, own_scale, lane() / 4),
                            __shfl_sync(kWholeWarp, own_scale, lane() / 4 + 8)};
    auto* const rows = reinterpret_cast<Element*>(staging);
    const int column = lane() % 16 * 8;
#pragma unroll
    for (int first = 0; first < Shape::kTokens; first += kChunk) {
      if (first >= columns) break;
      __syncwarp();
#pragma unroll
      for (int n = 0; n < kChunk / 4; ++n) {
        const uint32_t* pair = &sums[0][first / 2 + 2 * n];
        const float scaled[] = {__uint_as_float(pair[0]) * scales[n % 2], __uint_as_float(pair[1]) * scales[n % 2]};
        store_run<2>(rows + (lane() / 4 + n % 2 * 8) * kPitch + n / 2 * 8 + lane() % 4 * 2, scaled);
      }
      __syncwarp();
#pragma unroll
      for (int pair = 0; pair < 16; pair += 2) {
        const int row = pair + lane() / 16;
        const int target = __shfl_sync(kWholeWarp, own_target, row);
        if (target < 0 || first + column >= columns) continue;
        *reinterpret_cast<uint4*>(out + target * pitch + first + column) =
            *reinterpret_cast<const uint4*>(rows + row * kPitch + column);
      }
    }
  }

  // Free of bank conflicts for the pairs that go in, and for each way that they come out.
  __device__ __forceinline__ static int place(int row, int column) {
    return row * kColumns + (column ^ row % 4 * 8 ^ column / 32 * 4);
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

  // A lane has 8 columns of each of a few rows: every eighth, or `in_runs` two runs of 4. In a half type those are
  // adjacent, and make one store. A float32 result is a partial sum, with no bias or activation.
  template <class Out>
  __device__ __forceinline__ static void write_chunk(const RowFinish& finish, const float* staging,
                                                     const Member<float> (&members)[kPasses], int left, bool in_runs) {
    constexpr int kGap = sizeof(Out) == 2 ? 4 : 32;
    const int first = lane() % 8 * (in_runs ? 16 / sizeof(Out) : 1);
    const int remaining = static_cast<int>(finish.out.columns) - left - first;
    float z[kPasses][8];
    const auto each = [&](const auto& change) {
#pragma unroll
      for (int n = 0; n < 8 * kPasses; ++n) z[n / 8][n % 8] = change(z[n / 8][n % 8], n / 8, n % 8);
    };
    const auto write = [&](const AnyMatrices& target) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (members[pass].target < 0 || remaining <= 0) continue;
        Out* next = &target.as<Out>()(0, members[pass].target, left + first);
        if (in_runs) {
          store_run<16 / sizeof(Out)>(next, z[pass]);
          if (sizeof(Out) == 4 && remaining > kGap) store_run<4>(next + kGap, z[pass] + 4);
          continue;
        }
#pragma unroll
        for (int n = 0; n < 8; ++n, next += 8 * target.column_stride) {
          if (8 * n >= remaining) continue;
          if constexpr (sizeof(Out) == 2) next->bits = static_cast<uint16_t>(pack_pair<Out>(z[pass][n], 0));
          if constexpr (sizeof(Out) == 4) *next = z[pass][n] + (finish.accumulates ? *next : 0);
        }
      }
    };
    if (in_runs) {
#pragma unroll
      for (int n = 0; n < 2 * kPasses; ++n) {
        const auto run = load_run<4>(staging + place(lane() / 8 + n / 2 * 4, first + n % 2 * kGap));
#pragma unroll
        for (int item = 0; item < 4; ++item) z[n / 2][n % 2 * 4 + item] = run.item[item];
      }
    } else {
      each([&](float, int pass, int n) { return staging[place(lane() / 8 + 4 * pass, first + 8 * n)]; });
    }
    each([&](float sum, int pass, int) { return sum * members[pass].in_scale; });
    if constexpr (sizeof(Out) == 2) {
      if (finish.bias) {
        float bias[8];
#pragma unroll
        for (int n = 0; n < 8; ++n) {
          const int offset = in_runs ? n : 8 * n;
          bias[n] =
              offset < remaining ? static_cast<float>(finish.bias.as<const Element>()(0, 0, left + first + offset)) : 0;
        }
        each([&](float sum, int pass, int n) {
          return sum + (finish.bias_is_inside ? members[pass].in_scale : 1) * bias[n];
        });
      }
      if (finish.pre_activation) write(finish.pre_activation);
      const auto activate_all = [&](Activation activation) {
        each([&](float sum, int, int) { return activate<ScalarMath<float>>(activation, sum); });
      };
      if (finish.activation == Activation::relu) activate_all(Activation::relu);
      if (finish.activation == Activation::gelu) activate_all(Activation::gelu);
      if (finish.activation == Activation::silu) activate_all(Activation::silu);
      each([&](float sum, int pass, int) { return sum * members[pass].out_scale; });
    }
    write(finish.out);
  }
};

}  // namespace sparring::cuda::blocks
