// The CPU's schedule for segments. A thread has an item, and a vector has labels side by side.
#include "core/base/entry_points.h"
#include "core/segments/backward.h"
#include "core/segments/forward.h"
#include "core/segments/problems.h"
#include "cpu/base/teams.h"

namespace sparring::SPARRING_BACKEND {
namespace {

using namespace segments;

// As segments::Label.
template <class T>
struct Labels : Lanes {
  [[nodiscard]] SPARRING_INLINE Vec<T> read(const AnyMatrices& source, int64_t matrix, int64_t row, T padding) const {
    if (source.dtype == kDTypeOf<T>) return load(&source.as<const T>()(matrix, row, 0), source.column_stride, padding);
    Vec<T> values = splat(padding);
    for (int lane = 0; lane < count; ++lane) values[lane] = source.as<const float>()(matrix, row, index + lane);
    return values;
  }
  SPARRING_INLINE void write(const AnyMatrices& target, int64_t matrix, int64_t row, Vec<T> values) const {
    if (target.dtype == kDTypeOf<T>) return store(&target.as<T>()(matrix, row, 0), target.column_stride, values);
    for (int lane = 0; lane < count; ++lane)
      target.as<float>()(matrix, row, index + lane) = static_cast<float>(values[lane]);
  }
};

struct Broadcast {
  int index;

  template <class T>
  SPARRING_INLINE Vec<T> load(const T* row, int64_t /*stride*/, T /*padding*/) const {
    return splat(row[index]);
  }
};

// As core/segments/walks.h describes it.
template <class T>
struct Thread {
  static constexpr int kWidth = kLanes<T>, kTeamSize = 1, kGroupsInStep = 1, index = 0, count = 1;
  static constexpr bool kStages = false;
  Alone team;

  static Labels<T> place(int group, int labels) {
    return {{int64_t{group} * kWidth, at_most(kWidth, labels - group * kWidth)}};
  }
  static Broadcast all(int label) { return {label}; }
  static T first_lane(Vec<T> values) { return values[0]; }
  static CellRow<T> stage(T* /*buffer*/, CellRow<T> rows, int /*count*/) { return rows; }
  static void await_stages() {}
  static void meet() {}
  static void prefetch(const AnyMatrices& /*matrices*/, int64_t /*matrix*/) {}
};

// `per_worker` holds what a walk takes beside the model, in a row for each worker.
template <class Walk, class... Rows>
void run_walks(const Call& call, const Model& model, int workers, const Rows&... per_worker) {
  using T = typename Walk::T;
  const auto memory = call.scratch<uint8_t>({1, workers, ArenaSize::of<Walk>(model)});
  parallel_tasks(call, model.items(), workers, [&](int64_t item, int worker) {
    const FlushSubnormals flush;
    Arena arena{reinterpret_cast<char*>(&memory(0, worker, 0))};
    const auto walk = [&](const auto&... own) {
      for (int step = 0; step < model.lengths.most; ++step) Walk::prepare(model, Team{}, item, step, own...);
      Walk(model, arena).run({}, item, own...);
    };
    walk(Matrices<T>({}, &per_worker(0, worker, 0))...);
  });
}

int workers_for(const Call& call, const Model& model) {
  const double work = static_cast<double>(model.scores.emissions.count()) * (model.labels + model.longest + 16);
  return static_cast<int>(at_most<int64_t>(threads_for(call, 4 * work), model.items()));
}

void forward(const Call& call, const Model& model) {
  call.note("forward");
  with_types_of<VectorMath>(model, [&]<class Value>(const Value&) {
    run_walks<Forward<Value, Thread<typename Value::T>>>(call, model, workers_for(call, model));
  });
}

void backward(const Call& call, const Model& model) {
  call.note("backward");
  const int workers = workers_for(call, model);
  with_types_of<VectorMath, true>(model, [&]<class Value>(const Value&) {
    using T = typename Value::T;
    const auto outlets =
        call.scratch<T>({1, workers, int64_t{model.lengths.most} * parts_of(Value::kKind) * model.labels});
    run_walks<Backward<Value, Thread<T>>>(call, model, workers, outlets);
  });
}

}  // namespace

template <>
const SegmentKernels& kernel_table() {
  static constexpr SegmentKernels kKernels{forward, backward, decltype(SegmentKernels::run)::of<Bodies>()};
  return kKernels;
}

}  // namespace sparring::SPARRING_BACKEND
