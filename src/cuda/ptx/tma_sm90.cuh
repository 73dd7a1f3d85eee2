// Hopper's TMA: copies that one thread starts, and that count their bytes on an mbarrier.
#pragma once

#include <cuda.h>

#include <span>

#include "cuda/ptx/clusters.cuh"

namespace sparring::cuda {

// Up to 4 `sizes`, innermost first and that one in bytes, and a pitch in bytes for each of the others. Unswizzled boxes
// move as 8-byte elements, because a side of a box has at most 256. If it `reads_ahead`, L2 fetches 256 bytes of a row
// at once, which memory delivers faster.
CUtensorMap map_array(const void* data, std::span<const int64_t> sizes, std::span<const int64_t> pitches, int box_rows,
                      int box_bytes, bool swizzled, bool reads_ahead = false);

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Unlike a test of the lane's number, this tells the compiler that one lane alone goes on.
__device__ __forceinline__ bool is_elected() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// The whole warp calls this. Returns whether this lane is the one to start the copies.
__device__ __forceinline__ bool expect_bytes(unsigned barrier, int bytes) {
  if (!is_elected()) return false;
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
  return true;
}

__device__ __forceinline__ void tma_load(unsigned target, const void* source, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void tma_load(unsigned box, const CUtensorMap& map, int2 corner, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          box),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void tma_load(unsigned box, const CUtensorMap& map, int4 corner, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(box),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier)
      : "memory");
}

// To the same place in both blocks of a cluster of two.
__device__ __forceinline__ void tma_load_for_pair(unsigned box, const CUtensorMap& map, int2 corner, unsigned barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(box),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

__device__ __forceinline__ void arrive_in_block(unsigned barrier, unsigned rank_in_cluster) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank_in_cluster)
      : "memory");
}

}  // namespace sparring::cuda
