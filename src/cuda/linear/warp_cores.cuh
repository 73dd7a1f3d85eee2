// Copying and multiplying on sm_80 and later: cp.async, and mma on fragments that each warp loads for itself.
#pragma once

#include "cuda/copies.cuh"
#include "cuda/linear/tile_kernel.cuh"

namespace sparring::cuda::linear {

struct WarpCores {
  static constexpr bool kHopper = false;
  static constexpr int kSharedBytes = kPortableSharedBytes;
  static constexpr int kProducerThreads = kGroupThreads;
  static constexpr int kFillArrivals = kProducerThreads;

  int group;  // of 4 warps

  using Source = ByteRows;
  template <class>
  static Source describe(const ByteRows& rows, int /*box_rows*/ = 0) {
    return rows;
  }

  struct Copier {
    unsigned barrier;

    template <class Target>
    __device__ __forceinline__ void copy(unsigned box, const Source& source, int top, int64_t left) const {
      constexpr int kPieces = Target::kRowBytes / 16;
      constexpr int kRowStep = kProducerThreads / kPieces;
      const int own = threadIdx.x % kProducerThreads;
      const int byte = own % kPieces * 16;
      const int bytes = static_cast<int>(at_least<int64_t>(at_most<int64_t>(source.bytes - left - byte, 16), 0));
      const int rows = static_cast<int>(source.count) - top;
      const char* next = source.data + (top + own / kPieces) * source.pitch + left + byte;
#pragma unroll
      for (int first = 0; first < Target::kRows; first += kRowStep, next += kRowStep * source.pitch) {
        const int row = first + own / kPieces;
        if (Target::kRows % kRowStep != 0 && row >= Target::kRows) break;
        copy_piece(box + Target::offset(row, byte), next, row < rows ? bytes : 0, row == rows - 1);
      }
    }

    // Only the first `rows` of the box need be written.
    template <class Target>
    __device__ __forceinline__ void copy_to_cluster(unsigned box, const Source& source, int top, int64_t left,
                                                    int /*rows*/, int /*cluster*/) const {
      copy<Target>(box, source, top, left);
    }

    // Each row of the box starts at the 16-byte boundary at or before byte `left` of the source's row.
    template <int Rows, int Pitch>
    __device__ __forceinline__ void copy_ragged(unsigned box, const Source& source, int top, int left) const {
      constexpr int kPieces = Pitch / 16;
      const int last_rows = source.pitch >= 16 ? 1 : source.count;
      const char* corner = source.data + top * source.pitch + left;
      const int rows = static_cast<int>(source.count) - top;
      const int remaining = static_cast<int>(source.bytes) - left;
#pragma unroll
      for (int first = 0; first < Rows * kPieces; first += kProducerThreads) {
        const int piece = first + threadIdx.x % kProducerThreads;
        if (piece >= Rows * kPieces) break;
        const int row = piece / kPieces;
        const char* start = corner + row * source.pitch;
        const int byte = piece % kPieces * 16 - static_cast<int>(reinterpret_cast<uintptr_t>(start) % 16);
        copy_piece(box + 16 * piece, start + byte, row < rows ? max(min(remaining - byte, 16), 0) : 0,
                   row >= rows - last_rows);
      }
    }

    __device__ __forceinline__ void copy_run(unsigned target, const void* source, int bytes) const {
      for (int byte = threadIdx.x % kProducerThreads * 16; byte < bytes; byte += kProducerThreads * 16) {
        copy_piece(target + byte, static_cast<const char*>(source) + byte, 16, false);
      }
    }

    __device__ __forceinline__ void finish() const { arrive_after_copies(barrier); }
  };

  __device__ __forceinline__ static int release_arrivals(int /*cluster*/) { return kWarp; }
  template <class Ring>
  __device__ __forceinline__ static void release(Ring& pipeline, int /*cluster*/) {
    pipeline.mark_empty();
  }
  __device__ __forceinline__ static void start(int /*cluster*/) {}
  __device__ __forceinline__ static void stop(int /*cluster*/) { asm volatile("cp.async.wait_all;" ::: "memory"); }
  template <class, int Registers>
  __device__ __forceinline__ static void become_producer() {}
  template <class, int Registers>
  __device__ __forceinline__ static void become_consumer() {}
  // Lets the tensor cores see what ordinary stores and cp.async have put in shared memory.
  __device__ __forceinline__ static void publish() {}
  template <class... Registers>
  __device__ __forceinline__ static void begin(Registers&... /*registers*/) {}
  template <class Sums>
  __device__ __forceinline__ static void end(Sums& /*sums*/) {}

  // 32 bytes of each token. Transposed tokens are the columns of `Square`s.
  template <class Element, class Shape, bool Transposed = false>
  __device__ __forceinline__ static void multiply_held(typename Shape::Sums& sums,
                                                       const typename Shape::Fragments& weights, Place tokens) {
    const unsigned own = Shape::Panel::address(tokens, lane() / 16 * 8 + lane() % 8, lane() / 8 % 2 * 16);
#pragma unroll
    for (int token = 0; token < Shape::kTokens; token += 16) {
      uint32_t x[4];
      if constexpr (Transposed) {
        load_matrices<true>(
            x, Square::address({tokens.boxes, 2 * token}, tokens.byte / 2 + lane() % 16, lane() / 16 * 16));
      } else {
        load_matrices(x, own + token * kPanelBytes);
      }
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block) {
        mma<Element>(&sums[block][token / 2], weights[block], x[0], x[1]);
        mma<Element>(&sums[block][token / 2 + 4], weights[block], x[2], x[3]);
      }
    }
  }

  template <class Element, class Shape, bool Transposed = false>
  __device__ __forceinline__ static void multiply_dense(typename Shape::Sums& sums, Place values, Place tokens) {
    typename Shape::Fragments weights;
    load_fragments<Shape, Box<Shape::kRows, kPanelBytes>>(weights, values);
    multiply_held<Element, Shape, Transposed>(sums, weights, tokens);
  }

  // 32 bytes of values, and 64 of each token. `upper_lanes` says which two lanes of each quad have the codes.
  template <class Element, class Shape, class Values>
  __device__ __forceinline__ static void multiply_sparse(typename Shape::Sums& sums, Place values, Place tokens,
                                                         const uint32_t (&codes)[Shape::kBlocks], bool upper_lanes) {
    typename Shape::Fragments weights;
    load_fragments<Shape, Values>(weights, values);
    const unsigned own = Shape::Panel::address(tokens, lane() % 8, lane() / 8 * 16);
#pragma unroll
    for (int token = 0; token < Shape::kTokens; token += 8) {
      uint32_t x[4];
      load_matrices(x, own + token * kPanelBytes);
#pragma unroll
      for (int block = 0; block < Shape::kBlocks; ++block) {
        upper_lanes ? sparse_mma<Element, sizeof(Element) - 1>(&sums[block][token / 2], weights[block], x, codes[block])
                    : sparse_mma<Element, 0>(&sums[block][token / 2], weights[block], x, codes[block]);
      }
    }
  }

 private:
  template <class Element>
  __device__ __forceinline__ static void mma(uint32_t* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define SPARRING_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<Element, Float16>) {
      SPARRING_MMA("f16");
    } else {
      SPARRING_MMA("bf16");
    }
#undef SPARRING_MMA
  }

  template <class Element, int Selector>
  __device__ __forceinline__ static void sparse_mma(uint32_t* d, const uint32_t (&a)[4], const uint32_t (&b)[4],
                                                    uint32_t codes) {
#define SPARRING_MMA(form)                                                                                  \
  asm("mma.sp::ordered_metadata.sync.aligned." form                                                         \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"                \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])                                                      \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(codes), \
        "n"(Selector))
    if constexpr (std::is_same_v<Element, Float16>) {
      SPARRING_MMA("m16n8k32.row.col.f32.f16.f16.f32");
    } else if constexpr (std::is_same_v<Element, BFloat16>) {
      SPARRING_MMA("m16n8k32.row.col.f32.bf16.bf16.f32");
    } else {
      SPARRING_MMA("m16n8k64.row.col.s32.s8.s8.s32");
    }
#undef SPARRING_MMA
  }
};

template <Loading Kind>
void launch_portable(const Call& call, const Linear& problem, const TilePlan& plan) {
  launch_on<Kind, WarpCores>(call, problem, plan);
}

}  // namespace sparring::cuda::linear
