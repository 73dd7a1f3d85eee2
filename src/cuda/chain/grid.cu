// Chains too large to stay on chip: all blocks share each iteration, and wait for the one before. A tile is 16 walks by
// 16 targets, so the walks share each pass over dense transitions, which stay in L2. A warp has a walk, and two lanes a
// target.
#include <cooperative_groups.h>

#include "cuda/chain/grid_sums.cuh"
#include "cuda/ptx/hints.cuh"
#include "cuda/ptx/ordering.cuh"

namespace sparring::cuda::chain {
namespace {

constexpr int kTileThreads = kSide * kWarp;

// Two rows of factors then fill the banks.
SPARRING_INLINE int cached_pitch(int padded) { return padded | kSide; }

// Where a level leaves room in a word, it carries its iteration in place of a mean. A walk then waits for the levels of
// its own tiles, which it must read anyway, and the grid need not sync.
template <class Value>
inline constexpr bool kIsStamped = sizeof(typename Value::T) == 4 && !kHasMean<Value>;

__device__ __forceinline__ float stamp_of(int64_t iteration) { return static_cast<float>(iteration & 3); }

// For some of the stretches. States and each stretch's walks are padded to whole tiles, with zeros.
template <class T>
struct Arrays {
  // [stretch, target, source], if all walks share dense transitions. Only float32 sums have factors.
  Matrices<T> scores, tangents, factors;
  Matrices<T> tops;           // [0, stretch, target], of the factors
  Cells<T> values;            // [parity of the iteration, walk, state]
  Matrices<T> weights;        // the same at their tile's level, if there are factors
  Matrices<Level<T>> levels;  // [parity of the iteration, walk, tile]
  Level<double>* taken;       // [walk]
  double* offsets;            // [walk]
  Route* routes;              // [walk]; one that pads has the sequence -1
  // Where walks differ in length: the iterations of each 16, and then of all.
  unsigned long long* iterations;
  int first_stretch;
  int64_t stretch_walks;
  Numbering tiles;
};

// A warp starts one walk, or packs one target's sources.
template <class Value, class T = typename Value::T>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ Walks<T> walks, const __grid_constant__ Arrays<T> arrays) {
  if (walks.scores.is_skipped()) return;
  const int64_t warp = global_thread() / kWarp, padded = arrays.values.columns;
  if (warp < arrays.values.rows && lane() == 0) {
    const int64_t own = warp % arrays.stretch_walks, stretch = arrays.first_stretch + warp / arrays.stretch_walks;
    Route route = walks.route(stretch * walks.per_stretch() + at_most(own, walks.per_stretch() - 1));
    if (own >= walks.per_stretch()) route.sequence = -1, route.steps = route.keeping = {0, 0};
    arrays.routes[warp] = route, arrays.taken[warp] = {}, arrays.offsets[warp] = 0;
    for (const int64_t slot : {warp / kSide, arrays.values.rows / kSide}) {
      if (arrays.iterations != nullptr) atomicMax(arrays.iterations + slot, route.steps.size() + 1);
    }
  }
  for (int64_t tile = lane(); warp < arrays.values.rows && tile < arrays.levels.columns; tile += kWarp)
    arrays.levels(0, warp, tile) = arrays.levels(1, warp, tile) = {0, -1};
  if (warp >= arrays.scores.batch * padded) return;
  const int64_t stretch = warp / padded, target = warp % padded, states = walks.scores.states();
  const auto oriented = [&](const Parts<T>& parts) {
    return walks.stretches[arrays.first_stretch + stretch].reversed ? parts.into(0, 1).transposed() : parts.into(0, 1);
  };
  const Column<T> column = Column<T>::of(oriented(walks.scores), oriented(walks.scores.tangents), target);
  T highest = -kInfinity<T>;
#pragma unroll 8
  for (int64_t source = lane(); source < padded; source += kWarp) {
    const bool exists = target < states && source < states;
    const T score = exists ? __ldg(column.scores + source * column.stride) : -kInfinity<T>;
    arrays.scores(stretch, target, source) = score;
    if (Value::kKind == ValueKind::tangent && arrays.tangents)
      arrays.tangents(stretch, target, source) = exists ? column.tangents[source * column.tangent_stride] : 0;
    highest = larger(highest, score);
  }
  if constexpr (std::is_same_v<Value, SumValue<ScalarMath<float>>>) {
    const T top = Factoring<Value>::top_for(warp_max(highest));
    if (lane() == 0) arrays.tops(0, stretch, target) = top;
#pragma unroll 8
    for (int64_t source = lane(); source < padded; source += kWarp)
      arrays.factors(stretch, target, source) = Value::of(arrays.scores(stretch, target, source)).at(top);
  }
}

// One tile. If its factors, or for best values its scores, are Cached, they are in shared memory.
template <class Value, bool Cached>
class Tile {
  using T = typename Value::T;

 public:
  __device__ __forceinline__ Tile(const Walks<T>& walks, const Arrays<T>& arrays, const Position& at)
      : arrays_(arrays),
        first_walk_(at.row * kSide),
        number_(first_walk_ + threadIdx.x / kWarp),
        tile_(static_cast<int>(at.column)),
        target_(tile_ * kSide + lane() / 2),
        walk_(walks, arrays.routes[number_]),
        exists_(walk_.sequence >= 0 && target_ < walks.scores.states()) {}

  __device__ __forceinline__ void run(int64_t phase, int64_t iterations) const {
    phase < 0 ? start() : phase < iterations ? iteration(phase) : finish(iterations);
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void start() const {
    if (pads()) publish(1, Value::zero());
    publish(0, exists_ ? walk_.template start<Value>(walk_.start_state, target_) : Value::zero());
  }

  __device__ __forceinline__ void iteration(int64_t iteration) const {
    if (kIsStamped<Value> && pads() && iteration == 0) await_vector(0);
    const Inputs inputs = pads() ? Inputs{} : read(iteration);
    const Value arrived = sum(iteration, inputs.moves, inputs.highest);
    if (!pads()) move_on(iteration, inputs, arrived);
  }

  __device__ __forceinline__ void finish(int64_t iterations) const {
    if (kIsStamped<Value> && !pads()) await_vector(iterations);
    if (!exists_ || lane() % 2 != 0) return;
    walk_.finish(walk_.start_state, target_,
                 arrays_.values.row(iterations & 1, number_).template load<Value>(Single{target_}),
                 arrays_.taken[number_], arrays_.offsets[number_]);
  }

  struct Inputs {
    Value given;
    Level<T> highest;
    T emission, first_emission, tangent;
    bool emits, moves;
  };

  // Such a warp only helps the others with their sums.
  [[nodiscard]] __device__ __forceinline__ bool pads() const { return walk_.sequence < 0; }

  // Returns its highest level.
  __device__ __forceinline__ Level<T> await_vector(int64_t iteration) const {
    const Level<T>* const levels = &arrays_.levels(iteration & 1, number_, 0);
    const auto last = static_cast<int>(arrays_.levels.columns) - 1;
    Level<T> level = Value::zero().level();
#pragma unroll 1
    for (int first = lane(); first - lane() <= last; first += 4 * kWarp) {
      Level<T> own[4];
      for (bool have_come = false; !have_come; have_come = !kIsStamped<Value> || __all_sync(kWholeWarp, have_come)) {
        have_come = true;
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          const Level<T>* const place = levels + min(first + n * kWarp, last);
          if constexpr (kIsStamped<Value>) {
            own[n] = load_relaxed(place);
          } else {
            own[n] = *place;
          }
        }
#pragma unroll
        for (const Level<T>& each : own) have_come &= each.mean == stamp_of(iteration);
      }
#pragma unroll
      for (const Level<T>& each : own) level = higher_level<Value>(level, each);
    }
    if constexpr (kIsStamped<Value>) acquire_from_grid();
    return highest_level<Value>(Team::in_step(kWarp), level);
  }

  [[nodiscard]] __device__ __forceinline__ Inputs read(int64_t iteration) const {
    constexpr int kStepsAhead = 2;
    const Scores<T>& scores = walk_.walks.scores;
    // These loads all wait together.
    const Value given = arrays_.values.row(iteration & 1, number_).template load<Value>(Single{target_});
    const bool emits = exists_ && walk_.is_live(iteration), moves = exists_ && walk_.moves(iteration);
    const bool is_in_range = exists_ && iteration < walk_.steps.size();
    const T emission = is_in_range ? scores.emissions(walk_.sequence, walk_.step(iteration), target_) : 0;
    const bool has_step = iteration < walk_.steps.size();
    const T first_emission = has_step ? scores.emissions(walk_.sequence, walk_.step(iteration), 0) : 0;
    const T tangent = Value::kKind == ValueKind::tangent && is_in_range && scores.tangents.emissions
                          ? scores.tangents.emissions(walk_.sequence, walk_.step(iteration), target_)
                          : 0;
    if (exists_ && iteration + kStepsAhead < walk_.steps.size())
      prefetch(&scores.emissions(walk_.sequence, walk_.step(iteration + kStepsAhead), target_));
    return {given, await_vector(iteration), emission, first_emission, tangent, emits, moves};
  }

  __device__ __forceinline__ void move_on(int64_t iteration, const Inputs& inputs, const Value& arrived) const {
    const auto& [given, highest, emission, first_emission, tangent, emits, moves] = inputs;
    const Level<T> shift = shift_for<Value>(highest);
    const Value rescaled = given.rescaled(shift), moved = moves ? arrived : rescaled;
    const T offset = offset_at(iteration, first_emission);
    // One thread makes all the additions to a level. It need not wait for atomic ones.
    if (lane() == 0 && tile_ == 0) {
      atomicAdd(&arrays_.taken[number_].exponent, static_cast<double>(shift.exponent));
      if (offset != 0) atomicAdd(&arrays_.offsets[number_], static_cast<double>(offset));
      if constexpr (kHasMean<Value>) atomicAdd(&arrays_.taken[number_].mean, static_cast<double>(shift.mean));
    }
    publish(iteration + 1, emits ? moved * Value::of(emission - offset, tangent) : exists_ ? moved : Value::zero());
    if (exists_ && lane() % 2 == 0 && walk_.keeps(iteration))
      walk_.kept(iteration).store(Single{target_}, walk_.reversed ? moved : rescaled);
  }

  // Every warp of a walk finds the same. The first state's emission usually shows that none is needed.
  [[nodiscard]] __device__ __forceinline__ T offset_at(int64_t iteration, T first_emission) const {
    constexpr T kFar = 1 << 10;
    if (!(std::abs(first_emission) >= kFar) || !walk_.is_live(iteration)) return 0;
    const Scores<T>& scores = walk_.walks.scores;
    T top = -kInfinity<T>;
    for (int state = lane(); state < scores.states(); state += kWarp)
      top = larger(top, scores.emissions(walk_.sequence, walk_.step(iteration), state));
    return offset_for(warp_max(top));
  }

  __device__ __forceinline__ void publish(int64_t iteration, const Value& value) const {
    const Level<T> level =
        highest_level<Value>(Team::in_step(kWarp), higher_level<Value>(Value::zero().level(), value.level()));
    if (lane() % 2 == 0) {
      arrays_.values.row(iteration & 1, number_).store(Single{target_}, value);
      if constexpr (Value::kKind == ValueKind::sum) {
        if (arrays_.factors) arrays_.weights(iteration & 1, number_, target_) = value.at(level.exponent);
      }
    }
    __syncwarp();
    if (lane() != 0) return;
    Level<T>& own = arrays_.levels(iteration & 1, number_, tile_);
    if constexpr (kIsStamped<Value>) {
      store_release(&own, Level<T>{level.exponent, stamp_of(iteration)});
    } else {
      own = level;
    }
  }

  [[nodiscard]] __device__ __forceinline__ Value sum(int64_t iteration, bool moves, const Level<T>& highest) const {
    const Level<T> shift = shift_for<Value>(highest);
    const CellRow<const T> values = arrays_.values.row(iteration & 1, number_);
    const auto padded = static_cast<int>(arrays_.values.columns);
    const int stretch = walk_.stretch - arrays_.first_stretch;
    if (!arrays_.scores) {
      const Column<T> column = walk_.column(walk_.edge_step(iteration), target_);
      const Interval sources =
          moves ? walk_.band().transposed().columns_of(target_, walk_.walks.scores.states()) : Interval{0, 0};
      return sum_over<Value, sizeof(Value) <= 8 ? 12 : 4>(Team::in_step(2), sources, [&](int64_t source) {
        return values.template load<Value>(Single{source}).rescaled(shift) * column.template value<Value>(source);
      });
    }
    if constexpr (Value::kKind == ValueKind::best) {
      return {best_arrival<T>(arrays_.values.row(iteration & 1, first_walk_).plane(0),
                              Cached ? dynamic_shared<T>() : &arrays_.scores(stretch, tile_ * kSide, 0), padded,
                              Cached ? cached_pitch(padded) : padded, moves, shift.exponent)};
    } else {
      return sum_by_factors_or_terms(iteration, moves, highest);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Value sum_by_factors_or_terms(int64_t iteration, bool moves,
                                                                         const Level<T>& highest) const {
    const Level<T> shift = shift_for<Value>(highest);
    const CellRow<const T> values = arrays_.values.row(iteration & 1, number_);
    const auto padded = static_cast<int>(arrays_.values.columns);
    const int stretch = walk_.stretch - arrays_.first_stretch;
    Value arrived = Value::zero();
    bool is_certified = false;
    if constexpr (std::is_same_v<Value, SumValue<ScalarMath<float>>>) {
      const T top = arrays_.tops(0, stretch, target_);
      const float* const factors = Cached ? dynamic_shared<float>() : &arrays_.factors(stretch, tile_ * kSide, 0);
      const float total = factored_sum<Cached>(&arrays_.weights(iteration & 1, first_walk_, 0),
                                               &arrays_.levels(iteration & 1, first_walk_, 0), factors, padded,
                                               Cached ? cached_pitch(padded) : padded, shift.exponent);
      is_certified = highest.exponent < kInfinity<T> && Factoring<Value>::holds(total, top, padded);
      arrived = Value::from(total, top);
    }
    const unsigned wanted = __ballot_sync(kWholeWarp, moves && !is_certified);
    if (wanted == 0) return arrived;
    if (arrays_.factors && lane() == 0) walk_.walks.recomputed.add(__popc(wanted) / 2);
    return sum_packed(arrived, wanted, values, &arrays_.scores(stretch, tile_ * kSide, 0),
                      arrays_.tangents ? &arrays_.tangents(stretch, tile_ * kSide, 0) : nullptr, padded, shift);
  }

  const Arrays<T>& arrays_;
  const int64_t first_walk_, number_;
  const int tile_, target_;
  const Walk<T> walk_;
  const bool exists_;
};

// `phases` run from -1, for the starts, through the iterations to `iterations`, for the ends. Several need a
// cooperative launch.
template <class Value, bool Cached = false, class T = typename Value::T>
__global__ void __launch_bounds__(kTileThreads, 1)
    grid_kernel(const __grid_constant__ Walks<T> walks, const __grid_constant__ Arrays<T> arrays, Interval phases,
                int64_t iterations) {
  if (walks.scores.is_skipped()) return;
  if constexpr (Cached) {
    const Position at = arrays.tiles[blockIdx.x];
    const auto padded = static_cast<int>(arrays.values.columns), row = static_cast<int>(threadIdx.x) / kWarp;
    const Matrices<T>& all = Value::kKind == ValueKind::best ? arrays.scores : arrays.factors;
    const T* const factors = &all(at.row * kSide / arrays.stretch_walks, at.column * kSide + row, 0);
    for (int source = lane(); source < padded; source += kWarp)
      dynamic_shared<T>()[row * cached_pitch(padded) + source] = factors[source];
    __syncthreads();
  }
  if (arrays.iterations != nullptr)
    phases.end = at_most<int64_t>(phases.end, arrays.iterations[arrays.values.rows / kSide] + 1);
  for (int64_t phase = phases.begin; phase < phases.end; ++phase) {
    if (!kIsStamped<Value> && phase > phases.begin) cooperative_groups::this_grid().sync();
    for (int64_t item = blockIdx.x; item < arrays.tiles.count(); item += gridDim.x) {
      const Position at = arrays.tiles[item];
      if (arrays.iterations != nullptr) iterations = arrays.iterations[at.row];
      if (phase <= iterations) Tile<Value, Cached>(walks, arrays, at).run(phase, iterations);
    }
  }
}

template <class Value, class T>
void walk_stretches(const Call& call, const Walks<T>& walks, int first, int count, bool packs) {
  const int64_t padded = round_up(walks.scores.states(), kSide), stretch_walks = round_up(walks.per_stretch(), kSide);
  const Shape square{count, padded, padded}, vectors{2, count * stretch_walks, padded};
  const bool factors = packs && std::is_same_v<Value, SumValue<ScalarMath<float>>>;
  const auto scratch_if = [&](bool wanted, Shape shape) {
    return wanted ? call.scratch<T>(shape) : Held<Matrices<T>>();
  };
  const Held<Matrices<T>> held[] = {
      scratch_if(packs, square), scratch_if(packs && walks.scores.tangents.transitions, square),
      scratch_if(factors, square), scratch_if(factors, {1, count, padded}), scratch_if(factors, vectors)};
  const auto values = scratch_cells<T>(call, walks.kind, vectors);
  const auto levels = call.scratch<Level<T>>({2, vectors.rows, padded / kSide});
  const auto taken = call.scratch<Level<double>>({1, 1, vectors.rows});
  const auto offsets = call.scratch<double>(taken.shape());
  const auto routes = call.scratch<Route>({1, 1, vectors.rows});
  const auto lengths =
      walks.scores.live ? call.scratch<int64_t>({1, 1, vectors.rows / kSide + 1}) : Held<Matrices<int64_t>>();
  call.fill(lengths, 0);
  const Arrays<T> arrays{held[0],
                         held[1],
                         held[2],
                         held[3],
                         values,
                         held[4],
                         levels,
                         taken.data,
                         offsets.data,
                         routes.data,
                         reinterpret_cast<unsigned long long*>(lengths.data),
                         first,
                         stretch_walks,
                         Numbering({1, vectors.rows / kSide, padded / kSide})};
  launch<prepare_kernel<Value>>(call, {ceil_div(std::max(vectors.rows, count * padded), kThreads / kWarp)}, walks,
                                arrays);
  const Grid grid{std::min<int64_t>(arrays.tiles.count(), gpu(call).multiprocessors), kTileThreads};
  const int64_t iterations = walks.longest() + 1;
  if constexpr (sizeof(T) == 4 && !kHasMean<Value>) {
    // A block can keep its factors if all of its tiles have the same.
    constexpr int kStaticBytes = 20 * 1024;
    const int64_t columns = padded / kSide, bytes = kSide * cached_pitch(static_cast<int>(padded)) * int64_t{sizeof(T)};
    const Grid cached{.blocks = grid.blocks / columns * columns,
                      .threads = kTileThreads,
                      .shared_bytes = static_cast<int>(bytes),
                      .cooperates = true};
    const auto try_cached = [&] {
      const cudaError_t status =
          try_launch<grid_kernel<Value, true>>(call, cached, walks, arrays, Interval{-1, iterations + 1}, iterations);
      return status == cudaSuccess || (cudaGetLastError(), false);
    };
    const bool keeps_up = cached.blocks > 0 &&
                          ceil_div(arrays.tiles.count(), cached.blocks) == ceil_div(arrays.tiles.count(), grid.blocks);
    if (packs && keeps_up && (count == 1 || cached.blocks == arrays.tiles.count()) &&
        bytes + kStaticBytes <= gpu(call).most_shared_bytes && try_cached()) {
      return;
    }
  }
  if (launch_cooperative<grid_kernel<Value>>(call, grid, walks, arrays, Interval{-1, iterations + 1}, iterations))
    return;
  for (int64_t phase = -1; phase <= iterations; ++phase)
    launch<grid_kernel<Value>>(call, grid, walks, arrays, Interval::of(phase), iterations);
}

}  // namespace

template <class T>
void walk_grid(const Call& call, const Walks<T>& walks) {
  // Beyond this, the two stretches' matrices would push each other out of L2.
  constexpr int64_t kMostBytesTogether = 10 << 20;
  const Scores<T>& scores = walks.scores;
  const bool packs = !scores.band.is_banded() && scores.shares_transitions() && scores.tangents.shares_transitions();
  const bool is_large = packs && int64_t{sizeof(T)} * scores.states() * scores.states() > kMostBytesTogether;
  const int together = is_large ? 1 : walks.stretch_count;
  call.note("grid walks");
  with_value_type<ScalarMath<T>>(walks.kind, [&]<class Value>(Value) {
    for (int first = 0; first < walks.stretch_count; first += together)
      walk_stretches<Value>(call, walks, first, together, packs);
  });
}

template void walk_grid(const Call&, const Walks<float>&);
template void walk_grid(const Call&, const Walks<double>&);

}  // namespace sparring::cuda::chain
