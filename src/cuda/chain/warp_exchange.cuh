// How a group of lanes shares a walk's vector. A block is one warp.
#pragma once

#include "cuda/chain/resident.cuh"

namespace sparring::cuda::chain {

template <class Value, int Terms, int Rows>
class WarpExchange {
  using T = typename Value::T;
  using Linear = typename Value::Linear;

 public:
  static constexpr int kRows = Rows, kStages = 8, kMostThreads = kWarp, kFewestBlocks = sizeof(Linear) == 4 ? 16 : 8,
                       kGroup = std::bit_ceil<unsigned>(Terms);
  struct Seating {};
  struct Shared {
    alignas(16) Linear weights[Rows][kWarp];
    Value values[Rows][kWarp];
    T emissions[ring_pitch(Value::kKind, kStages, 1) * kWarp];
  };

  const int target = lane() % kGroup;
  const Alone lanes{};

  __device__ __forceinline__ static int64_t walk_number(const Seating& /*seating*/) { return global_thread() / kGroup; }
  __device__ __forceinline__ WarpExchange(const Seating& /*seating*/, const Walk<T>& /*walk*/) {}
  [[nodiscard]] __device__ __forceinline__ T* emissions() const { return shared().emissions; }

  // Rescales each row's value, given the `highest` level of that row.
  __device__ __forceinline__ void share(Value (&own)[Rows], Level<T> (&highest)[Rows]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) highest[row] = highest_level<Value>(Team::in_step(kGroup), own[row].level());
    __syncwarp();
#pragma unroll
    for (int row = 0; row < Rows; ++row) {
      own[row] = own[row].rescaled(shift_for<Value>(highest[row]));
      shared().weights[row][lane()] = own[row].at(0);
    }
    __syncwarp();
  }
  // Of the walks that must share together.
  __device__ __forceinline__ static int longest(int steps) { return __reduce_max_sync(kWholeWarp, steps); }
  // Whether all of a step's emissions are so large that it needs its offset.
  __device__ __forceinline__ static bool is_far(const Walks<T>& /*walks*/, T emission, const Level<T>& /*highest*/) {
    const unsigned small = __ballot_sync(kWholeWarp, !(std::abs(emission) >= kFar<Value>));
    return (small >> (lane() & -kGroup) & kWholeWarp >> (kWarp - kGroup)) == 0;
  }
  // Whether a condition holds for any of the walks that must share together.
  __device__ __forceinline__ static bool any(bool holds) {
    return kGroup == kWarp ? holds : __any_sync(kWholeWarp, holds);
  }
  [[nodiscard]] __device__ __forceinline__ const Linear* weights(int row) const {
    return &shared().weights[row][lane() & -kGroup];
  }

  // The whole warp calls this before `source`.
  __device__ __forceinline__ void expose(const Value (&own)[Rows]) const {
#pragma unroll
    for (int row = 0; row < Rows; ++row) shared().values[row][lane()] = own[row];
    __syncwarp();
  }
  [[nodiscard]] __device__ __forceinline__ Value source(int row, int state, const Level<T>& /*shift*/) const {
    return shared().values[row][(lane() & -kGroup) + state];
  }
  __device__ __forceinline__ void leave() const {}

 private:
  [[nodiscard]] __device__ __forceinline__ Shared& shared() const { return *shared_; }

  Shared* const shared_ = pinned(dynamic_shared<Shared>());
};

}  // namespace sparring::cuda::chain
