// Graphs whose vectors fit in shared memory. A block has a walk, and a warp a stream of bundles.
//
// An iteration sums what arrives at each state, and then takes the states in order to emit. The vector is rescaled
// only there, so a forward message is kept as soon as it is made.
//
// Where multiprocessors are idle, a cluster has the walk. Each block then has a part of every stream, and all states.
#include "core/chain/schedule_functors.h"
#include "cuda/chain/bundle_stream.cuh"
#include "cuda/ptx/clusters.cuh"

namespace sparring::cuda::chain {
namespace {

// A warp sums what has arrived at `count` states in all the cluster's blocks. Each load from another block is slow, so
// it takes as many values as it can.
template <class Value>
__device__ __forceinline__ void join_arrivals(const Slot<Value>* arrived, Slot<Value>* joined, int count, int blocks) {
  constexpr int kEach = 16 % sizeof(Value) == 0 ? 16 / sizeof(Value) : 1, kInFlight = 2;
  using Some = Slot<std::array<Value, kEach>>;
  const auto* const own = reinterpret_cast<const Some*>(arrived);
  const int end = ceil_div(count, kEach);
#pragma unroll 1
  for (int first = lane(); first < end; first += kInFlight * kWarp) {
    const auto load = [&](const Some* part, Some(&values)[kInFlight]) {
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) values[n] = part[at_most(first + n * kWarp, end - 1)];
    };
    Some sums[kInFlight], more[kInFlight];
    load(own, sums);
#pragma unroll 1
    for (int other = 1; other < blocks; ++other) {
      load(in_block((blockIdx.x + other) & (blocks - 1), own), more);
#pragma unroll
      for (int n = 0; n < kInFlight * kEach; ++n) {
        Value& sum = sums[n / kEach].value[n % kEach];
        sum = sum_of({sum, more[n / kEach].value[n % kEach]});
      }
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * kWarp < end) reinterpret_cast<Some*>(joined)[first + n * kWarp] = sums[n];
    }
  }
  __syncwarp();
}

// If it MayJoin, a walk has 2^block_bits blocks, the first of which writes its results.
template <class Value, bool MayJoin, class T = typename Value::T>
__global__ void __launch_bounds__(Bundle::kMostStreams* kWarp, 1)
    bundle_kernel(const __grid_constant__ Walks<T> walks,
                  const __grid_constant__ Matrices<const LaneArcs<Value>> packed, int room, int block_bits) {
  // A thread loads this many of its emissions an iteration early.
  constexpr int kEarly = sizeof(Value) == 4 ? 12 : sizeof(Value) == 8 ? 6 : 2, kStepsAhead = 6;
  const Scores<T>& scores = walks.scores;
  if (scores.is_skipped()) return;
  if (!MayJoin) block_bits = 0;
  const Walk<T> walk(walks, walks.route(blockIdx.x >> block_bits));
  const int blocks = 1 << block_bits, block = static_cast<int>(blockIdx.x) & (blocks - 1);
  const int states = scores.states(), thread = threadIdx.x, threads = blockDim.x, warp = thread / kWarp;
  const auto vector_bytes = static_cast<int>(graph_vector_bytes(states, sizeof(Value)));
  char* const memory = dynamic_shared<char>() + kGraphLevelBytes;
  auto* const levels = dynamic_shared<Level<T>>();
  auto* const vector = reinterpret_cast<Slot<Value>*>(memory);
  auto* const arrived = reinterpret_cast<Slot<Value>*>(memory + vector_bytes);
  const int64_t matrix = scores.by_sequence ? walk.stretch * scores.sequences() + walk.sequence : walk.stretch;
  const LaneArcs<Value>* const bundles = &packed(matrix, 0, 0);
  const Stream<Value, held_bundles<Value>(MayJoin)> stream(
      bundles, part_of_stream(bundles, walk.arcs().stream(warp), (block + warp) & (blocks - 1), blocks),
      reinterpret_cast<LaneArcs<Value>*>(memory + 2 * vector_bytes) + warp * room * kWarp, room);

  const int steps = static_cast<int>(walk.steps.size()), kept_lag = walk.reversed ? 0 : 1;
  const auto opening = static_cast<int>(at_least<int64_t>(at_most<int64_t>(walk.opening, steps + 1), -1));
  const auto first_kept = static_cast<int>(at_most<int64_t>(walk.keeping.begin, steps + 2)) - kept_lag;
  const auto kept_iterations = static_cast<unsigned>(block == 0 ? walk.keeping.size() : 0);
  CellRow<T> kept = walk.kept(0);
  const int64_t kept_step = walk.kept(1).data - kept.data;
  Level<T> level = Value::zero().level();
  const auto share_level = [&](int iteration) {
    level = highest_level<Value>(Team::in_step(kWarp), level);
    if (lane() == 0) levels[iteration % 2 * Bundle::kMostStreams + warp] = level;
    level = Value::zero().level();
    __syncthreads();
  };
  for (int state = thread; state < vector_bytes / static_cast<int>(sizeof(Value)); state += threads) {
    const Value start = state < states ? walk.template start<Value>(0, state) : Value::zero();
    vector[state] = {start}, arrived[state] = {Value::zero()};
    if (state < states && block == 0 && !walk.reversed && walk.keeps(0)) kept.store(Single{state}, start);
    level = higher_level<Value>(level, start.level());
  }
  share_level(0);
  if (blocks > 1) sync_cluster();

  // A warp emits a run of states, two rows of lanes at a time. Those beyond the last stay zero.
  const int run = round_up(ceil_div(states, threads / kWarp), kEmittedTogether), own_state = warp * run + lane();
  const int own_run = pinned(at_most(run, states - warp * run)), own_left = pinned(own_run - lane());
  kept.data += kept_lag * kept_step + own_state;
  const T* emissions = &scores.emissions(walk.sequence, walk.step(0), own_state);
  const int64_t row_step = walk.reversed ? -scores.emissions.row_stride : scores.emissions.row_stride;
  const T* ahead = emissions + kStepsAhead * row_step + lane() * (kWarp - 1);
  const int prefetched = pinned(lane() * kWarp < own_run ? steps - kStepsAhead : 0);
  const Level<T>* const own_level = pinned(levels + at_most(lane(), threads / kWarp - 1));
  LiveIterations<kWarp> live(scores.mask, walk.sequence, walk.steps, walk.reversed);
  KnownOffsets<T> offsets(walk);
  Level<double> taken{};
  bool has_crossed = false;
#pragma unroll 1
  for (int iteration = 0; iteration <= steps;
       ++iteration, emissions += row_step, ahead += row_step, kept.data += kept_step) {
    const bool is_live = live.next(iteration), crosses = is_live && iteration != opening;
    const bool moves = walk.reversed ? has_crossed : crosses;
    has_crossed = crosses;
    const int scored = is_live ? own_left : 0;
    const auto score_at = [&](int place) { return place < scored ? __ldg(emissions + place) : 0; };
    T early[kEarly];
#pragma unroll
    for (int n = 0; n < kEarly; ++n) early[n] = score_at(n * kWarp);
    if (iteration < prefetched) prefetch(ahead);
    if (moves) stream.carry(vector, arrived);
    const T offset = offsets.next(iteration);
    const Level<T> shift = shift_in_graph<Value>(
        highest_level<Value>(Team::in_step(kWarp), own_level[iteration % 2 * Bundle::kMostStreams]));
    taken.exponent += shift.exponent;
    if constexpr (kHasMean<Value>) taken.mean += shift.mean;
    const bool joins = moves && blocks > 1;
    if (joins) {
      sync_cluster_on_chip();
      join_arrivals(arrived + own_state - lane(), vector + own_state - lane(), own_run, blocks);
      arrive_in_cluster();
    } else {
      __syncthreads();
    }

    const Slot<Value>* const source = (moves && !joins ? arrived : vector) + own_state;
    const int stored = static_cast<unsigned>(iteration - first_kept) < kept_iterations ? own_left : 0;
    const auto emit = [&](int place, T first, T second) {
      const Slot<Value> both[] = {source[place], source[place + kWarp]};
#pragma unroll
      for (int n = 0; n < 2; ++n, place += kWarp) {
        const bool has_tangent = Value::kKind == ValueKind::tangent && place < scored && scores.tangents.emissions;
        const T tangent =
            has_tangent ? scores.tangents.emissions(walk.sequence, walk.step(iteration), own_state + place) : 0;
        const Value moved = both[n].value.rescaled(shift),
                    value = moved * Value::of((n == 0 ? first : second) - offset, tangent);
        if (place < stored) kept.store(Single{place}, either(walk.reversed, moved, value));
        vector[own_state + place] = {value};
        level = higher_level<Value>(level, value.level());
      }
    };
#pragma unroll
    for (int n = 0; n < kEarly; n += 2) {
      if (n * kWarp >= own_run) break;
      emit(n * kWarp, early[n], early[n + 1]);
    }
#pragma unroll 2
    for (int place = kEarly * kWarp; place < own_run; place += kEmittedTogether)
      emit(place, score_at(place), score_at(place + kWarp));
    share_level(iteration + 1);
    if (joins) await_cluster();
  }
  if (block != 0) return;
  const double offset = offsets.sum();
  for (int state = thread; state < states; state += threads) walk.finish(0, state, vector[state].value, taken, offset);
}

}  // namespace

template <class T>
void walk_bundles(const Call& call, const Walks<T>& given, int blocks) {
  Walks<T> walks = given;
  Held<AnyMatrices> rows;
  if (walks.scores.emissions.column_stride != 1) {
    rows = call.copy_of(walks.scores.emissions, kDTypeOf<T>);
    walks.scores.emissions = rows.as<const T>();
  }
  const auto offsets = find_step_offsets(call, walks.scores);
  walks.step_offsets = offsets;
  const Arcs& arcs = walks.scores.by_target;
  call.note("walks over bundles", {arcs.streams(), blocks});
  with_value_type<ScalarMath<T>>(walks.kind, [&]<class Value>(Value) {
    const auto packed = pack_bundles<Value>(call, walks.scores, walks.stretch_count, walks.stretches[0].reversed,
                                            walks.stretches[1].reversed);
    const auto fixed = static_cast<int>(kGraphLevelBytes + 2 * graph_vector_bytes(arcs.nodes, sizeof(Value)));
    const int each = arcs.streams() * kWarp * static_cast<int>(sizeof(LaneArcs<Value>));
    const int64_t wanted = ceil_div<int64_t>(arcs.most_bundles, arcs.streams()) + 1;
    const int room =
        static_cast<int>(at_most<int64_t>(wanted, (gpu(call).most_shared_bytes - fixed) / each)) & -Bundle::kTogether;
    const Grid grid{walks.count() * blocks, arcs.streams() * kWarp, fixed + room * each, blocks};
    blocks > 1 ? launch<bundle_kernel<Value, true>>(call, grid, walks, packed, room, std::countr_zero<unsigned>(blocks))
               : launch<bundle_kernel<Value, held_bundles<Value>(false) == 0>>(call, grid, walks, packed, room, 0);
  });
}

template void walk_bundles(const Call&, const Walks<float>&, int);
template void walk_bundles(const Call&, const Walks<double>&, int);

}  // namespace sparring::cuda::chain
