// A warp's stream of bundles: the last in its registers, and the others in shared memory as far as it has room. The
// rest come from the L2 cache. They are spread among those, so that their loads have time to arrive.
#pragma once

#include "cuda/chain/bundles.cuh"

namespace sparring::cuda::chain {

// How many bundles a warp has registers for. The code for clusters leaves fewer.
template <class Value>
constexpr int held_bundles(bool may_join) {
  if (sizeof(LaneArcs<Value>) != 16 || kHasMean<Value>) return 0;
  return sizeof(Value) == 4 ? (may_join ? 6 : 10) : (may_join ? 4 : 6);
}

template <class Value, int MostHeld>
class Stream {
  using Own = LaneArcs<Value>;
  static_assert(Bundle::kTogether == 2);

  // In bytes from a vector's start. The target is negative until the slice ends.
  struct Held {
    typename Value::T scores[Bundle::kTerms];
    int sources[Bundle::kTerms], target;
  };

 public:
  // `cache` has room for `room` bundles.
  __device__ __forceinline__ Stream(const Own* packed, Interval bundles, Own* cache, int room)
      : cache_(pinned(cache) + lane()), first_(packed + bundles.begin * kWarp + lane()) {
    // The slices whose lanes share targets come first, and are not held.
    const auto count = static_cast<int>(bundles.size());
    const bool can_hold = lane() < at_most(count, MostHeld) && !first_[(count - 1 - lane()) * kWarp].shares_target();
    held_count_ = (__ffs(~__ballot_sync(kWholeWarp, can_hold)) - 1) & -2;
    const int cached = at_most(count - held_count_, room) / 2;
    far_pairs_ = (count - held_count_) / 2 - cached;
    near_each_ = cached / (far_pairs_ + 1), near_first_ = cached - near_each_ * far_pairs_;
#pragma unroll
    for (int n = 0; n < MostHeld; ++n) {
      const Own own = n < held_count_ ? first_[(count - held_count_ + n) * kWarp] : Own{};
      const auto bytes = [](unsigned state) { return pinned(static_cast<int>(state * sizeof(Value))); };
      held_[n] = {{own.scores[0][0], own.scores[0][1]},
                  {bytes(own.source(0)), bytes(own.source(1))},
                  pinned(own.ends_slice() ? static_cast<int>(own.target() * sizeof(Value)) : -1)};
    }
#pragma unroll 4
    for (int n = 0; n < 2 * cached; ++n) {
      const int far_before = n / 2 < near_first_ ? 0 : (n / 2 - near_first_) / near_each_ + 1;
      cache[n * kWarp + lane()] = first_[(n + 2 * far_before) * kWarp];
    }
  }

  __device__ __forceinline__ void carry(const Slot<Value>* vector, Slot<Value>* arrived) const {
    LaneSum<Value> sum;
    const auto take = [&](const Own& arcs, const Slot<Value>& first, const Slot<Value>& second) {
      sum.add(arcs, first.value, second.value);
      if (!arcs.ends_slice()) return;
      if (arcs.shares_target()) sum.merge(arcs.lanes());
      if ((lane() & (arcs.lanes() - 1)) == 0) arrived[arcs.target()] = {sum.value()};
      sum = {};
    };
    const auto take_two = [&](const Own& one, const Own& two) {
      const Slot<Value> values[] = {vector[one.source(0)], vector[one.source(1)], vector[two.source(0)],
                                    vector[two.source(1)]};
      take(one, values[0], values[1]), take(two, values[2], values[3]);
    };
    const Own *near = cache_, *far = first_ + 2 * near_first_ * kWarp;
    const auto take_near = [&](int pairs) {
#pragma unroll 1
      for (; pairs > 0; --pairs, near += 2 * kWarp) take_two(Own(near[0]), Own(near[kWarp]));
    };
    Own coming[2][2];
    const auto ask = [&](Own(&pair)[2], bool exists) {
      if (exists) pair[0] = far[0], pair[1] = far[kWarp];
      far += 2 * (near_each_ + 1) * kWarp;
    };
    ask(coming[0], far_pairs_ > 0), ask(coming[1], far_pairs_ > 1);
    take_near(near_first_);
#pragma unroll 1
    for (int left = far_pairs_; left > 0; left -= 2) {
#pragma unroll
      for (int n = 0; n < 2 && n < left; ++n) {
        take_two(coming[n][0], coming[n][1]);
        ask(coming[n], left > n + 2);
        take_near(near_each_);
      }
    }
#pragma unroll
    for (int first = 0; first < MostHeld; first += 2) {
      if (first >= held_count_) return;
      Slot<Value> values[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) values[n] = *at_byte(vector, held_[first + n / 2].sources[n % 2]);
#pragma unroll
      for (int n = 0; n < 2; ++n) {
        const Held& own = held_[first + n];
        sum.add({{{own.scores[0], own.scores[1]}}}, values[2 * n].value, values[2 * n + 1].value);
        if (own.target >= 0) *at_byte(arrived, own.target) = {sum.value()}, sum = {};
      }
    }
  }

 private:
  template <class Item>
  __device__ __forceinline__ static Item* at_byte(Item* first, int bytes) {
    return reinterpret_cast<Item*>(const_cast<char*>(reinterpret_cast<const char*>(first)) + bytes);
  }

  const Own *const cache_, *const first_;
  int held_count_;
  int near_first_, far_pairs_, near_each_;  // some near pairs come first, and then some after each far one
  Held held_[at_least(MostHeld, 1)];
};

// The parts are about equally long, and have whole slices and whole pairs of bundles.
template <class Value>
__device__ __forceinline__ Interval part_of_stream(const LaneArcs<Value>* packed, Interval stream, int part,
                                                   int parts) {
  const auto count = static_cast<int>(stream.size());
  const auto nearest_cut = [&](int wanted) {
    int rank = INT32_MAX;  // twice the distance, and 1 more after `wanted`
#pragma unroll 1
    for (int cut = Bundle::kTogether * lane(); cut <= count; cut += Bundle::kTogether * kWarp) {
      if (cut == 0 || cut == count || packed[(stream.begin + cut - 1) * kWarp].ends_slice())
        rank = min(rank, 2 * abs(cut - wanted) + (cut > wanted ? 1 : 0));
    }
    rank = __reduce_min_sync(kWholeWarp, rank);
    return stream.begin + wanted + (rank % 2 == 1 ? rank / 2 : -rank / 2);
  };
  return parts == 1 ? stream : Interval{nearest_cut(count * part / parts), nearest_cut(count * (part + 1) / parts)};
}

}  // namespace sparring::cuda::chain
