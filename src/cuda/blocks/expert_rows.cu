// The passes over single arrays in a layer of experts.
#include "cuda/base/for_each.cuh"
#include "cuda/blocks/gate_pieces.cuh"
#include "cuda/blocks/kernels.cuh"
#include "cuda/reduce/warp.cuh"

namespace sparring::cuda::blocks {
namespace {

constexpr int kRowWarps = kThreads / kWarp;
constexpr int kPiece = 8;

// A warp has a slot. Every array's rows are contiguous, and start at multiples of Width.
template <class Element, int Width, bool IsBackward>
__global__ void __launch_bounds__(kThreads) gate_kernel(const __grid_constant__ SlotGating problem, int inner) {
  using T = ComputeOf<Element>;
  using Runs = GateRuns<T, Width>;
  await_earlier_kernels();
  if (global_thread() / kWarp >= problem.before.rows) return;
  const auto row = static_cast<unsigned>(global_thread() / kWarp), slots = static_cast<unsigned>(problem.slots.slots);
  const unsigned token = row / slots, slot = row % slots;
  const int64_t expert = problem.slots.block_at(token, slot);
  const T weight = problem.slots.scale.load<T>(0, token, slot);
  const GateRows gate = problem.formula.gate;
  const int sides = gate == GateRows::none ? 1 : 2;
  const auto line = [&](const AnyMatrices& all) { return static_cast<Element*>(all.data) + row * all.row_stride; };
  T dot = 0;
#pragma unroll 1
  for (int unit = lane() * Width; unit < inner && expert >= 0; unit += kWarp * Width) {
    Runs runs{};
    Run<Element, Width> changes{};
    const Run<Element, Width> stored[] = {
        load_run<Width>(line(problem.before) + Runs::column_of(gate, inner, unit, 0)),
        load_run<Width>(line(problem.before) + Runs::column_of(gate, inner, unit, sides - 1))};
    if constexpr (IsBackward) changes = load_run<Width>(line(problem.to_hidden) + unit);
    runs.take(0, stored[0]), runs.take(1, stored[1]);
    runs.sort(gate);
    T values[Width];
    with_gating<ScalarMath<T>>(problem.formula, [&](const auto& gating) {
      const auto each = [&](const auto& slopes_of) {
#pragma unroll
        for (int n = 0; n < Width; ++n) {
          const GateSlopes<T> slopes = slopes_of(runs.item[0][n], runs.item[1][n]);
          const auto change = static_cast<T>(changes.item[n]);
          values[n] = IsBackward ? slopes.value * weight : slopes.value;
          dot += slopes.value * change;
          runs.item[0][n] = slopes.to_g * (change * weight), runs.item[1][n] = slopes.to_u * (change * weight);
        }
      };
      sides == 1 ? each([&](T g, T) { return gating.alone(g); }) : each([&](T g, T u) { return gating.gated(g, u); });
    });
    if (problem.hidden) store_run<Width>(line(problem.hidden) + unit, values);
    if constexpr (IsBackward) {
      runs.template sort<true>(gate);
      store_run<Width>(line(problem.to_before) + Runs::column_of(gate, inner, unit, 0), runs.item[0]);
      if (sides == 2) store_run<Width>(line(problem.to_before) + Runs::column_of(gate, inner, unit, 1), runs.item[1]);
    }
  }
  if (!problem.to_weights) return;
#pragma unroll 4
  for (int64_t column = lane(); problem.last_bias && expert >= 0 && column < problem.grad.columns; column += kWarp) {
    dot += static_cast<T>(problem.grad.as<const Element>()(0, token, column)) *
           static_cast<T>(problem.last_bias.as<const Element>()(0, expert, column));
  }
  dot = lanes_sum(dot, kWarp);
  if (lane() == 0) problem.to_weights.store(0, token, slot, expert == kBadSlot ? kNaN<T> : dot);
}

struct SlotSum {
  Gate slots;
  AnyMatrices rows, bias, out;
  AnyMatrices before;  // its rows that no product wrote are cleared
  bool has_whole_pieces;
};

// A lane has a piece of one token's row, and adds its slots in order.
template <class Element>
__global__ void __launch_bounds__(kThreads, 4)
    add_slots_kernel(const __grid_constant__ SlotSum problem, const Numbering warps) {
  constexpr int kBatch = 8;
  await_earlier_kernels();
  if (global_thread() / kWarp >= warps.count()) return;
  const Position at = warps[global_thread() / kWarp];
  const auto slots = static_cast<int>(problem.slots.slots),
             column = static_cast<int>(at.column * kWarp + lane()) * kPiece;
  const int remaining = static_cast<int>(problem.out.columns) - column;
  float totals[kPiece] = {};
#pragma unroll 1
  for (int first = 0; first < slots; first += kBatch) {
    const int own = first + lane() % kBatch;
    const int expert = own < slots ? static_cast<int>(problem.slots.block_at(at.row, own)) : kEmptySlot;
    const float given = own < slots ? problem.slots.scale.load<float>(0, at.row, own) : 0;
    const float weight = expert == kBadSlot ? kNaN<float> : expert < 0 ? 0 : given;
    const unsigned written = __ballot_sync(kWholeWarp, expert >= 0);
    const Element* const line =
        static_cast<const Element*>(problem.rows.data) + (at.row * slots + first) * problem.rows.row_stride + column;
    Run<uint32_t, kPiece / 2> pieces[kBatch] = {};
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      if ((written >> n & 1) != 0 && remaining > 0)
        pieces[n] = load_last_time(reinterpret_cast<const uint32_t*>(line + n * problem.rows.row_stride));
    }
#pragma unroll
    for (int n = 0; n < kBatch; ++n) {
      const float factor = __shfl_sync(kWholeWarp, weight, n);
      const auto piece = reinterpret_bits<Run<Element, kPiece>>(pieces[n]);
#pragma unroll
      for (int item = 0; item < kPiece; ++item) totals[item] += factor * static_cast<float>(piece.item[item]);
    }
    if (!problem.bias && (!problem.before || __all_sync(kWholeWarp, expert >= 0 || own >= slots))) continue;
#pragma unroll 1
    for (int n = 0; n < min(kBatch, slots - first); ++n) {
      const float factor = __shfl_sync(kWholeWarp, weight, n);
      if (const int chosen = __shfl_sync(kWholeWarp, expert, n); chosen >= 0 && problem.bias) {
        const auto piece = read_eight<uint16_t>(problem.bias, problem.has_whole_pieces, chosen, column);
#pragma unroll
        for (int item = 0; item < kPiece; ++item)
          totals[item] += factor * static_cast<float>(reinterpret_bits<Element>(piece.item[item]));
      } else if (chosen < 0 && problem.before && at.column == 0) {
        for (int64_t place = lane(); place < problem.before.columns; place += kWarp)
          problem.before.as<uint16_t>()(0, at.row * slots + first + n, place) = 0;
      }
    }
  }
  if (remaining <= 0) return;
  Element* const target = &problem.out.as<Element>()(0, at.row, column);
  if (problem.has_whole_pieces) return store_run<kPiece>(target, totals);
#pragma unroll
  for (int item = 0; item < kPiece; ++item) {
    if (item < remaining) target[item * problem.out.column_stride] = Element(totals[item]);
  }
}

}  // namespace

void gate_slots(const Call& call, const SlotGating& gating) {
  const auto inner = static_cast<int>(gating.before.columns / (gating.formula.gate == GateRows::none ? 1 : 2));
  const Grid grid = early(call, {ceil_div(gating.before.rows, kRowWarps)});
  with_float_type(gating.before.dtype, [&]<class Element>(Element) {
    const auto run = [&]<int Width>() {
      gating.is_backward ? launch<gate_kernel<Element, Width, true>>(call, grid, gating, inner)
                         : launch<gate_kernel<Element, Width, false>>(call, grid, gating, inner);
    };
    if constexpr (HalfType<Element>) {
      if (inner % kPiece == 0 && has_whole_pieces(gating.before)) return run.template operator()<kPiece>();
    }
    run.template operator()<1>();
  });
}

void add_slots(const Call& call, const ExpertPass& pass, const AnyMatrices& rows) {
  const bool is_backward = pass.gating.is_backward;
  const SlotSum problem{is_backward ? pass.choices().out : pass.gating.slots,
                        rows,
                        pass.second.bias,
                        pass.out,
                        is_backward ? AnyMatrices{} : pass.gating.before,
                        has_whole_pieces(pass.out) && (!pass.second.bias || has_whole_pieces(pass.second.bias))};
  const Numbering warps({1, pass.out.rows, ceil_div(pass.out.columns, kWarp * kPiece)});
  with_half_type(rows.dtype, [&]<class Element>(Element) {
    launch<add_slots_kernel<Element>>(call, early(call, {ceil_div(warps.count(), kRowWarps)}), problem, warps);
  });
}

}  // namespace sparring::cuda::blocks
