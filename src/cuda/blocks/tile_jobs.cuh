// Grouped products on the tensor cores, as jobs for the pipeline. Here the left operand's rows are
// gathered, so a Shape's rows are a tile's members and its tokens are the tile's columns.
#pragma once

#include "cuda/blocks/epilogue.cuh"
#include "cuda/blocks/weight_loaders.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/hints.cuh"

namespace sparring::cuda::blocks {

inline constexpr int kStepDepth = kPanelBytes / 2;

template <TileSize Size>
using ShapeOf = TileShape<Size.members, Size.columns, 1, 1>;

// What both jobs have. Tiles differ in cost, so a block takes its next one from a queue when it is ready to. Each stage
// has a Note: that of a tile's first stage tells the consumers which tile it is, and one more that there are none left.
template <class Element, class TileShape, class MmaPolicy, class Note, int Teams, int MostStages,
          int StageBytes = (TileShape::kRows + TileShape::kTokens) * kPanelBytes>
struct QueuedJob {
  using Shape = TileShape;
  using Mma = MmaPolicy;
  using Writer = RowWriter<Element, Shape, std::is_same_v<Note, GroupTile>>;
  static constexpr int kRightAt = Shape::kRows * kPanelBytes;
  static constexpr int kStageBytes = StageBytes;
  static constexpr int kStages =
      stages_that_fit<Mma>(kStageBytes + sizeof(Note), Shape::kWarps* Writer::kWarpBytes + 16, MostStages);
  struct alignas(16) Other {
    float staging[Shape::kWarps][Writer::kWarpBytes / sizeof(float)];
    Note notes[kStages];
    unsigned next_items[2];
  };
  using Memory = Ring<kStages, kStageBytes, sizeof(Other)>;
  static constexpr int kProducers = Teams * kGroupThreads;
  static constexpr int kProducerRegisters = Shape::kSumsCrowdRegisters ? 72 : 0;
  static constexpr int kFillArrivals = kGroupThreads;

  // The producers' place in the queue. Each block starts with the item of its own number.
  class Queue {
   public:
    __device__ __forceinline__ explicit Queue(int* taken) : taken_(taken) { item_ = blockIdx.x; }
    __device__ __forceinline__ unsigned item() const { return item_; }
    // Once for each item, and early enough to hide the wait.
    // The compiler would make a warp wait for an `atomicAdd` on the spot.
    __device__ __forceinline__ void ask_for_next() {
      if (leads()) next_ = atomicInc(reinterpret_cast<unsigned*>(taken_), INT32_MAX);
    }
    // The same, at each step of an item of that depth.
    __device__ __forceinline__ void ask_near_end(int first, int depth) {
      constexpr int kStepsEarly = 3;
      if (first == max((depth - 1) / kStepDepth - kStepsEarly, 0) * kStepDepth) ask_for_next();
    }
    __device__ __forceinline__ void advance() {
      unsigned& passed = other().next_items[parity_ ^= 1];
      if (leads()) passed = gridDim.x + next_;
      asm volatile("bar.sync 1, %0;" ::"n"(kProducers) : "memory");
      item_ = passed;
    }

   private:
    __device__ __forceinline__ static bool leads() { return threadIdx.x == Shape::kWarps * kWarp; }

    int* taken_;
    unsigned item_, next_ = 0, parity_ = 0;
  };

  SPARRING_INLINE static int cluster() { return 1; }
  __device__ __forceinline__ static void prepare() {}
  __device__ __forceinline__ static Other& other() { return *Memory::template other<Other>(); }
  __device__ __forceinline__ static Note& note(const Memory& ring) { return other().notes[ring.stage()]; }
  __device__ __forceinline__ static bool leads_team() { return threadIdx.x % kGroupThreads == 0; }
};

// A producer's share of a tile's rows of x. It runs alone on its scheduler, so a step's instructions count.
template <class Element, int Members>
class GatheredRows {
 public:
  __device__ __forceinline__ GatheredRows(const Matrices<const Element>& x, const Member<float>* members,
                                          const GroupTile& tile, bool is_second)
      : count_(tile.count), remaining_(static_cast<int>(x.columns) - 8 * own_piece()) {
#pragma unroll
    for (int n = 0; n < Members / 16; ++n) {
      const Member<float>& member = members[tile.begin + min(own_line() + 16 * n, tile.count - 1)];
      starts_[n] = x.data + *(is_second ? &member.target : &member.source) * x.row_stride;
      compute_now(starts_[n]);
    }
  }

  // Copies whole groups of AtOnce rows, up to Most. Those beyond keep whatever they held, which reaches no result.
  template <int AtOnce, int Most = Members>
  __device__ __forceinline__ void copy(unsigned box, int first) const {
    const unsigned column = first < remaining_ ? first + 8 * own_piece() : 0;
#pragma unroll
    for (int top = 0; top < Most; top += AtOnce) {
      if (top > 0 && top >= count_) break;
      const void* pieces[AtOnce / 16];
#pragma unroll
      for (int n = 0; n < AtOnce / 16; ++n) pieces[n] = starts_[top / 16 + n] + column;
      const unsigned place = own_place(box, top / 16) + zero_after(pieces);
#pragma unroll
      for (int n = 0; n < AtOnce / 16; ++n) copy_or_clear(place + n * 16 * kPanelBytes, pieces[n], first < remaining_);
    }
  }

 private:
  const Element* starts_[Members / 16];
  int count_, remaining_;
};

// Producers that wait for their own loads keep the tensor cores waiting too, so two teams take the steps in turn. More
// stages would then shrink L1, which must hold those loads while they are in flight.
template <class Element, class Shape, class Mma, class Loader, bool Waits = Loader::kStores && Mma::kHopper>
using ProductBase = QueuedJob<Element, Shape, Mma, GroupTile, Waits ? 2 : 1, Waits ? 4 : 12>;

// Leaves a product to its `RowWriter`.
struct NoGate {};

// The members' rows of x times their block.
template <class Element, class Shape, class Mma, class Loader, class Gated>
struct ProductJob : ProductBase<Element, Shape, Mma, Loader> {
  using Base = ProductBase<Element, Shape, Mma, Loader>;
  using Base::kRightAt, Base::leads_team, Base::note;
  using typename Base::Memory;
  static constexpr int kTeams = Base::kProducers / kGroupThreads;

  Loader loader;
  BlockProduct problem;
  const Member<float>* members;
  TileList tiles;
  Gated gate;

  __device__ __forceinline__ void produce(Memory& ring, int warp) const {
    const auto x = problem.x.as<const Element>();
    const auto across = static_cast<unsigned>(problem.choices.in.blocks);
    const auto depth = static_cast<int>(x.columns);
    unsigned iteration = warp / 4;
    typename Base::Queue queue(tiles.taken());
    for (const TileList::Counts counts = tiles.counts(); queue.item() < counts.all; queue.advance()) {
      const GroupTile tile = tiles.at(counts, queue.item());
      const GatheredRows<Element, Shape::kRows> rows(x, members, tile, tiles.is_second);
      const int out_block = tile.group / across;
      const int in_block = tile.group % across;
#pragma unroll 1
      for (int first = 0; first < depth; first += kStepDepth, ring.advance()) {
        queue.ask_near_end(first, depth);
        if (iteration++ % kTeams != 0) continue;
        const auto claim_stage = [&] {
          ring.await_empty();
          if (leads_team() && first == 0) note(ring) = tile;
        };
        const auto copy_x = [&] { rows.template copy<32>(ring.data(), first); };
        const BlockStep step{out_block, in_block, tile.left, first};
        loader.load(ring.data() + kRightAt, ring.full_barrier(), step, claim_stage, copy_x);
        arrive_after_copies(ring.full_barrier());
      }
    }
    if (iteration % kTeams != 0) return;
    ring.await_empty();
    if (leads_team()) note(ring).count = 0;
    ring.mark_full();
  }

  __device__ __forceinline__ void consume(Memory& ring, int warp) const {
    const Mma mma{warp / 4};
    const int row = 16 * warp + lane() % 16;
    [[maybe_unused]] typename Base::Writer writer(Base::other().staging[warp]);
    for (;;) {
      ring.await_full();
      const GroupTile tile = note(ring);
      if (__all_sync(kWholeWarp, tile.count == 0)) return;
      const Member<float> own = row < tile.count ? members[tile.begin + row] : Member<float>{0, -1, 0, 0};
      const bool has_rows = __any_sync(kWholeWarp, (Mma::kHopper ? warp / 4 * 4 : warp) * 16 < tile.count);
      typename Shape::Sums sums = {};
#pragma unroll 1
      for (int first = 0; first < static_cast<int>(problem.x.columns); first += kStepDepth) {
        ring.await_full();
        if (has_rows) {
          Mma::publish();
          Mma::begin(sums);
#pragma unroll
          for (int byte = 0; byte < kPanelBytes; byte += 32) {
            mma.template multiply_dense<Element, Shape, Loader::kTransposed>(sums, {ring.data(), byte},
                                                                             {ring.data() + kRightAt, byte});
          }
          Mma::end(sums);
        }
        ring.mark_empty();
      }
      if (16 * warp >= tile.count) continue;
      const RowEpilogue epilogue = RowEpilogue::of(problem, tile.group);
      if constexpr (std::is_same_v<Gated, NoGate>) {
        writer.take(epilogue, sums, own, tile.left);
      } else {
        gate.template take<Element, Shape>(Base::other().staging[warp], epilogue.bias, sums, own.target, tile.left);
      }
    }
  }
};

// Whether the products of the two scales are all 1, or all of the half type.
enum class Scaling { none, narrow, wide };

inline Scaling scaling_of(const Choices& choices) {
  const AnyMatrices &in = choices.in.scale, &out = choices.out.scale;
  if (!in && !out) return Scaling::none;
  return (in && out) || !is_half((in ? in : out).dtype) ? Scaling::wide : Scaling::narrow;
}

struct alignas(16) OuterNote {
  float scales[kStepDepth];
  OuterTile tile;
};

// The transpose of the members' rows of `grad`, times their scales, times their rows of x.
template <class Element, class Shape, class Mma>
struct OuterJob : QueuedJob<Element, Shape, Mma, OuterNote, 1, 12> {
  using Base = QueuedJob<Element, Shape, Mma, OuterNote, 1, 12>;
  using Base::kRightAt, Base::leads_team, Base::note;
  using typename Base::Memory;

  BlockOuter problem;
  const Member<float>* members;
  OuterTiles tiles;
  int* taken;
  AnyMatrices parts;
  Scaling scaling;

  __device__ __forceinline__ void produce(Memory& ring, int /*warp*/) const {
    constexpr int kLines = kStepDepth / 16;
    for (typename Base::Queue queue(taken); queue.item() < tiles.count(); queue.advance()) {
      queue.ask_for_next();
      const OuterTile tile = tiles[queue.item()];
      if (tile.segment.group < 0) continue;
      const int end = tile.segment.end;
      // Those of x and of `grad`. A load comes back only after the copies before it, so it is a step ahead of them.
      int2 next_rows[kLines];
      const auto look_up = [&](int first) {
#pragma unroll
        for (int n = 0; n < kLines; ++n)
          next_rows[n] = *reinterpret_cast<const int2*>(&members[max(min(first + own_line() + 16 * n, end - 1), 0)]);
      };
      int first = tile.segment.begin;
      look_up(first);
      // A segment without members still takes a stage, for its note.
      do {
        const auto rows = std::to_array(next_rows);
        look_up(first + kStepDepth);
        ring.await_empty();
        if (leads_team() && first == tile.segment.begin) note(ring).tile = tile;
#pragma unroll
        for (int n = 0; n < kLines; ++n) {
          if (first + 16 * n >= end) break;
          const bool exists = first + own_line() + 16 * n < end;
          copy_line<Shape::kRows>(own_place(ring.data(), n), problem.grad, rows[n].y, tile.top, exists);
          copy_line<Shape::kTokens>(own_place(ring.data() + kRightAt, n), problem.x, rows[n].x, tile.left, exists);
        }
        if (const int own = threadIdx.x % kGroupThreads; own < kStepDepth && first < end) {
          copy_async(note(ring).scales + own, &members[min(first + own, end - 1)].in_scale);
        }
        arrive_after_copies(ring.full_barrier());
        ring.advance();
        first += kStepDepth;
      } while (first < end);
    }
    ring.await_empty();
    if (leads_team()) note(ring).tile.segment.group = -1;
    ring.mark_full();
  }

  __device__ __forceinline__ void consume(Memory& ring, int warp) const {
    const Mma mma{warp / 4};
    typename Base::Writer writer(Base::other().staging[warp]);
    for (;;) {
      ring.await_full();
      const OuterTile tile = note(ring).tile;
      if (__all_sync(kWholeWarp, tile.segment.group < 0)) return writer.write_all();
      int remaining = __shfl_sync(kWholeWarp, tile.segment.end - tile.segment.begin, 0);
      const bool is_empty = remaining == 0;
      typename Shape::Sums sums = {};
#pragma unroll 1
      for (; remaining > kStepDepth - 16; remaining -= kStepDepth) {
        ring.await_full();
        add_members<kStepDepth / 16>(mma, ring, sums, warp, 0);
        ring.mark_empty();
        writer.write_some();
      }
      if (remaining > 0 || is_empty) {
        ring.await_full();
#pragma unroll 1
        for (int first = 0; first < remaining; first += 16) add_members<1>(mma, ring, sums, warp, first);
        ring.mark_empty();
      }
      if (tile.top + 16 * warp >= problem.grad.columns) continue;
      const int row = tile.top + 16 * warp + lane() % 16;
      writer.take(RowEpilogue::of(problem, parts, tile.segment), sums, {0, row < problem.grad.columns ? row : -1, 1, 1},
                  tile.left);
    }
  }

 private:
  // Adds Count times 16 of a stage's members, from `first`.
  template <int Count>
  __device__ __forceinline__ void add_members(const Mma& mma, const Memory& ring, typename Shape::Sums& sums, int warp,
                                              int first) const {
    typename Shape::Fragments left[Count];
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const int line = first + 16 * n + lane() / 16 * 8 + lane() % 8;
      load_matrices<true>(left[n][0], Square::address({ring.data(), 32 * warp}, line, lane() / 8 % 2 * 16));
    }
    const auto scale_each = [&](const auto& scaled) {
#pragma unroll
      for (int n = 0; n < 4 * Count; ++n) {
        uint32_t& pair = left[n / 4][0][n % 4];
        pair = scaled(pair, load_run<2>(note(ring).scales + first + n / 2 * 8 + lane() % 4 * 2));
      }
    };
    if (scaling == Scaling::narrow) {
      scale_each([](uint32_t pair, Run<float, 2> scales) {
        return multiply_pairs<Element>(pair, pack_pair<Element>(scales.item[0], scales.item[1]));
      });
    } else if (scaling == Scaling::wide) {
      scale_each([](uint32_t pair, Run<float, 2> scales) {
        const auto halves = reinterpret_bits<Run<Element, 2>>(pair);
        return pack_pair<Element>(static_cast<float>(halves.item[0]) * scales.item[0],
                                  static_cast<float>(halves.item[1]) * scales.item[1]);
      });
    }
    Mma::publish();
    Mma::begin(sums, left);
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      mma.template multiply_held<Element, Shape, true>(sums, left[n],
                                                       {ring.data() + kRightAt + first * kPanelBytes, 32 * n});
    }
    Mma::end(sums);
  }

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
};

template <TileSize Size, class Mma, template <class, class, bool> class Loader, bool Transposed, class Gated = NoGate>
void launch_product(const Call& call, const BlockProduct& problem, const Routed& routed, RowOrder order = {},
                    const Gated& gate = {}) {
  using Shape = ShapeOf<Size>;
  const ProductRouting<float> routing = routed.routing ? *routed.routing : route_product<float>(call, problem, Size);
  const auto across = static_cast<unsigned>(ceil_div(problem.weight.first.rows, Size.columns));
  const TileList tiles{routing.tiles.bands, routing.tiles.counters, Size, across, routed.is_second};
  with_half_type(problem.x.dtype, [&]<class Element>(Element) {
    const ProductJob<Element, Shape, Mma, Loader<Element, Shape, Transposed>, Gated> job{
        {}, {problem, order}, problem, routing.members, tiles, gate};
    launch_job(call, job, routing.most_tiles / routing.tiles.across * across);
  });
}

template <TileSize Size, class Mma, template <class, class, bool> class Loader>
void multiply_on(const Call& call, const BlockProduct& problem, const Routed& routed) {
  problem.weight.first.runs_along_rows() ? launch_product<Size, Mma, Loader, false>(call, problem, routed)
                                         : launch_product<Size, Mma, Loader, true>(call, problem, routed);
}

template <TileSize Size, class Mma>
void outer_on(const Call& call, const BlockOuter& problem) {
  using Shape = ShapeOf<Size>;
  const OuterRouting<float> routing = route_outer<float>(call, problem, Size, gpu(call).multiprocessors);
  const OuterTiles tiles(problem, routing.segments, Size);
  const auto parts = call.scratch<float>({routing.segments.parts(), problem.grad.columns, problem.x.columns});
  with_half_type(problem.x.dtype, [&]<class Element>(Element) {
    launch_job(call,
               OuterJob<Element, Shape, Mma>{
                   {}, problem, routing.members, tiles, routing.taken, parts, scaling_of(problem.choices)},
               tiles.count());
  });
  add_parts(call, problem, routing.segments, parts);
}

}  // namespace sparring::cuda::blocks
