#include <cub/block/block_scan.cuh>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/base/for_each.cuh"
#include "cuda/blocks/routing.cuh"
#include "cuda/reduce/warp.cuh"

namespace sparring::cuda::blocks {
namespace {

constexpr int kRankLanes = 8;
constexpr int kBandTiles = 12;
constexpr int kMostCountedGroups = 1024;

__device__ __forceinline__ void clear_counters(int* counters) {
#pragma unroll
  for (int n = 0; n < kCounters; ++n) counters[n] = 0;
}

// A route's place is the number of those that come before it, which a few lanes count.
__global__ void __launch_bounds__(kThreads)
    rank_kernel(const __grid_constant__ Choices choices, int* sorted_keys, int* routes, int* zeros) {
  __shared__ int keys[kMostRanked];
  await_earlier_kernels();
  const auto count = static_cast<int>(choices.routes());
#pragma unroll 4
  for (int route = threadIdx.x; route < count; route += kThreads)
    keys[route] = static_cast<int>(choices.group_of(route));
  __syncthreads();
  const int own = static_cast<int>(global_thread() / kRankLanes);
  const int key = keys[min(own, count - 1)];
  int place = 0;
#pragma unroll 8
  for (int other = threadIdx.x % kRankLanes; other < count; other += kRankLanes)
    place += keys[other] < key + (other < own);
  place = lanes_sum(place, kRankLanes);
  if (own >= count || threadIdx.x % kRankLanes != 0) return;
  sorted_keys[place] = key;
  routes[place] = own;
  if (own == 0) clear_counters(zeros);
}

__global__ void __launch_bounds__(kThreads)
    key_kernel(const __grid_constant__ Choices choices, int* keys, int* routes, int* zeros) {
  await_earlier_kernels();
  const int64_t route = global_thread();
  if (route >= choices.routes()) return;
  keys[route] = static_cast<int>(choices.group_of(route));
  routes[route] = static_cast<int>(route);
  if (route == 0) clear_counters(zeros);
}

// Where a group starts. Each round of the search has several loads in flight.
__device__ __forceinline__ int start_of(const int* keys, int count, int group) {
  constexpr int kWays = 8;
  int first = 0;
  while (count > 0) {
    const int step = count / kWays + 1;
    int below = 0;
#pragma unroll
    for (int n = 1; n < kWays; ++n) below += n * step <= count && keys[first + n * step - 1] < group;
    first += below * step;
    count = min(step - 1, count - below * step);
  }
  return first;
}

template <class T>
__device__ __forceinline__ Member<T> product_member(const Choices& choices, int route) {
  const Member<T> member = choices.member_of<T>(route);
  return choices.in.slots == 1 ? member : Member<T>{member.source, route, 1, 1};
}

// Cuts a whole group into bands of equal height.
__device__ __forceinline__ void list_bands(const Band& whole, int tile_members, Band* bands) {
  const int tiles = ceil_div(whole.count, tile_members);
  if (tiles == 0) return;
  const int height = ceil_div(tiles, ceil_div(tiles, kBandTiles));
  for (int top = 0; top < tiles; top += height) {
    const Band band{whole.group, whole.begin + top * tile_members,
                    min(height * tile_members, whole.count - top * tile_members), whole.first_tile + top};
    for (int tile = top; tile < min(top + height, tiles); ++tile) bands[whole.first_tile + tile] = band;
  }
}

// A block lists the tiles of some groups, or describes some members. The order of the list changes no result.
template <class T>
__global__ void __launch_bounds__(kThreads)
    list_tiles_kernel(const __grid_constant__ Choices choices, const int* keys, const int* routes, int* tile_count,
                      Band* bands, Member<T>* members, int tile_members, int listing_blocks) {
  using Scan = cub::BlockScan<int, kThreads>;
  __shared__ Scan::TempStorage scan;
  __shared__ int starts[kThreads];
  __shared__ int first_tile;
  await_earlier_kernels();
  const auto count = static_cast<int>(choices.routes());
  if (blockIdx.x >= listing_blocks) {
    const int64_t place = global_thread() - int64_t{listing_blocks} * kThreads;
    if (place >= count) return;
    members[place] = product_member<T>(choices, routes[place]);
    return;
  }
  const int group = blockIdx.x * (kThreads - 1) + threadIdx.x;
  const int begin = starts[threadIdx.x] = start_of(keys, count, min(group, static_cast<int>(choices.groups())));
  __syncthreads();
  const int size = threadIdx.x + 1 < kThreads ? starts[threadIdx.x + 1] - begin : 0;
  const int tiles = ceil_div(size, tile_members);
  int earlier, total;
  Scan(scan).ExclusiveSum(tiles, earlier, total);
  if (threadIdx.x == 0) first_tile = atomicAdd(tile_count, total);
  __syncthreads();
  list_bands({group, begin, size, first_tile + earlier}, tile_members, bands);
}

// A product's rows do not depend on each other, so with few groups its members are placed as they arrive, unsorted.
// This gives each route its group and its place there.
__global__ void __launch_bounds__(kMostCountedGroups)
    count_kernel(const __grid_constant__ Choices choices, int* counts, int2* places) {
  __shared__ int own_counts[kMostCountedGroups];
  own_counts[threadIdx.x] = 0;
  const bool exists = global_thread() < choices.routes();
  const auto group = static_cast<int>(exists ? choices.group_of(global_thread()) : choices.groups());
  const bool is_used = group < choices.groups();
  __syncthreads();
  const int place = is_used ? atomicAdd(&own_counts[group], 1) : 0;
  __syncthreads();
  if (int& count = own_counts[threadIdx.x]; count > 0) count = atomicAdd(&counts[threadIdx.x], count);
  __syncthreads();
  if (exists) places[global_thread()] = is_used ? int2{group, own_counts[group] + place} : int2{-1, 0};
}

template <class T>
__global__ void __launch_bounds__(kMostCountedGroups)
    place_kernel(const __grid_constant__ Choices choices, const int* counts, const int2* places, int* counters,
                 Band* bands, Member<T>* members, int tile_members) {
  using Scan = cub::BlockScan<int, kMostCountedGroups, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  __shared__ int starts[kMostCountedGroups];
  await_earlier_kernels();
  const int size = counts[threadIdx.x];
  const int2 place = global_thread() < choices.routes() ? places[global_thread()] : int2{-1, 0};
  Scan(scan).ExclusiveSum(size, starts[threadIdx.x]);
  __syncthreads();
  if (place.x >= 0) members[starts[place.x] + place.y] = product_member<T>(choices, static_cast<int>(global_thread()));
  if (blockIdx.x > 0) return;
  const bool is_light = size > 0 && size <= tile_members / 2;
  int earlier, heavy, earlier_light, light;
  Scan(scan).ExclusiveSum(is_light ? 0 : ceil_div(size, tile_members), earlier, heavy);
  __syncthreads();
  Scan(scan).ExclusiveSum(is_light ? 1 : 0, earlier_light, light);
  if (threadIdx.x == 0) counters[0] = heavy + light, counters[3] = light;
  if (threadIdx.x == 0 && heavy > 0 && light > 0)
    counters[4] = static_cast<int>((uint64_t{1} << 32) * light / (heavy + light) + 1);
  list_bands({static_cast<int>(threadIdx.x), starts[threadIdx.x], size, is_light ? heavy + earlier_light : earlier},
             tile_members, bands);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    list_groups_kernel(const __grid_constant__ Choices choices, const int* keys, const int* routes, int* starts,
                       Member<T>* members, int* taken) {
  await_earlier_kernels();
  const int64_t own = global_thread();
  if (own == 0) *taken = 0;
  if (own < choices.routes()) {
    Member<T> member = choices.member_of<T>(routes[own]);
    member.in_scale *= member.out_scale;
    members[own] = member;
  }
  if (own <= choices.groups()) starts[own] = start_of(keys, static_cast<int>(choices.routes()), static_cast<int>(own));
}

}  // namespace

SortedRoutes sort_routes(const Call& call, const Choices& choices) {
  const auto count = static_cast<int>(choices.routes());
  const int64_t pitch = round_up<int64_t>(count, 64);
  const Held<Matrices<int>> arrays = call.scratch<int>({1, 1, 4 * pitch + kCounters});
  cub::DoubleBuffer<unsigned> keys(reinterpret_cast<unsigned*>(arrays.data),
                                   reinterpret_cast<unsigned*>(arrays.data + pitch));
  cub::DoubleBuffer<int> routes(arrays.data + 2 * pitch, arrays.data + 3 * pitch);
  int* const zeros = arrays.data + 4 * pitch;
  if (count <= kMostRanked) {
    launch<rank_kernel>(call, early(call, {ceil_div(count * kRankLanes, kThreads)}), choices, arrays.data,
                        routes.Current(), zeros);
  } else {
    launch<key_kernel>(call, early(call, {ceil_div<int64_t>(count, kThreads)}), choices, arrays.data, routes.Current(),
                       zeros);
    const auto bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(choices.groups())));
    size_t bytes = 0;
    const auto sort = [&](void* workspace) {
      check(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, routes, count, 0, bits, stream_of(call)), "sort");
    };
    sort(nullptr);
    sort(call.allocate(static_cast<int64_t>(bytes)).get());
  }
  return {arrays.memory, reinterpret_cast<const int*>(keys.Current()), routes.Current(), zeros};
}

template <class T>
ProductRouting<T> route_product(const Call& call, const BlockProduct& problem, TileSize size) {
  const Choices& choices = problem.choices;
  const int64_t most_tiles = choices.routes() / size.members + std::min(choices.routes(), choices.groups());
  const auto lists = call.allocate(most_tiles * int64_t{sizeof(Band)} + choices.routes() * int64_t{sizeof(Member<T>)});
  auto* const bands = static_cast<Band*>(lists.get());
  auto* const members = reinterpret_cast<Member<T>*>(bands + most_tiles);
  const auto across = static_cast<unsigned>(ceil_div(problem.out.columns, size.columns));
  if (choices.routes() > kMostRanked && choices.groups() <= kMostCountedGroups) {
    constexpr int kCleared = kMostCountedGroups + kCounters;
    const auto counts = call.scratch<int>({1, 1, kCleared + 2 * choices.routes()});
    auto* const places = reinterpret_cast<int2*>(counts.data + kCleared);
    int* const counters = counts.data + kMostCountedGroups;
    const Grid grid{ceil_div(choices.routes(), kMostCountedGroups), kMostCountedGroups};
    check(cudaMemsetAsync(counts.data, 0, kCleared * sizeof(int), stream_of(call)), "clear memory");
    launch<count_kernel>(call, grid, choices, counts.data, places);
    launch<place_kernel<T>>(call, early(call, grid), choices, counts.data, places, counters, bands, members,
                            size.members);
    return {{counts.memory, lists}, members, {bands, counters, size, across}, most_tiles * across};
  }
  const SortedRoutes sorted = sort_routes(call, choices);
  const auto listing_blocks = static_cast<int>(ceil_div(choices.groups(), kThreads - 1));
  launch<list_tiles_kernel<T>>(call, early(call, {listing_blocks + ceil_div(choices.routes(), kThreads)}), choices,
                               sorted.keys, sorted.routes, sorted.zeros, bands, members, size.members, listing_blocks);
  return {{sorted.memory, lists}, members, {bands, sorted.zeros, size, across}, most_tiles * across};
}

template <class T>
OuterRouting<T> route_outer(const Call& call, const BlockOuter& problem, TileSize size, int tiles_at_once) {
  const Choices& choices = problem.choices;
  std::shared_ptr<void> own;
  std::shared_ptr<void>& kept = problem.sorted != nullptr ? *problem.sorted : own;
  if (!kept) kept = std::make_shared<SortedRoutes>(sort_routes(call, choices));
  const SortedRoutes sorted = *static_cast<const SortedRoutes*>(kept.get());
  const auto lists = call.allocate(choices.routes() * int64_t{sizeof(Member<T>)} + (choices.groups() + 1) * 4);
  auto* const members = static_cast<Member<T>*>(lists.get());
  auto* const starts = reinterpret_cast<int*>(members + choices.routes());
  const int64_t threads = std::max(choices.routes(), choices.groups() + 1);
  launch<list_groups_kernel<T>>(call, early(call, {ceil_div(threads, kThreads)}), choices, sorted.keys, sorted.routes,
                                starts, members, sorted.zeros);
  const int64_t tiles = ceil_div(problem.grad.columns, size.members) * ceil_div(problem.x.columns, size.columns);
  return {{sorted.memory, lists},
          members,
          Segments::of(choices, sorted.keys, starts, tiles, 2 * tiles_at_once),
          sorted.zeros};
}

template ProductRouting<float> route_product(const Call&, const BlockProduct&, TileSize);
template ProductRouting<double> route_product(const Call&, const BlockProduct&, TileSize);
template OuterRouting<float> route_outer(const Call&, const BlockOuter&, TileSize, int);
template OuterRouting<double> route_outer(const Call&, const BlockOuter&, TileSize, int);

}  // namespace sparring::cuda::blocks
