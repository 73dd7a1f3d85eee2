// What arrives at a tile of the grid's walks through dense transitions that they share. grid.cu describes the tile.
#pragma once

#include "cuda/base/runs.cuh"
#include "cuda/chain/kernels.cuh"
#include "cuda/ptx/mma.cuh"

namespace sparring::cuda::chain {

inline constexpr int kSide = 16;

// The sum of weight times factor, for this warp's walk and the target lane / 2. A tile's weights are relative to its
// own level. The warps share out the sources. The whole block must call this.
template <bool Cached>
__device__ __forceinline__ float factored_sum(const float* weights, const Level<float>* levels, const float* factors,
                                              int padded, int factors_pitch, float own_shift) {
  constexpr int kInFlight = 4;
  __shared__ float shifts[kSide];
  __shared__ float parts[kSide][kSide][kSide + 1];
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (lane == 0) shifts[warp] = own_shift;
  __syncthreads();
  const int64_t own = int64_t{lane / 4} * padded + lane % 4 * 4;
  const float shift[] = {shifts[lane / 4], shifts[lane / 4 + 8]};
  const auto factors_at = [&](int half, int source) {
    return load_run<4>(factors + (lane / 4 + half * 8) * int64_t{factors_pitch} + lane % 4 * 4 + source);
  };
  float totals[2][4] = {}, small[2][4] = {};
#pragma unroll 1
  for (int first = warp * kSide; first < padded; first += kInFlight * kSide * kSide) {
    // Tensor cores truncate as they add, so the large products move to a rounded total each time round.
    float large[2][4] = {};
    Run<float, 4> left[kInFlight][2], right[kInFlight][2];
    float scales[kInFlight][2];
#pragma unroll
    for (int n = 0; n < 2 * kInFlight; ++n) {
      const int source = first + n / 2 * kSide * kSide;
      if (source >= padded) break;
      left[n / 2][n % 2] = load_run<4>(weights + own + n % 2 * 8 * int64_t{padded} + source);
      scales[n / 2][n % 2] = levels[((lane / 4 + n % 2 * 8) * padded + source) / kSide].exponent;
      if constexpr (!Cached) right[n / 2][n % 2] = factors_at(n % 2, source);
    }
#pragma unroll
    for (int n = 0; n < 2 * kInFlight; ++n) {
      if (first + n / 2 * kSide * kSide >= padded) break;
      if (Cached && n % 2 == 0) {
        for (int half = 0; half < 2; ++half) right[n / 2][half] = factors_at(half, first + n / 2 * kSide * kSide);
      }
      Tf32Parts<false> a[4];
#pragma unroll
      for (int item = 0; item < 4; ++item) {
        const float scale = Exponents<ScalarMath<float>>::power(scales[n / 2][item % 2] - shift[item % 2]);
        a[item] = Tf32Parts<false>(left[n / 2][item % 2].item[n % 2 * 2 + item / 2] * scale);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Tf32Parts<false> b0(right[n / 2][half].item[n % 2 * 2]), b1(right[n / 2][half].item[n % 2 * 2 + 1]);
        const uint32_t high[] = {a[0].high, a[1].high, a[2].high, a[3].high};
        float (&own_large)[4] = large[half], (&own_small)[4] = small[half];
        mma_tf32(own_small[0], own_small[1], own_small[2], own_small[3], {a[0].low, a[1].low, a[2].low, a[3].low},
                 b0.high, b1.high);
        mma_tf32(own_large[0], own_large[1], own_large[2], own_large[3], high, b0.high, b1.high);
        mma_tf32(own_small[0], own_small[1], own_small[2], own_small[3], high, b0.low, b1.low);
      }
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) totals[n / 4][n % 4] += large[n / 4][n % 4];
  }
#pragma unroll
  for (int n = 0; n < 8; ++n)
    parts[lane / 4 + n / 2 % 2 * 8][warp][n / 4 * 8 + lane % 4 * 2 + n % 2] =
        totals[n / 4][n % 4] + small[n / 4][n % 4];
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int n = 0; n < kSide / 2; ++n) sum += parts[warp][2 * n + lane % 2][lane / 2];
  return sum + __shfl_xor_sync(kWholeWarp, sum, 1);
}

// Replaces `arrived`, which is that of the target lane / 2, term by term for the targets of the lanes in `wanted`.
template <class Value, class T = typename Value::T>
__device__ __forceinline__ Value sum_packed(Value arrived, unsigned wanted, const CellRow<const T>& values,
                                            const T* scores, const T* tangents, int padded, const Level<T>& shift) {
  constexpr int kTargets = sizeof(Value) <= 8 ? 4 : 1, kRun = 4;
#pragma unroll 1
  for (int first = 0; first < kSide; first += kTargets) {
    if ((wanted >> 2 * first & ((1 << 2 * kTargets) - 1)) == 0) continue;
    Value totals[kTargets];
#pragma unroll
    for (Value& total : totals) total = Value::zero();
#pragma unroll 1
    for (int source = kRun * lane(); source < padded; source += kRun * kWarp) {
      PartsOf<Value, T> own[kRun];
#pragma unroll
      for (int part = 0; part < parts_of(Value::kKind); ++part) {
        const Run<T, kRun> run = load_run<kRun>(values.plane(part) + source);
#pragma unroll
        for (int n = 0; n < kRun; ++n) own[n].part[part] = run.item[n];
      }
#pragma unroll
      for (int target = 0; target < kTargets; ++target) {
        const int64_t place = (first + target) * int64_t{padded} + source;
        const Run<T, kRun> run = load_run<kRun>(scores + place);
        const Run<T, kRun> slopes = Value::kKind == ValueKind::tangent && tangents != nullptr
                                        ? load_run<kRun>(tangents + place)
                                        : Run<T, kRun>{};
        Value terms[kRun + 1];
#pragma unroll
        for (int n = 0; n < kRun; ++n)
          terms[n] = reinterpret_bits<Value>(own[n]).rescaled(shift) * Value::of(run.item[n], slopes.item[n]);
        terms[kRun] = totals[target];
        totals[target] = sum_of(terms);
      }
    }
#pragma unroll
    for (int target = 0; target < kTargets; ++target) {
      const Value total = sum_of({totals[target]}, Team::in_step(kWarp));
      if (lane() / 2 == first + target) arrived = total;
    }
  }
  return arrived;
}

// The best of value plus score, for this warp's walk and the target lane / 2. Here a warp has a target, and takes each
// walk that `moves` in turn, so that a few walks keep the whole block busy. The whole block must call this.
template <class T>
__device__ __forceinline__ T best_arrival(const T* values, const T* scores, int padded, int scores_pitch, bool moves,
                                          T own_shift) {
  constexpr int kRun = 4, kInFlight = 32 / sizeof(T), kRound = kInFlight * kRun * kWarp;
  __shared__ T shifts[kSide], best[kSide][kSide];
  __shared__ bool is_moving[kSide];
  const int warp = threadIdx.x / kWarp;
  moves = __any_sync(kWholeWarp, moves);
  if (lane() == 0) shifts[warp] = own_shift, is_moving[warp] = moves;
  __syncthreads();
  const unsigned moving = __ballot_sync(kWholeWarp, lane() < kSide && is_moving[lane() % kSide]);
  T highest = -kInfinity<T>;  // of the walk with this lane's number
#pragma unroll 1
  for (int first = 0; first < padded; first += kRound) {
    // A run beyond the end repeats the last, which changes no maximum.
    const auto source_of = [&](int n) { return min(first + kRun * (n * kWarp + lane()), padded - kRun); };
    Run<T, kRun> edges[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) edges[n] = load_run<kRun>(scores + warp * int64_t{scores_pitch} + source_of(n));
    // Each warp begins with its own walk, so that all the vectors come into L1 at once.
#pragma unroll 1
    for (unsigned left = (moving | moving << kSide) >> warp & 0xffff; left != 0; left &= left - 1) {
      const int walk = (warp + __ffs(static_cast<int>(left)) - 1) % kSide;
      T top = -kInfinity<T>;
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const Run<T, kRun> run = load_run<kRun>(values + walk * int64_t{padded} + source_of(n));
#pragma unroll
        for (int k = 0; k < kRun; ++k) top = larger(top, (run.item[k] - shifts[walk]) + edges[n].item[k]);
      }
      top = warp_max(top);
      if (lane() == walk) highest = larger(highest, top);
    }
  }
  if (lane() < kSide) best[lane()][warp] = highest;
  __syncthreads();
  return best[warp][lane() / 2];
}

}  // namespace sparring::cuda::chain
