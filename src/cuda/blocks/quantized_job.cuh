// The experts' products with quantized weights. Only the left operand can come from registers, so here that is the
// weight, which the consumers widen on its way to the tensor cores. A tile's sums are [outputs, members].
#pragma once

#include "cuda/blocks/code_loader.cuh"
#include "cuda/blocks/gate_epilogue.cuh"
#include "cuda/blocks/tile_jobs.cuh"

namespace sparring::cuda::blocks {

template <class Mma>
using QuantizedShape = TileShape<kCodeOutputs, quantized_tile(Mma::kHopper).members, 1, 1>;

template <class Format, bool Transposed, class Mma>
struct QuantizedJob
    : QueuedJob<typename Format::Element, QuantizedShape<Mma>, Mma, GroupTile, 1, 12,
                round_up(QuantizedShape<Mma>::Panel::kBytes + CodeLoader<Format, Transposed>::kBytes, kBoxAlignment)> {
  using Base = typename QuantizedJob::QueuedJob;
  using Base::leads_team, Base::note;
  using typename Base::Memory, typename Base::Shape;
  using Element = typename Format::Element;
  using Loader = CodeLoader<Format, Transposed>;
  static constexpr int kChunk = 64;  // of members

  Codes codes;
  int alignment;
  OutputOrder order;
  Matrices<const Element> x;
  const Member<float>* members;
  TileList tiles;
  AnyMatrices bias;  // [0, expert, output]
  GateEpilogue gate;
  AnyMatrices out;  // absent if the sums go to the gate

  __device__ __forceinline__ void produce(Memory& ring, int /*warp*/) const {
    alignment == 16  ? load_tiles<16>(ring)
    : alignment == 8 ? load_tiles<8>(ring)
    : alignment == 4 ? load_tiles<4>(ring)
                     : load_tiles<0>(ring);
    ring.await_empty();
    if (leads_team()) note(ring).count = 0;
    ring.mark_full();
  }

  __device__ __forceinline__ void consume(Memory& ring, int warp) const {
    for (;;) {
      ring.await_full();
      const GroupTile tile = note(ring);
      const int chunks = __shfl_sync(kWholeWarp, ceil_div(tile.count, kChunk), 0);
      if (chunks == 0) return;
      const auto target_of = [&](int member) { return member < tile.count ? members[tile.begin + member].target : -1; };
      const int2 targets{target_of(threadIdx.x % kGroupThreads * 2), target_of(threadIdx.x % kGroupThreads * 2 + 1)};
      typename Shape::Sums sums = {};
      with_constant<Shape::kTokens / kChunk>(chunks - 1, [&]<int Last>() {
        using Used = TileShape<Shape::kRows, kChunk*(Last + 1), 1, 1>;
        multiply<Used>(ring, warp, reinterpret_cast<typename Used::Sums&>(sums));
      });
      finish(tile, warp, sums, targets);
    }
  }

 private:
  template <int Alignment>
  __device__ __forceinline__ void load_tiles(Memory& ring) const {
    const auto depth = static_cast<int>(x.columns);
    typename Base::Queue queue(tiles.taken());
    for (const TileList::Counts counts = tiles.counts(); queue.item() < counts.all; queue.advance()) {
      const GroupTile tile = tiles.at(counts, queue.item());
      typename Loader::template Producer<Alignment> loader(codes, order, tile.group, tile.left);
      const GatheredRows<Element, Shape::kTokens> rows(x, members, tile, tiles.is_second);
#pragma unroll 1
      for (int first = 0; first < depth; first += kStepDepth, ring.advance()) {
        queue.ask_near_end(first, depth);
        ring.await_empty();
        if (leads_team() && first == 0) note(ring) = tile;
        loader.load(ring.data() + Shape::Panel::kBytes, first);
        tile.count <= kChunk / 2 ? rows.template copy<kChunk / 2, kChunk / 2>(ring.data(), first)
                                 : rows.template copy<kChunk>(ring.data(), first);
        arrive_after_copies(ring.full_barrier());
      }
    }
  }

  // Hopper's tensor cores work on each half of a step while the next is widened, so a stage is let go a step late.
  template <class Used>
  __device__ __forceinline__ void multiply(Memory& ring, int warp, typename Used::Sums& sums) const {
    typename Used::Fragments fragments[2][2];
    unsigned earlier_stage = 0;
    Mma::begin(sums);
#pragma unroll 1
    for (int first = 0; first < static_cast<int>(x.columns); first += kStepDepth, ring.advance()) {
      ring.await_full();
      Mma::publish();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Loader::widen(fragments[half], ring.data() + Shape::Panel::kBytes, warp, half);
        Mma::begin(fragments[half]);
#pragma unroll
        for (int n = 0; n < 2; ++n)
          Mma::template multiply_held<Element, Used>(sums, fragments[half][n], {ring.data(), 64 * half + 32 * n});
        if constexpr (Mma::kHopper) {
          asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
          if (half == 0 && first > 0) arrive(earlier_stage);
        }
      }
      earlier_stage = ring.empty_barrier();
      if (!Mma::kHopper) arrive(earlier_stage);
    }
    Mma::end(sums);
    if (Mma::kHopper) arrive(earlier_stage);
  }

  // A group's sums pass through shared memory as [member, 64 outputs], a chunk of members at a time.
  __device__ __forceinline__ void finish(const GroupTile& tile, int warp, const typename Shape::Sums& sums,
                                         int2 own_targets) const {
    const auto sync = [&] { asm volatile("bar.sync %0, %1;" ::"r"(2 + warp / 4), "n"(kGroupThreads) : "memory"); };
    const unsigned staged = shared_address(Base::other().staging[warp / 4 * 4]), own = threadIdx.x % kGroupThreads;
    int* const targets = reinterpret_cast<int*>(Base::other().staging[warp / 4 * 4 + 2]);
    const int left = tile.left + warp / 4 * 2 * kBoxOutputs, unit = left / 2 + own % 4 * 8;
    const AnyMatrices own_bias = bias.block(0, tile.group, 0, 1, bias.columns);
    const auto biases = gate.biases_of<Element>(Transposed || out ? AnyMatrices{} : own_bias, unit);
#pragma unroll 1
    for (int first = 0; first < tile.count; first += kChunk) {
      sync();
      if (first == 0) reinterpret_cast<int2*>(targets)[own] = own_targets;
      with_constant<Shape::kTokens / kChunk>(first / kChunk, [&]<int Chunk>() {
#pragma unroll
        for (int n = 0; n < kChunk / 4; ++n) {
          const uint32_t* pair = &sums[0][kChunk / 2 * Chunk + n / 2 * 4 + n % 2];
          const unsigned place =
              Square::offset(lane() % 4 * 2 + n % 2, 2 * Loader::own_output(warp % 4)) + n / 2 * 8 * kPanelBytes;
          const unsigned address = staged + place;
          asm volatile("st.shared.u32 [%0], %1; // %2" ::"r"(address),
                       "r"(pack_pair<Element>(__uint_as_float(pair[0]), __uint_as_float(pair[2]))), "n"(Chunk)
                       : "memory");
        }
      });
      sync();
      if (Transposed || out) {
        write_rows(staged, targets + first, left + own % 8 * 8, own_bias);
      } else {
#pragma unroll 1
        for (int member = own / 4; member < kChunk; member += kGroupThreads / 4) {
          gate.finish_units<Element, kBoxOutputs>(
              targets[first + member], unit, static_cast<bool>(own_bias), biases,
              [&](int piece) { return staged + Square::offset(member, 16 * piece); });
        }
      }
    }
  }

  __device__ __forceinline__ void write_rows(unsigned staged, const int* targets, int column,
                                             const AnyMatrices& own_bias) const {
    const int own = threadIdx.x % kGroupThreads, remaining = static_cast<int>(out.columns) - column;
    const auto line_of = [&](int member) {
      return static_cast<Element*>(out.data) + targets[member] * out.row_stride + column;
    };
    const auto piece_of = [&](int member) { return staged + Square::offset(member, own % 8 * 16); };
    if (remaining >= 8 && !own_bias && has_aligned_rows(out)) {
#pragma unroll
      for (int n = 0; n < kChunk; n += kGroupThreads / 8) {
        if (const int member = n + own / 8; targets[member] >= 0)
          *reinterpret_cast<uint4*>(line_of(member)) = shared_at<uint4>(piece_of(member));
      }
      return;
    }
#pragma unroll 1
    for (int n = 0; n < min(remaining, 8); ++n) {
      const float more = own_bias ? static_cast<float>(own_bias.as<const Element>()(0, 0, column + n)) : 0;
#pragma unroll
      for (int top = 0; top < kChunk; top += kGroupThreads / 8) {
        if (const int member = top + own / 8; targets[member] >= 0)
          line_of(member)[n] = Element(static_cast<float>(shared_at<Element>(piece_of(member) + 2 * n)) + more);
      }
    }
  }
};

template <class Mma>
void multiply_quantized_on(const Call& call, const QuantizedProduct& problem) {
  const Codes& codes = problem.projection.codes;
  const ProductRouting<float>& routing = *problem.routed.routing;
  constexpr TileSize kSize = quantized_tile(Mma::kHopper);
  const auto across = static_cast<unsigned>(ceil_div(problem.projection.weight.rows, kSize.columns));
  const SlotGating& gating = problem.gating;
  with_format(codes, problem.x.dtype, [&]<class Format>(Format) {
    const auto run = [&]<bool Transposed>() {
      using Job = QuantizedJob<Format, Transposed, Mma>;
      const Job job{
          {},
          codes,
          alignment_of(codes),
          {!problem.out && gating.formula.gate == GateRows::first ? static_cast<int>(gating.hidden.columns) : 0},
          problem.x.as<const typename Format::Element>(),
          routing.members,
          {routing.tiles.bands, routing.tiles.counters, kSize, across, problem.routed.is_second, Job::kChunk},
          problem.projection.bias,
          {gating.formula, gating.before, gating.hidden},
          problem.out};
      launch_job(call, job, routing.most_tiles / routing.tiles.across * across);
    };
    codes.is_transposed ? run.template operator()<true>() : run.template operator()<false>();
  });
}

}  // namespace sparring::cuda::blocks
