// A chunk of a plane in shared memory. The warp reads or writes it by rows, and the steps use it by diagonals.
#pragma once

#include "cuda/align/strips.cuh"

namespace sparring::cuda {

// The pitch keeps both ways through it free of bank conflicts.
template <class T>
struct Tile {
  T cell[kChunk][kStrip + 2];

  // A half warp moves one row's steps, so a lane has one step of every other row.
  __device__ __forceinline__ T& moved(int n) { return cell[lane() % kChunk][lane() / kChunk + 2 * n]; }
};

// Where in a plane a lane's share of a tile lies.
struct Window {
  int row, column;
  unsigned inside;  // a bit for each of its elements

  __device__ __forceinline__ Window(const align::Strip& strip, int chunk, int plane)
      : row(strip.top() + lane() / kChunk), column(strip.column(chunk) + lane() % kChunk - lane() / kChunk) {
    const align::Region region = strip.extent.of_plane(plane);
    const int diagonal = column - row;
    const int begin = max(max((region.rows.begin - row + 1) >> 1, (column - region.columns.end + 2) >> 1),
                          max((diagonal - region.highest + 3) >> 2, 0));
    const int end = min(min((region.rows.end - row + 1) >> 1, (column - region.columns.begin + 2) >> 1),
                        min((diagonal - region.lowest + 4) >> 2, kChunk));
    inside = begin < end ? (1U << end) - (1U << begin) : 0;
  }

  [[nodiscard]] __device__ __forceinline__ int64_t first(const Layout& layout, int64_t item) const {
    return layout.offset(item, row, column);
  }
  __device__ __forceinline__ static int64_t stride(const Layout& layout) {
    return 2 * (layout.row_stride - layout.column_stride);
  }
};

}  // namespace sparring::cuda
