// How a warp multiplies 16 rows of an expert's weight as it reads them. The order of the terms within a batch is free,
// as long as x's is the same. So a lane's pieces are its fragments.
#pragma once

#include "cuda/blocks/formats.cuh"
#include "cuda/blocks/kernels.cuh"
#include "cuda/ptx/copies.cuh"

namespace sparring::cuda::blocks {

inline constexpr int kStreamWarps = 4;
// A warp has 16 rows, and this many bytes of each in flight: a lane has a piece in each of kPieces runs of 64.
inline constexpr int kPieces = 4, kBatchBytes = kPieces * 64;

// What a lane multiplies: two rows, by its member's inputs.
template <class Element>
struct StreamShare {
  const uint8_t* lines[2];
  const char* scale_rows[2];
  const Element* x;    // null without a member
  int first, step;     // of the warp's batches, in bytes
  bool awaits_inputs;  // because the kernel before may still be writing them
};

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Zeros, unless it `exists`.
__device__ __forceinline__ uint4 load_once(const uint8_t* piece, bool exists) {
  uint4 words{};
  asm volatile(
      "{ .reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(piece), "r"(static_cast<int>(exists)));
  return words;
}

// A lane's pairs of weights from one piece. Those of float8 are not scaled.
template <class Format, bool MayBeLarge, int Pairs>
__device__ __forceinline__ void widen_piece(uint32_t (&pairs)[Pairs], uint4 piece, uint32_t factor) {
  const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int n = 0; n < Pairs; ++n) {
    const uint32_t word = words[n * 4 / Pairs];
    if constexpr (Format::kInByte == 2) {
      pairs[n] = Format::template widen<MayBeLarge>(
          permuted(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + 0x0101 * (n % 4)), factor, factor);
    } else if constexpr (Format::kInByte == 1) {
      pairs[n] = Format::widen_exactly(word >> n % 2 * 16);
    } else {
      pairs[n] = word;
    }
  }
}

// For a piece of each of the lane's two rows.
template <class Format, bool MayBeLarge = true, int Pairs>
__device__ __forceinline__ void add_pieces(uint32_t (&sums)[4], const uint4 (&pieces)[2], const uint32_t (&factors)[2],
                                           const uint32_t (&inputs)[Pairs]) {
  uint32_t pairs[2][Pairs];
#pragma unroll
  for (int half = 0; half < 2; ++half) widen_piece<Format, MayBeLarge>(pairs[half], pieces[half], factors[half]);
#pragma unroll
  for (int k = 0; k < Pairs; k += 2) {
    mma<typename Format::Element>(sums, {pairs[0][k], pairs[1][k], pairs[0][k + 1], pairs[1][k + 1]}, inputs[k],
                                  inputs[k + 1]);
  }
}

// Zeros stand for the elements from `remaining` on, of which only those in a row's last piece are read.
template <int Pairs, bool IsRagged, class Element>
__device__ __forceinline__ void read_inputs(uint32_t (&pairs)[Pairs], const Element* x, int remaining) {
#pragma unroll
  for (int n = 0; n < Pairs; n += 4) {
    const auto run =
        remaining > (IsRagged ? 2 * n : 0) ? load_run<4>(reinterpret_cast<const uint32_t*>(x) + n) : Quad<uint32_t>{};
#pragma unroll
    for (int k = 0; k < 4; ++k) pairs[n + k] = run.item[k];
  }
  if (IsRagged && remaining < 2 * Pairs && remaining > 0) {
#pragma unroll
    for (int n = 0; n < Pairs; ++n) pairs[n] &= __funnelshift_lc(~0U, 0, 16 * max(remaining - 2 * n, 0));
  }
}

template <class Format, bool IsRagged>
__device__ __forceinline__ void add_batches(uint32_t (&sums)[4], const Projection& projection,
                                            const StreamShare<typename Format::Element>& share) {
  constexpr bool kIsQuantized = Format::kInByte > 0, kIsFloat8 = Format::kInByte == 1;
  constexpr int kPairs = kIsQuantized ? 8 * Format::kInByte : 4;  // in a piece
  const AnyMatrices& weight = projection.weight;
  const Codes& codes = projection.codes;
  const int step = share.step, bytes = static_cast<int>(kIsQuantized ? codes.bytes.columns : 2 * weight.columns);
#pragma unroll 1
  for (int first = share.first; first < bytes; first += step) {
    const int own = first + lane() % 4 * 16;
    const auto position_of = [&](int n) { return (own + n * 64) / 16 * 2 * kPairs; };
    const auto for_each_piece = [&](const auto& visit) {
#pragma unroll
      for (int n = 0; n < 2 * kPieces; ++n) {
        const int byte = own + n / 2 * 64;
        visit(n / 2, n % 2, share.lines[n % 2] + byte * (IsRagged ? weight.column_stride : 1), bytes - byte);
      }
    };
    uint4 pieces[kPieces][2];
    [[maybe_unused]] RaggedPiece ragged[kPieces][2];
    for_each_piece([&](int n, int half, const uint8_t* piece, int remaining) {
      IsRagged ? ragged[n][half].start(piece, remaining, weight.column_stride)
               : void(pieces[n][half] = load_once(piece, remaining > 0));
    });
    // Two pieces of float8 make up a block with one scale, which is applied to their sums.
    constexpr int kShare = kIsFloat8 ? 2 : 1;
    uint32_t scales[kPieces / kShare][2] = {};
    if constexpr (kIsQuantized) {
#pragma unroll
      for (int n = 0; n < 2 * kPieces / kShare; ++n)
        scales[n / 2][n % 2] =
            Format::stored_scale(codes, share.scale_rows[n % 2], min(position_of(n / 2 * kShare), codes.length - 1));
    }
    if (share.awaits_inputs && first < step) await_inputs();
    if (first + step >= bytes) let_next_kernel_start();
    if constexpr (IsRagged) {
      for_each_piece([&](int n, int half, const uint8_t* piece, int remaining) {
        pieces[n][half] = ragged[n][half].finish(piece, remaining, weight.column_stride);
      });
    }
    uint32_t inputs[kPieces][kPairs];
    const auto read_piece = [&](int n) {
      read_inputs<kPairs, IsRagged>(inputs[n], share.x + position_of(n),
                                    share.x == nullptr ? 0 : static_cast<int>(weight.columns) - position_of(n));
    };
    // For mxfp4, the registers hold only half of a batch's inputs.
    constexpr int kEarly = Format::kInByte == 2 ? kPieces / 2 : kPieces;
#pragma unroll
    for (int n = 0; n < kEarly; ++n) read_piece(n);
    uint32_t unscaled[kPieces / 2][4] = {};
    if constexpr (kIsQuantized) {
#pragma unroll
      for (int n = 0; n < 2 * kPieces / kShare; ++n) scales[n / 2][n % 2] = Format::factor(codes, scales[n / 2][n % 2]);
    }
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      add_pieces<Format>(kIsFloat8 ? unscaled[n / 2] : sums, pieces[n], scales[n / kShare], inputs[n]);
      if (n + kEarly < kPieces) read_piece(n + kEarly);
    }
#pragma unroll
    for (int n = 0; n < (kIsFloat8 ? 2 * kPieces : 0); ++n)
      sums[n % 4] = __float_as_uint(__uint_as_float(sums[n % 4]) + __uint_as_float(unscaled[n / 4][n % 4]) *
                                                                       __uint_as_float(scales[n / 4][n % 4 / 2]));
  }
}

static __device__ const uint4 kNoInputs[4] = {};

// Widening mxfp4 takes as long as the wait for memory. So the next batch is on its way meanwhile, to places in shared
// memory that are a lane's own. A load comes back only after the copies before it, so a batch's loads go first.
template <class Format>
__device__ __forceinline__ void add_staged_batches(uint32_t (&sums)[4], const Codes& codes,
                                                   StreamShare<typename Format::Element> share) {
  constexpr int kPairs = 16;
  __shared__ uint4 staged[2][2 * kPieces][kStreamWarps * kWarp];
  auto& [lines, scale_rows, x, first, step, awaits_inputs] = share;
  const int own = first + lane() % 4 * 16, bytes = static_cast<int>(codes.bytes.columns);
  const auto move_on = [&](int by) {
#pragma unroll
    for (int half = 0; half < 2; ++half) advance(lines[half], by), advance(scale_rows[half], by / 16);
  };
  // Any codes will do beyond the end of a line, where the inputs are zeros.
  uint32_t next_scales[kPieces][2];
  const auto ask_for = [&](int remaining, int stage) {
#pragma unroll
    for (int n = 0; n < 2 * kPieces; ++n) {
      const auto* const scale = reinterpret_cast<const uint8_t*>(scale_rows[n % 2]) + n / 2 * 4;
      next_scales[n / 2][n % 2] = n / 2 * 64 < remaining ? __ldg(scale) : 0;
    }
#pragma unroll
    for (int n = 0; n < 2 * kPieces; ++n) {
      if (n / 2 * 64 < remaining)
        copy_or_clear(shared_address(&staged[stage][n][threadIdx.x]), lines[n % 2] + n / 2 * 64, true);
    }
    commit_copies();
  };
  move_on(own), ask_for(bytes - own, 0);
  if (awaits_inputs) await_inputs();
  const int inputs_end = x != nullptr ? bytes : 0;
  x += 2 * own;
#pragma unroll 1
  for (int stage = 0, byte = own; first < bytes; first += step, byte += step, stage ^= 1, x += 2 * step) {
    uint32_t inputs[kPieces][kPairs], scales[kPieces][2], highest = 0;
#pragma unroll
    for (int n = 0; n < kPieces; ++n) {
      read_inputs<kPairs, false>(
          inputs[n],
          byte + n * 64 < inputs_end ? x + n * 128 : reinterpret_cast<const typename Format::Element*>(kNoInputs), 1);
      scales[n][0] = next_scales[n][0], scales[n][1] = next_scales[n][1];
      highest = max(highest, max(scales[n][0], scales[n][1]));
    }
    if (first + step >= bytes) let_next_kernel_start();
    move_on(step), ask_for(bytes - byte - step, stage ^ 1);
    await_copies<1>();
    const auto multiply = [&]<bool MayBeLarge>() {
#pragma unroll
      for (int n = 0; n < kPieces; ++n) {
        const auto factor = [&](int half) { return Format::template factor<MayBeLarge>(codes, scales[n][half]); };
        add_pieces<Format, MayBeLarge>(sums, {staged[stage][2 * n][threadIdx.x], staged[stage][2 * n + 1][threadIdx.x]},
                                       {factor(0), factor(1)}, inputs[n]);
      }
    };
    __any_sync(kWholeWarp, Format::is_large(highest)) ? multiply.template operator()<true>()
                                                      : multiply.template operator()<false>();
  }
}

}  // namespace sparring::cuda::blocks
