// The split GEMM's kernel. Of a block's 16 warps, 8 multiply, 4 load x and 4 load y.
//
// `Cores` is the tensor-core instruction set:
//   kSlots                                how many slots the ring has
//   become_consumer(), become_producer()  trade registers between the roles, where the GPU can
//   multiply(sums, slot)                  adds one slot's products to a warp's 16 x 128 sums
#pragma once

#include "cuda/split_gemm_loader.cuh"

namespace sparring::cuda::split_gemm {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kProducerWarps = 8;
inline constexpr int kBlockThreads = (kConsumerWarps + kProducerWarps) * kWarp;
inline constexpr int kWarpRows = kTile / kConsumerWarps;
static_assert(kWarpRows == Hints::kRows && kTile == Hints::kColumns);

// Element 4n + e is row lane / 4 + 8 * (e / 2) and column 8n + 2 * (lane % 4) + e % 2 of the warp's rows.
using Sums = float[kWarpRows * kTile / kWarp];

// A warp turns its sums 32 columns at a time, so that each store instruction covers one row.
inline constexpr int kTurnPitch = kWarp + 8;
inline constexpr int kTurnBytes = kConsumerWarps * kWarpRows * kTurnPitch * sizeof(float);
inline constexpr int kSwizzlePeriod = 8 * kLineBytes;

template <class Epilogue>
__device__ __forceinline__ void write_tile(const Job<Epilogue>& job, const Unit& unit, const Sums& totals, float* turn) {
  const int lane = threadIdx.x % kWarp;
  const int64_t top = unit.corner[0] + threadIdx.x / kWarp * kWarpRows;
  const int rows = static_cast<int>(at_most<int64_t>(job.epilogue.out.rows - top, kWarpRows));
  if (rows <= 0) return;
  bool needs_mending = false;
#pragma unroll 1
  for (int quarter = 0; quarter < kTile / kWarp; ++quarter) {
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kWarpRows * kTile / kWarp; n += 2) {
      if (n / kWarpRows != quarter) continue;
      float* pair = turn + (lane / 4 + n / 2 % 2 * 8) * kTurnPitch + n / 4 % 4 * 8 + lane % 4 * 2;
      *reinterpret_cast<float2*>(pair) = {totals[n], totals[n + 1]};
    }
    __syncwarp();
    const int64_t column = unit.corner[1] + quarter * kWarp + lane;
    if (column >= job.epilogue.out.columns) continue;
    const float* own = turn + lane;
    if (job.partial) {
      const Strided<float> partial = downwards(job.partial, {unit.part_matrix, top, column});
      for (int r = 0; r < rows; ++r) partial(r) = own[r * kTurnPitch];
      continue;
    }
    const auto cursor = job.epilogue.at({unit.matrix, top, column});
    if (rows == kWarpRows) {
      typename Epilogue::Cursor::Fetched fetched[kWarpRows];
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) fetched[r] = cursor.fetch(r);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) needs_mending |= cursor.store(r, fetched[r], own[r * kTurnPitch]);
    } else {
#pragma unroll 1
      for (int r = 0; r < rows; ++r) needs_mending |= cursor.store(r, cursor.fetch(r), own[r * kTurnPitch]);
    }
  }
  needs_mending = __any_sync(kWholeWarp, needs_mending);
  if (lane == 0 && job.hints) job.hints(unit.matrix, top / kWarpRows, unit.corner[1] / kTile) = needs_mending;
}

template <class Cores, class Epilogue>
__device__ __forceinline__ void consume(const Job<Epilogue>& job, Pipeline<Cores::kSlots>& pipeline, unsigned slots,
                                        float* turn) {
  for (unsigned index = blockIdx.x; index < job.schedule.count; index += gridDim.x) {
    Sums totals = {};
    for (int left = job.schedule[index].length; left > 0; left -= kDrainDepth) {
      Sums sums = {};
      for (int k = 0; k < min(left, kDrainDepth); k += kDepth) {
        pipeline.await_full();
        Cores::multiply(sums, slots + pipeline.slot() * kSlotBytes);
        pipeline.mark_empty();
      }
#pragma unroll
      for (int n = 0; n < kWarpRows * kTile / kWarp; ++n) totals[n] += sums[n];
    }
    write_tile(job, job.schedule[index], totals, turn);
  }
}

template <class Cores, class Epilogue>
__global__ void __launch_bounds__(kBlockThreads, 1) kernel(const __grid_constant__ Job<Epilogue> job) {
  const unsigned shared = shared_address(dynamic_shared<char>());
  const unsigned slots = round_up(shared, kSwizzlePeriod);
  const unsigned turns = slots + Cores::kSlots * kSlotBytes;
  Pipeline<Cores::kSlots> pipeline(turns + kTurnBytes, kProducerWarps, kConsumerWarps);
  const int warp = threadIdx.x / kWarp;
  if (warp < kConsumerWarps) {
    Cores::become_consumer();
    float* turn = reinterpret_cast<float*>(dynamic_shared<char>() + (turns - shared)) + warp * kWarpRows * kTurnPitch;
    consume<Cores>(job, pipeline, slots, turn);
  } else {
    Cores::become_producer();
    // The shuffle shows the compiler that the whole warp reads one factor, which keeps its fields out of registers.
    const int side = __shfl_sync(kWholeWarp, (warp - kConsumerWarps) / (kProducerWarps / 2), 0);
    const Factor<float>& factor = job.factors[side];
    if (factor.values.column_stride == 1) {
      produce<AlongDepth>(factor, job.schedule, side, pipeline, slots);
    } else {
      produce<AcrossLines>(factor, job.schedule, side, pipeline, slots);
    }
  }
}

template <class Cores, class Epilogue>
void launch_on(const Call& call, const Job<Epilogue>& job) {
  constexpr int kBytes = kSwizzlePeriod + Cores::kSlots * kSlotBytes + kTurnBytes + Pipeline<Cores::kSlots>::kBarrierBytes;
  const int64_t blocks = std::min<int64_t>(job.schedule.count, gpu(call).multiprocessors);
  launch<kernel<Cores, Epilogue>>(call, {blocks, kBlockThreads, kBytes}, job);
}

}  // namespace sparring::cuda::split_gemm
