// Runs the bodies of core/base/bodies.h. A team is some adjacent lanes of a warp, and a crew is a block.
#pragma once

#include <bit>

#include "core/base/bodies.h"
#include "core/math/scalar_math.h"
#include "core/math/teams.h"
#include "cuda/base/for_each.cuh"
#include "cuda/reduce/warp.cuh"

namespace sparring::cuda {

struct Team {
  template <class T>
  using Math = ScalarMath<T>;

  int rank, size;
  unsigned mask;

  // `size` is a power of two. All the teams of a warp make their calls together.
  __device__ __forceinline__ static Team in_step(int size) { return {lane() & (size - 1), size, kWholeWarp}; }
  // Each goes its own way.
  __device__ __forceinline__ static Team apart(int size) {
    return {lane() & (size - 1), size, kWholeWarp >> (kWarp - size) << (lane() & -size)};
  }

  template <class T, class Visit>
  __device__ __forceinline__ void over(Interval indices, const Visit& visit) const {
#pragma unroll 4
    for (int64_t index = indices.begin + rank; index < indices.end; index += size) visit(Single{index});
  }

  template <class T>
  [[nodiscard]] __device__ __forceinline__ T highest(T x) const {
    return size == kWarp ? warp_max(x) : reduce(x, [](T a, T b) { return larger(a, b); });
  }
  template <class T>
  [[nodiscard]] __device__ __forceinline__ T sum(T x) const {
    return reduce(x, [](T a, T b) { return a + b; });
  }
  [[nodiscard]] __device__ __forceinline__ int lowest(int x) const {
    return size == kWarp ? __reduce_min_sync(kWholeWarp, x) : reduce(x, [](int a, int b) { return at_most(a, b); });
  }
  __device__ __forceinline__ void meet() const { __syncwarp(mask); }
  template <class T>
  __device__ __forceinline__ void add(T* target, T x) const {
    atomicAdd(target, x);
  }

 private:
  template <class T, class Combine>
  [[nodiscard]] __device__ __forceinline__ T reduce(T x, const Combine& combine) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= size) break;
      x = combine(x, __shfl_xor_sync(mask, x, distance));
    }
    return x;
  }
};

struct Crew {
  Team team;
  int index, count;
  void* memory;

  __device__ __forceinline__ void meet() const { __syncthreads(); }
};

inline constexpr int kMostCrewThreads = 1024;

template <class Body>
inline constexpr bool kOverlaps = requires { Body::kOverlaps; };

// A kernel that overlaps must still end after the one before it, for the sake of those that follow.
template <class Body>
__device__ __forceinline__ void end_in_order() {
  if (kOverlaps<Body> && blockIdx.x + 1 == gridDim.x) await_earlier_kernels();
}

template <class Body>
__global__ void __launch_bounds__(kThreads)
    team_kernel(const __grid_constant__ Body body, const Numbering items, int size_bits) {
  if constexpr (!kOverlaps<Body>) await_earlier_kernels();
  if (const int64_t item = global_thread() >> size_bits; item < items.count()) {
    const Position at = items[item];
    body(Team::apart(1 << size_bits), at.matrix, at.row, at.column);
  }
  end_in_order<Body>();
}

// A crew's memory is shared memory if InShared, and otherwise its part of `memory`. Teams that are known to be
// whole warps reduce without a branch.
template <class Body, bool InShared, bool HasWarps = false>
__global__ void __launch_bounds__(kMostCrewThreads)
    crew_kernel(const __grid_constant__ Body body, int size, char* memory, int64_t bytes) {
  size = HasWarps ? kWarp : size;
  body(Crew{Team::apart(size), static_cast<int>(threadIdx.x) / size, static_cast<int>(blockDim.x) / size,
            InShared ? dynamic_shared<char>() : memory + blockIdx.x * bytes},
       int64_t{blockIdx.x});
  end_in_order<Body>();
}

struct Bodies {
  template <class Body>
  static void run(const Call& call, const Work& work, const Body& body) {
    const int64_t items = work.items.count();
    const auto size_for = [&](int64_t share) {
      return static_cast<int>(std::bit_ceil<uint64_t>(std::clamp<int64_t>(ceil_div(work.span, share), 1, kWarp)));
    };
    if constexpr (requires { Body::kHasCrew; }) {
      const int size = size_for(1);
      const auto threads =
          static_cast<int>(round_up(std::clamp<int64_t>(work.teams * size, 1, kMostCrewThreads), kWarp));
      const int64_t bytes = round_up(work.bytes + threads / size * work.team_bytes, 16);
      if (bytes <= kPortableSharedBytes) {
        Grid grid{items, threads, static_cast<int>(bytes)};
        if (kOverlaps<Body>) grid = early(call, grid);
        char* const none = nullptr;
        return size == kWarp ? launch<crew_kernel<Body, true, true>>(call, grid, body, size, none, bytes)
                             : launch<crew_kernel<Body, true>>(call, grid, body, size, none, bytes);
      }
      const auto memory = call.allocate(items * bytes);
      launch<crew_kernel<Body, false>>(call, {items, threads}, body, size, static_cast<char*>(memory.get()), bytes);
    } else {
      // The size decides the order of a sum, so it does not depend on the number of items.
      constexpr int kElementsPerLane = 6;
      const int size = size_for(kElementsPerLane);
      const Grid grid{ceil_div(items * size, kThreads)};
      launch<team_kernel<Body>>(call, kOverlaps<Body> || grid.blocks <= 4096 ? early(call, grid) : grid, body,
                                Numbering(work.items), std::countr_zero<unsigned>(size));
    }
  }
};

}  // namespace sparring::cuda
