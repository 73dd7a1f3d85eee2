// Grouped products on the tensor cores. As in the linear layers, producer warps fill a ring of slots and consumer warps
// multiply them, with the same Cores. Here the left operand's rows are gathered, so a Shape's rows are a tile's members
// and its tokens are the tile's columns.
#pragma once

#include "cuda/blocks/epilogue.cuh"
#include "cuda/blocks/weight_loaders.cuh"
#include "cuda/pipeline.cuh"

namespace sparring::cuda::blocks {

using linear::kGroupThreads;
using linear::kPanelBytes;
using linear::Square;

inline constexpr int kStepDepth = kPanelBytes / 2;

template <TileSize Size>
using ShapeOf = linear::TileShape<Size.members, Size.columns, 1, 1>;

// A block's shared memory: the slots, the consumers' staging areas, a step's scales or its item for each slot,
// the producers' next items, and the barriers.
template <class Element, class Shape, class Cores>
struct Ring {
  using Writer = RowWriter<Element, Shape>;
  static constexpr int kRightAt = Shape::kRows * kPanelBytes;
  static constexpr int kSlotBytes = kRightAt + Shape::kTokens * kPanelBytes;
  static constexpr int kStagingBytes = Shape::kWarps * Writer::kWarpBytes;
  static constexpr int kScaleBytes = kStepDepth * 4;
  static constexpr int kSlots =
      at_most((Cores::kSharedBytes - kStagingBytes - 8) / (kSlotBytes + kScaleBytes + 16), 12);
  static constexpr int kScalesAt = kSlots * kSlotBytes + kStagingBytes;
  static constexpr int kNextItemsAt = kScalesAt + kSlots * kScaleBytes;
  static constexpr int kBarriersAt = kNextItemsAt + 8;
  static constexpr int kBytes = kBarriersAt + Pipeline<kSlots>::kBarrierBytes;
  static_assert(kSlots >= 2);

  unsigned char* memory;
  Pipeline<kSlots> pipeline;

  __device__ __forceinline__ unsigned slot() const { return shared_address(memory) + pipeline.slot() * kSlotBytes; }
  __device__ __forceinline__ float* scales() const {
    return reinterpret_cast<float*>(memory + kScalesAt + pipeline.slot() * kScaleBytes);
  }
  __device__ __forceinline__ unsigned& item() const { return *reinterpret_cast<unsigned*>(scales()); }
  __device__ __forceinline__ unsigned& next_item(int parity) const {
    return reinterpret_cast<unsigned*>(memory + kNextItemsAt)[parity];
  }
  __device__ __forceinline__ float* staging(int warp) const {
    return reinterpret_cast<float*>(memory + kSlots * kSlotBytes + warp * Writer::kWarpBytes);
  }
};

// The members' rows of x times their block. Tiles differ in cost, so a block takes its next one when it is ready to. A
// tile's first slot tells the consumers which it is, and one more slot tells them that there are none left.
template <class Element, class Shape, class Cores, class Loader>
struct ProductJob {
  using Memory = Ring<Element, Shape, Cores>;
  // Producers that wait for their own loads keep the tensor cores waiting too, so two teams take the steps in turn.
  static constexpr int kTeams = Loader::kStores && Cores::kHopper ? 2 : 1;

  Loader loader;
  BlockProduct problem;
  const Member<float>* members;
  TileList tiles;

  __device__ __forceinline__ void produce(Memory& ring) const {
    constexpr int kLines = Shape::kRows / 16;
    const auto x = problem.x.as<const Element>();
    const auto across = static_cast<unsigned>(problem.choices.in.blocks);
    const auto depth = static_cast<int>(x.columns);
    unsigned turn = threadIdx.x / kGroupThreads;
    const bool leads_block = threadIdx.x == Shape::kWarps * kWarp;
    const bool leads_team = threadIdx.x % kGroupThreads == 0;
    unsigned item = blockIdx.x;
    for (unsigned count = tiles.count(), parity = 0; item < count; parity ^= 1) {
      const GroupTile tile = tiles[item];
      unsigned next = 0;
      int rows[kLines];
#pragma unroll
      for (int n = 0; n < kLines; ++n) rows[n] = members[tile.begin + min(own_line() + 16 * n, tile.count - 1)].source;
      const int out_block = tile.group / across;
      const int in_block = tile.group % across;
#pragma unroll 1
      for (int first = 0; first < depth; first += kStepDepth, ring.pipeline.advance()) {
        if (leads_block && first + kStepDepth >= depth) next = tiles.take();
        if (turn++ % kTeams != 0) continue;
        ring.pipeline.await_empty();
        if (leads_team && first == 0) ring.item() = item;
        const int column = first + 8 * own_piece();
        const Element* piece = x.data + (column < depth ? column : 0);
        if (!Loader::kStores)
          loader.load(ring.slot() + Memory::kRightAt, ring.pipeline.full_barrier(), out_block, in_block, tile.left,
                      first);
        // Rows beyond the last member keep whatever they held, which reaches no result.
#pragma unroll
        for (int n = 0; n < kLines; ++n) {
          if (own_line() + 16 * n < tile.count)
            copy_or_clear(own_place(ring.slot(), n), piece + rows[n] * x.row_stride, column < depth);
        }
        if (Loader::kStores)
          loader.load(ring.slot() + Memory::kRightAt, ring.pipeline.full_barrier(), out_block, in_block, tile.left,
                      first);
        if (Loader::kStores) Cores::publish();
        arrive_after_copies(ring.pipeline.full_barrier());
      }
      if (leads_block) ring.next_item(parity) = next;
      asm volatile("bar.sync 1, %0;" ::"n"(kTeams * kGroupThreads) : "memory");
      item = ring.next_item(parity);
    }
    if (turn % kTeams != 0) return;
    ring.pipeline.await_empty();
    if (leads_team) ring.item() = item;
    ring.pipeline.mark_full();
  }

  __device__ __forceinline__ void consume(Memory& ring, int warp) const {
    const Cores cores{warp / 4};
    const int row = 16 * warp + lane() % 16;
    for (const unsigned count = tiles.count();;) {
      ring.pipeline.await_full();
      const unsigned item = __shfl_sync(kWholeWarp, ring.item(), 0);
      if (item >= count) return;
      const GroupTile tile = tiles[item];
      const Member<float> own = row < tile.count ? members[tile.begin + row] : Member<float>{0, -1, 0, 0};
      const bool has_rows = __any_sync(kWholeWarp, (Cores::kHopper ? warp / 4 * 4 : warp) * 16 < tile.count);
      typename Shape::Sums sums = {};
#pragma unroll 1
      for (int first = 0; first < static_cast<int>(problem.x.columns); first += kStepDepth) {
        ring.pipeline.await_full();
        if (has_rows) {
          Cores::publish();
          Cores::begin(sums);
#pragma unroll
          for (int byte = 0; byte < kPanelBytes; byte += 32) {
            cores.template multiply_dense<Element, Shape, Loader::kTransposed>(sums, {ring.slot(), byte},
                                                                               {ring.slot() + Memory::kRightAt, byte});
          }
          Cores::end(sums);
        }
        ring.pipeline.mark_empty();
      }
      if (16 * warp < tile.count)
        Memory::Writer::run(RowFinish::of(problem, tile.group), sums, ring.staging(warp), own, tile.left);
    }
  }
};

// The transpose of the members' rows of `grad`, times their scales, times their rows of x.
template <class Element, class Shape, class Cores>
struct OuterJob {
  using Memory = Ring<Element, Shape, Cores>;
  static constexpr int kTeams = 1;

  BlockOuter problem;
  const Member<float>* members;
  OuterTiles tiles;
  AnyMatrices parts;

  __device__ __forceinline__ void produce(Memory& ring) const {
    constexpr int kLines = kStepDepth / 16;
    for (int64_t item = blockIdx.x; item < tiles.count(); item += gridDim.x) {
      const OuterTile tile = tiles[item];
      const int end = tile.segment.end;
      int2 rows[kLines];  // of x and of `grad`
      const auto look_up = [&](int first) {
#pragma unroll
        for (int n = 0; n < kLines; ++n)
          rows[n] = *reinterpret_cast<const int2*>(&members[min(first + own_line() + 16 * n, end - 1)]);
      };
      if (tile.segment.begin < end) look_up(tile.segment.begin);
#pragma unroll 1
      for (int first = tile.segment.begin; first < end; first += kStepDepth, ring.pipeline.advance()) {
        ring.pipeline.await_empty();
#pragma unroll
        for (int n = 0; n < kLines; ++n) {
          const bool exists = first + own_line() + 16 * n < end;
          copy_line<Shape::kRows>(own_place(ring.slot(), n), problem.grad, rows[n].y, tile.top, exists);
          copy_line<Shape::kTokens>(own_place(ring.slot() + Memory::kRightAt, n), problem.x, rows[n].x, tile.left,
                                    exists);
        }
        if (const int own = threadIdx.x % kGroupThreads; own < kStepDepth) {
          copy_async(ring.scales() + own, &members[min(first + own, end - 1)].in_scale);
        }
        arrive_after_copies(ring.pipeline.full_barrier());
        look_up(first + kStepDepth);
      }
    }
  }

  __device__ __forceinline__ void consume(Memory& ring, int warp) const {
    const Cores cores{warp / 4};
    const bool is_scaled = problem.choices.in.scale || problem.choices.out.scale;
    for (int64_t item = blockIdx.x; item < tiles.count(); item += gridDim.x) {
      const OuterTile tile = tiles[item];
      if (tile.segment.group < 0) continue;
      const int steps = __shfl_sync(kWholeWarp, ceil_div(tile.segment.end - tile.segment.begin, kStepDepth), 0);
      typename Shape::Sums sums = {};
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        ring.pipeline.await_full();
        typename Shape::Fragments left[kStepDepth / 16];
#pragma unroll
        for (int n = 0; n < kStepDepth / 16; ++n) {
          const int line = 16 * n + lane() / 16 * 8 + lane() % 8;
          linear::load_matrices<true>(left[n][0], Square::address({ring.slot(), 32 * warp}, line, lane() / 8 % 2 * 16));
        }
        if (is_scaled) {
#pragma unroll
          for (int n = 0; n < kStepDepth / 4; ++n) {
            scale_pair(left[n / 4][0][n % 4], load_run<2>(ring.scales() + n / 2 * 8 + lane() % 4 * 2));
          }
        }
        Cores::publish();
        Cores::begin(sums, left);
#pragma unroll
        for (int n = 0; n < kStepDepth / 16; ++n) {
          cores.template multiply_held<Element, Shape, true>(sums, left[n], {ring.slot() + Memory::kRightAt, 32 * n});
        }
        Cores::end(sums);
        ring.pipeline.mark_empty();
      }
      if (tile.top + 16 * warp >= problem.grad.columns) continue;
      const int row = tile.top + 16 * warp + lane() % 16;
      Memory::Writer::run(RowFinish::of(problem, parts, tile.segment), sums, ring.staging(warp),
                          {0, row < problem.grad.columns ? row : -1, 1, 1}, tile.left);
    }
  }

 private:
  // This thread's piece of one line of each `Square`.
  template <int Columns>
  __device__ __forceinline__ static void copy_line(unsigned target, const AnyMatrices& source, int row, int left,
                                                   bool exists) {
    const Element* line = &source.as<const Element>()(0, row, 0);
    const int first = left + 8 * own_piece();
#pragma unroll
    for (int n = 0; n < Columns / 64; ++n) {
      if (first + 64 * n < static_cast<int>(source.columns))
        copy_or_clear(target + n * Square::kBytes, line + first + 64 * n, exists);
    }
  }

  __device__ __forceinline__ static void scale_pair(uint32_t& pair, const Run<float, 2>& scales) {
    const auto halves = reinterpret_bits<Run<Element, 2>>(pair);
    pair = pack_pair<Element>(static_cast<float>(halves.item[0]) * scales.item[0],
                              static_cast<float>(halves.item[1]) * scales.item[1]);
  }
};

template <class Job, class Shape, class Cores>
__global__ void __launch_bounds__(Shape::kWarps* kWarp + Job::kTeams * kGroupThreads, 1)
    tile_kernel(const __grid_constant__ Job job) {
  using Memory = typename Job::Memory;
  extern __shared__ __align__(linear::kBoxAlignment) unsigned char memory[];
  Memory ring{memory, {shared_address(memory) + Memory::kBarriersAt, kGroupThreads, Shape::kWarps * kWarp}};
  Cores::start(1);
  // The shuffle tells the compiler that whole warps branch.
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kWarp, 0);
  if (warp >= Shape::kWarps) {
    Cores::template become_producer<Shape, 72>();
    job.produce(ring);
    asm volatile("cp.async.wait_all;" ::: "memory");
  } else {
    Cores::template become_consumer<Shape, 216>();
    job.consume(ring, warp);
  }
}

template <class Shape, class Cores, class Job>
void launch_tiles(const Call& call, const Job& job, int64_t tiles) {
  const Grid grid{std::min<int64_t>(tiles, gpu(call).multiprocessors),
                  Shape::kWarps * kWarp + Job::kTeams * kGroupThreads, Job::Memory::kBytes};
  launch<tile_kernel<Job, Shape, Cores>>(call, early(call, grid), job);
}

template <class Visit>
void with_half_type(DType dtype, const Visit& visit) {
  dtype == DType::float16 ? visit(Float16{}) : visit(BFloat16{});
}

template <TileSize Size, class Cores, template <class, bool> class Loader>
void multiply_on(const Call& call, const BlockProduct& problem) {
  using Shape = ShapeOf<Size>;
  const ProductRoutes<float> routes = route_product<float>(call, problem, Size);
  with_half_type(problem.x.dtype, [&]<class Element>(Element) {
    const auto run = [&]<bool Transposed>() {
      const ProductJob<Element, Shape, Cores, Loader<Shape, Transposed>> job{
          {problem.weight, problem.choices}, problem, routes.members, routes.tiles};
      launch_tiles<Shape, Cores>(call, job, routes.most_tiles);
    };
    problem.weight.first.runs_along_rows() ? run.template operator()<false>() : run.template operator()<true>();
  });
}

template <TileSize Size, class Cores>
void outer_on(const Call& call, const BlockOuter& problem) {
  using Shape = ShapeOf<Size>;
  const OuterRoutes<float> routes = route_outer<float>(call, problem, Size, gpu(call).multiprocessors);
  const OuterTiles tiles(problem, routes.segments, Size);
  const auto parts = call.scratch<float>({routes.segments.parts(), problem.grad.columns, problem.x.columns});
  with_half_type(problem.x.dtype, [&]<class Element>(Element) {
    launch_tiles<Shape, Cores>(call, OuterJob<Element, Shape, Cores>{problem, routes.members, tiles, parts},
                               tiles.count());
  });
  add_parts(call, problem, routes.segments, parts);
}

}  // namespace sparring::cuda::blocks
