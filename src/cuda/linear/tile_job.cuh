// The linear layers' job for the pipeline. Each stage of the ring has one step of x and of the weight. Two things are
// swapped in: the `WeightTiles`, and the MMA policy.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/linear/epilogue.cuh"
#include "cuda/linear/kernels.h"
#include "cuda/linear/weight_tiles.cuh"

namespace sparring::cuda::linear {

struct Work {
  int top, first_token, tokens;
  int part, first_step, end_step;
};

// Blocks stay resident, and a cluster of them takes tiles that lie one above the other.
template <class Shape>
struct Schedule {
  unsigned down, across, band, parts, cluster;
  int tokens, tile_tokens, steps, part_steps;

  Schedule(const Linear& problem, const TilePlan& plan)
      : down(ceil_div(problem.weight.rows, Shape::kRows * plan.cluster)),
        across(ceil_div(problem.x.rows, Shape::kTokens)),
        band(plan.band),
        parts(plan.steps.count),
        cluster(plan.cluster),
        tokens(problem.x.rows),
        tile_tokens(at_most(tokens, Shape::kTokens)),
        steps(ceil_div(ByteRows::of(problem.x).bytes, Shape::kPanels * kPanelBytes)),
        part_steps(plan.steps.length) {}

  [[nodiscard]] SPARRING_INLINE unsigned count() const { return down * across * parts; }

  // Clusters have 1 or 2 blocks.
  __device__ __forceinline__ unsigned first_item() const { return blockIdx.x >> (cluster - 1); }

  __device__ __forceinline__ Work own_work(unsigned item) const {
    const unsigned tile = item / parts;
    const unsigned left = tile / (band * down) * band;
    const unsigned width = min(band, across - left);
    const unsigned within = tile - left * down;
    const int top = (within / width * cluster + (blockIdx.x & (cluster - 1))) * Shape::kRows;
    // TMA is slow on rows that do not exist, so the last tile moves back, and repeats some results.
    const int first_token = min(static_cast<int>(left + within % width) * Shape::kTokens, tokens - tile_tokens);
    const int part = item % parts;
    return {top, first_token, tile_tokens, part, part * part_steps, min(steps, (part + 1) * part_steps)};
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_own(const Visit& visit) const {
#pragma unroll 1
    for (unsigned item = first_item(); item < count(); item += gridDim.x >> (cluster - 1)) visit(own_work(item));
  }
};

template <Loading Kind, class Element, class TileShape, class MmaPolicy>
struct TileJob {
  using Shape = TileShape;
  using Mma = MmaPolicy;
  using Weights = WeightTiles<Kind, Element, Shape, Mma>;
  using Panel = typename Shape::Panel;
  static constexpr int kWeightsAt = Shape::kPanels * Panel::kBytes;
  static constexpr int kStageBytes = round_up(kWeightsAt + Weights::kBytes, kBoxAlignment);
  static constexpr int kStages = stages_that_fit<Mma>(kStageBytes, Staging<Shape>::kBytes, 8);
  using Memory = Ring<kStages, kStageBytes, Staging<Shape>::kBytes>;
  static constexpr int kProducers = kGroupThreads;
  static constexpr int kProducerRegisters = !Shape::kSumsCrowdRegisters ? 0 : is_ragged(Kind) ? 56 : 24;
  static constexpr int kFillArrivals = Mma::kFillArrivals;
  // Teams of producers take the steps in turn, because starting a step's copies takes long. With more teams than
  // stages, one could lap another.
  static constexpr int kTeams = at_most(kProducers / Mma::kProducerThreads, kStages);

  typename Mma::Source x;
  typename Weights::Sources weights;
  Schedule<Shape> schedule;
  Epilogue epilogue;
  Writing writing;

  [[nodiscard]] SPARRING_INLINE int cluster() const { return Shape::kTokens < kPairedTokens ? 1 : schedule.cluster; }

  __device__ __forceinline__ void prepare() const {
    if constexpr (Kind == Loading::bitmap) {
      const Work work = schedule.own_work(schedule.first_item());
      Weights::prefetch(weights, work.top, work.first_step);
    }
    if (lane() != 0) return;
    Mma::prefetch(x);
    if constexpr (!is_ragged(Kind) && Kind != Loading::bitmap) {
      Mma::prefetch(weights.values);
      if (Kind != Loading::dense) Mma::prefetch(weights.pattern);
    }
  }

  __device__ __forceinline__ void produce(Memory& ring, int warp) const {
    int steps_to_skip = warp / (Mma::kProducerThreads / kWarp);
    if (steps_to_skip >= kTeams) return;
    Weights loader;
    schedule.for_each_own([&](const Work& work) {
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
        if (steps_to_skip-- > 0) continue;
        steps_to_skip = kTeams - 1;
        ring.await_empty();
        const unsigned stage = ring.data();
        const typename Mma::Copier copier{ring.full_barrier()};
        loader.load(copier, weights, stage + kWeightsAt, work.top, step);
#pragma unroll
        for (int panel = 0; panel < Shape::kPanels; ++panel) {
          copier.template copy_to_cluster<Panel>(stage + panel * Panel::kBytes, x, work.first_token,
                                                 (step * Shape::kPanels + panel) * kPanelBytes, work.tokens, cluster());
        }
        copier.finish();
      }
    });
  }

  __device__ __forceinline__ void consume(Memory& ring, int warp) const {
    const Mma mma{warp % Shape::kShiftWarps / 4};
    uint32_t* const staging = Memory::template other<uint32_t>() + warp * Staging<Shape>::kWarpWords;
    schedule.for_each_own([&](const Work& work) {
      const int own_row = work.top + Shape::first_row(0, 0);
      if (epilogue.bias && own_row < epilogue.bias.columns) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(epilogue.bias.block(0, 0, own_row, 1, 1).data));
      }
      typename Shape::Sums sums = {};
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step) {
        ring.await_full();
        const unsigned stage = ring.data();
        if (Shape::kShifts == 1 || (step & (Shape::kShifts - 1)) == warp / Shape::kShiftWarps) {
          Weights::multiply(mma, weights, sums, stage + kWeightsAt, stage);
        }
        Mma::release(ring, cluster());
      }
      if (!merge_shifts<Shape>(sums, staging, warp)) return;
      if constexpr (Kind == Loading::sparse24_transposed) {
        Weights::write(epilogue.out, sums, work.part, work.first_token, work.tokens, work.top);
      } else {
        finish_warp<Element, Shape>(epilogue, writing, sums, staging,
                                    {work.part, work.first_token, work.tokens, work.top});
      }
    });
  }
};

template <Loading Kind, class Element, class Mma, int Index = 0>
void launch_size(const Call& call, const Linear& problem, const TilePlan& plan) {
  constexpr auto kSizes = tile_sizes(Kind, Mma::kHopper);
  if constexpr (Index + 1 < kSizes.size()) {
    if (plan.size != Index) return launch_size<Kind, Element, Mma, Index + 1>(call, problem, plan);
  }
  using Shape = TileShape<kSizes[Index].rows, kSizes[Index].tokens, kSizes[Index].panels, kSizes[Index].shifts>;
  using Job = TileJob<Kind, Element, Shape, Mma>;
  const Schedule<Shape> schedule(problem, plan);
  const Job job{
      Mma::template describe<typename Job::Panel>(ByteRows::of(problem.x), schedule.tile_tokens / plan.cluster),
      Job::Weights::describe(problem.weight), schedule, problem.epilogue, choose_writing<Element>(problem.epilogue)};
  launch_job(call, job, schedule.count());
}

template <Loading Kind, class Mma>
void launch_on(const Call& call, const Linear& problem, const TilePlan& plan) {
  const auto run = [&]<class Element>(Element) { launch_size<Kind, Element, Mma>(call, problem, plan); };
  if constexpr (Kind == Loading::sparse24) {
    with_type_among<Float16, BFloat16, int8_t>(problem.x.dtype, run);
  } else {
    with_half_type(problem.x.dtype, run);
  }
}

}  // namespace sparring::cuda::linear
