// Groups routes by weight block, on the device.
#pragma once

#include "core/blocks/segments.h"
#include "cuda/base/runtime.cuh"
#include "cuda/blocks/plan.h"

namespace sparring::cuda::blocks {

// See `TileList::counters`.
inline constexpr int kCounters = 8;

// The routes by group, and then by number. Those that use no block come last.
struct SortedRoutes {
  std::shared_ptr<void> memory;
  const int* keys;
  const int* routes;
  int* zeros;  // kCounters of them, for the next kernels
};

SortedRoutes sort_routes(const Call& call, const Choices& choices);

// Up to a few tiles of one group's members. They go through the block's columns together, and so share it in L2. The
// list has a copy for each tile, and `first_tile` is where those start.
struct alignas(16) Band {
  int group, begin, count, first_tile;
};

// The members from `begin`, against a block's outputs from `left`.
struct GroupTile {
  int group, begin, count, left;
};

struct TileList {
  const Band* bands;
  // The number of tiles; how many items each of two products has taken; how many of the last tiles are *light*; and
  // their share of all, over 2^32. They have so few members that memory bounds them, so they are spread among the
  // others.
  int* counters;
  TileSize size;
  unsigned across;
  bool is_second = false;
  // A band's members are shared out evenly in multiples of this, if it is not 0.
  int even_step = 0;

  struct Counts {
    unsigned all, light, share;
  };
  [[nodiscard]] __device__ __forceinline__ Counts counts() const {
    return {counters[0] * across, counters[3] * across, static_cast<unsigned>(counters[4])};
  }
  [[nodiscard]] __device__ __forceinline__ int* taken() const { return counters + (is_second ? 2 : 1); }
  [[nodiscard]] __device__ __forceinline__ GroupTile at(const Counts& counts, unsigned item) const {
    const unsigned earlier = __umulhi(item, counts.share);
    item = __umulhi(item + 1, counts.share) > earlier ? counts.all - counts.light + earlier : item - earlier;
    const Band band = bands[item / across];
    const unsigned within = item - band.first_tile * across;
    const unsigned height = ceil_div(band.count, size.members);
    const int members = even_step == 0 ? size.members : round_up(ceil_div<unsigned>(band.count, height), even_step);
    const int first = within % height * members;
    return {band.group, band.begin + first, min(members, band.count - first),
            static_cast<int>(within / height) * size.columns};
  }
};

template <class T>
struct ProductRouting {
  std::shared_ptr<void> memory[2];
  const Member<T>* members;
  TileList tiles;
  int64_t most_tiles;
};

// With several input slots, a member's target is its route and its scales are 1.
template <class T>
ProductRouting<T> route_product(const Call& call, const BlockProduct& problem, TileSize size);

// The routing that an expert's two products share, if any. Its tiles have the members of the wide ones. The second
// product reads the rows that the first one wrote.
struct Routed {
  const ProductRouting<float>* routing = nullptr;
  bool is_second = false;
};

template <class T>
struct OuterRouting {
  std::shared_ptr<void> memory[2];
  const Member<T>* members;  // `in_scale` is the product of the two
  Segments segments;
  int* taken;  // a counter of items, at 0
};

template <class T>
OuterRouting<T> route_outer(const Call& call, const BlockOuter& problem, TileSize size, int tiles_at_once);

// A tile of a segment's sum.
struct OuterTile {
  Segment segment;
  int top, left;
};

struct OuterTiles {
  Segments segments;
  TileSize size;
  int down, across;

  OuterTiles(const BlockOuter& problem, const Segments& segments, TileSize size)
      : segments(segments),
        size(size),
        down(ceil_div(problem.grad.columns, size.members)),
        across(ceil_div(problem.x.columns, size.columns)) {}

  [[nodiscard]] SPARRING_INLINE unsigned count() const { return segments.count() * down * across; }
  __device__ __forceinline__ OuterTile operator[](unsigned item) const {
    const unsigned index = item / (down * across);
    const unsigned within = item - index * (down * across);
    return {segments[index], static_cast<int>(within / across) * size.members,
            static_cast<int>(within % across) * size.columns};
  }
};

}  // namespace sparring::cuda::blocks
