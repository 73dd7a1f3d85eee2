// The formula between an expert's two products, and its gradients.
#include "cpu/base/simd_math.h"
#include "cpu/blocks/groups.h"

namespace sparring::SPARRING_BACKEND::blocks {
namespace {

template <class T, class Formula>
void gate_slot(const SlotGating& problem, const Formula& formula, int64_t row) {
  const GateRows gate = problem.formula.gate;
  const int64_t token = row / problem.slots.slots, slot = row % problem.slots.slots,
                expert = problem.slots.block_at(token, slot);
  const AnyMatrices g = gate_side(problem.before, gate, false), u = gate_side(problem.before, gate, true);
  const AnyMatrices to_g = gate_side(problem.to_before, gate, false), to_u = gate_side(problem.to_before, gate, true);
  const T weight = problem.is_backward ? problem.slots.scale.load<T>(0, token, slot) : 1;
  Vec<T> dot{};
  for (int64_t unit = 0; expert >= 0 && unit < g.columns; unit += kLanes<T>) {
    const Vec<T> own = load_any<T>(g, row, unit);
    const GateSlopes<Vec<T>> slopes =
        gate == GateRows::none ? formula.alone(own) : formula.gated(own, load_any<T>(u, row, unit));
    if (problem.hidden) store_any<T>(problem.hidden, row, unit, slopes.value * weight);
    if (!problem.is_backward) continue;
    const Vec<T> change = load_any<T>(problem.to_hidden, row, unit);
    dot += slopes.value * change;
    store_any<T>(to_g, row, unit, slopes.to_g * (change * weight));
    if (gate != GateRows::none) store_any<T>(to_u, row, unit, slopes.to_u * (change * weight));
  }
  if (!problem.to_weights) return;
  for (int64_t column = 0; problem.last_bias && expert >= 0 && column < problem.grad.columns; column += kLanes<T>)
    dot += load_any<T>(problem.grad, token, column) * load_any<T>(problem.last_bias, expert, column);
  problem.to_weights.store(0, token, slot, across_lanes<T>(dot, std::plus{})[0]);
}

}  // namespace

void gate_slots(const Call& call, const SlotGating& problem) {
  const int workers = threads_for(call, 8 * static_cast<double>(problem.before.count()));
  with_compute_type(problem.before.dtype, [&]<class T>(T) {
    parallel_tasks(call, problem.before.rows, workers, [&](int64_t row, int /*worker*/) {
      with_gating<VectorMath<T>>(problem.formula, [&](const auto& formula) { gate_slot<T>(problem, formula, row); });
    });
  });
}

}  // namespace sparring::SPARRING_BACKEND::blocks
