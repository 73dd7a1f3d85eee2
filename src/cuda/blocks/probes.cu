// Adds the rows of each example's routes, and takes their dot products with a probe in the same pass.
#include "cuda/base/for_each.cuh"
#include "cuda/base/runs.cuh"
#include "cuda/blocks/kernels.cuh"
#include "cuda/reduce/warp.cuh"

namespace sparring::cuda::blocks {
namespace {

// A lane has 8 columns of its warp's share of a row, in two runs of 4, and loads those of several slots at once.
constexpr int kProbeLaneColumns = 8;
constexpr int kShare = kWarp * kProbeLaneColumns;
constexpr int kBatch = 4;

constexpr __device__ int offset_of(int n) { return n / 4 * (kShare / 2) + n % 4; }

// Zeros stand beyond the `remaining` columns. Whole runs start on 16-byte boundaries.
template <bool IsWhole, class T>
__device__ __forceinline__ void load_own(T (&values)[kProbeLaneColumns], const T* first, int remaining) {
#pragma unroll
  for (int n = 0; n < kProbeLaneColumns; n += 4) {
    Quad<T> run{};
    if (IsWhole && remaining > 0) run = load_run<4>(first + offset_of(n));
#pragma unroll
    for (int item = 0; item < 4; ++item) {
      if (!IsWhole && offset_of(n) + item < remaining) run.item[item] = first[offset_of(n) + item];
      values[n + item] = run.item[item];
    }
  }
}

// `dots` gets each warp's share of `problem.probed`, as [shares, routes].
template <class Element, class T = ComputeOf<Element>>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : 1)
    probe_kernel(const __grid_constant__ BlockProduct problem, const Matrices<const T> sums, const Numbering warps,
                 const Matrices<T> dots) {
  await_earlier_kernels();
  if (global_thread() / kWarp >= warps.count()) return;
  const Position at = warps[global_thread() / kWarp];
  const Gate& in = problem.choices.in;
  const int64_t column = at.column * kShare + 4 * lane();
  const auto remaining = static_cast<int>(sums.columns - column);
  const Element* probe_row = &problem.probe.as<const Element>()(0, at.row, column);
  Element probe[kProbeLaneColumns] = {};
#pragma unroll
  for (int n = 0; n < kProbeLaneColumns; ++n) {
    if (offset_of(n) < remaining) probe[n] = probe_row[offset_of(n) * problem.probe.column_stride];
  }

  T totals[kProbeLaneColumns] = {};
  for (int first = 0; first < in.slots; first += kWarp) {
    const int count = min(kWarp, static_cast<int>(in.slots) - first);
    const int slot = first + min(lane(), count - 1);
    const int64_t block = lane() < count ? in.block_at(at.row, slot) : kEmptySlot;
    const T given_scale = in.scale.load<T>(0, at.row, slot);
    const T own_scale = block == kBadSlot ? kNaN<T> : block == kEmptySlot ? 0 : given_scale;
    const unsigned written = __ballot_sync(kWholeWarp, block >= 0);
    const T* next = &sums(0, at.row * in.slots + first, column);
    T own_dot = 0;
#pragma unroll 1
    for (int batch = 0; batch < count; batch += kBatch) {
      T rows[kBatch][kProbeLaneColumns];
      const auto load_batch = [&]<bool IsWhole>() {
#pragma unroll
        for (int n = 0; n < kBatch; ++n, next += sums.row_stride)
          load_own<IsWhole>(rows[n], next, (written >> (batch + n) & 1) != 0 ? remaining : 0);
      };
      (at.column + 1) * kShare <= sums.columns ? load_batch.template operator()<true>()
                                               : load_batch.template operator()<false>();
#pragma unroll
      for (int n = 0; n < kBatch; ++n) {
        const T scale = __shfl_sync(kWholeWarp, own_scale, batch + n);
        T dot = 0;
#pragma unroll
        for (int item = 0; item < kProbeLaneColumns; ++item) {
          totals[item] += scale * rows[n][item];
          dot += static_cast<T>(probe[item]) * rows[n][item];
        }
        dot = lanes_sum(dot, kWarp);
        if (lane() == batch + n) own_dot = dot;
      }
    }
    if (lane() < count) dots(0, at.column, at.row * in.slots + slot) = block >= 0 ? own_dot : own_scale;
  }
  Element* out = &problem.out.as<Element>()(0, at.row, column);
#pragma unroll
  for (int n = 0; n < kProbeLaneColumns; ++n) {
    if (offset_of(n) < remaining) out[offset_of(n) * problem.out.column_stride] = static_cast<Element>(totals[n]);
  }
}

template <class T>
struct AddDots {
  Matrices<const T> dots;
  AnyMatrices probed;

  __device__ void operator()(int64_t /*matrix*/, int64_t example, int64_t slot) const {
    T total = 0;
#pragma unroll 8
    for (int64_t share = 0; share < dots.rows; ++share) total += dots(0, share, example * probed.columns + slot);
    probed.store(0, example, slot, total);
  }
};

}  // namespace

void finish_probed_outputs(const Call& call, const BlockProduct& problem, const AnyMatrices& sums) {
  with_float_type(problem.x.dtype, [&]<class Element>(Element) {
    using T = ComputeOf<Element>;
    const int64_t shares = ceil_div(sums.columns, kShare);
    const Numbering warps({1, problem.out.rows, shares});
    const auto dots = call.scratch<T>({1, shares, sums.rows});
    launch<probe_kernel<Element>>(call, early(call, {ceil_div(warps.count(), kThreads / kWarp)}), problem,
                                  sums.as<const T>(), warps, Matrices<T>(dots));
    for_each(call, problem.probed, AddDots<T>{dots, problem.probed});
  });
}

}  // namespace sparring::cuda::blocks
