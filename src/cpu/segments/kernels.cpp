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
  static constexpr int kWidth = kLanes<T>, kTeamSize = 1, kGroupsInStep = 1, kHeldTerms = 0, kHeldSlots = 0, index = 0,
                       count = 1;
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

template <class Walk>
void run_walks(const Call& call, const Model& model, int64_t outlets_size) {
  const double work = static_cast<double>(model.scores.emissions.count()) * (model.labels + model.longest + 16);
  const auto workers = static_cast<int>(at_most<int64_t>(threads_for(call, 4 * work), model.items()));
  const auto memory = call.scratch<uint8_t>({1, workers, ArenaSize::of<Walk>(model)});
  const auto outlets = call.scratch(model.precision(), {workers, 1, outlets_size});
  parallel_tasks(call, model.items(), workers, [&](int64_t item, int worker) {
    const FlushSubnormals flush;
    Model own = model;
    own.outlets = outlets.block(worker, 0, 0, 1, outlets_size);
    own.outlets.row_stride = 0;
    Arena arena{reinterpret_cast<char*>(&memory(0, worker, 0))};
    for (int step = 0; step < model.lengths.most; ++step) Walk::prepare(own, Team{}, item, step);
    Walk(own, arena).run({}, item);
  });
}

void forward(const Call& call, const Model& model) {
  call.note("forward");
  with_types_of<VectorMath>(
      model, [&]<class Value>(const Value&) { run_walks<Forward<Value, Thread<typename Value::T>>>(call, model, 0); });
}

void backward(const Call& call, const Model& model) {
  call.note("backward");
  with_types_of<VectorMath, true>(model, [&]<class Value>(const Value&) {
    run_walks<Backward<Value, Thread<typename Value::T>>>(call, model, model.outlets_size());
  });
}

}  // namespace

template <>
const SegmentKernels& kernel_table() {
  static constexpr SegmentKernels kKernels{forward, backward, decltype(SegmentKernels::run)::of<Bodies>()};
  return kKernels;
}

}  // namespace sparring::SPARRING_BACKEND
