// The producer side of the split GEMM: global memory to registers, exponential, split, shared memory.
//
// In shared memory a line of a factor is 128 bytes, kDepth high parts and then kDepth low parts. Its 16-byte chunk c
// lies at chunk c ^ (line % 8): the layout that both ldmatrix and wgmma read without bank conflicts.
#pragma once

#include "cuda/kernels.h"
#include "cuda/pipeline.cuh"
#include "cuda/split_gemm.cuh"

namespace sparring::cuda::split_gemm {

inline constexpr int kLineBytes = 128;
inline constexpr int kLowPartBytes = kLineBytes / 2;
inline constexpr int kFactorBytes = kTile * kLineBytes;
inline constexpr int kSlotBytes = 2 * kFactorBytes;

__device__ __forceinline__ unsigned swizzled(int line, int byte) { return line * kLineBytes + (byte ^ (line % 8 * 16)); }

struct SplitPair {
  unsigned high, low;
};

__device__ __forceinline__ SplitPair split(float even, float odd) {
  const auto pack = [](float first, float second) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  };
  const unsigned high = pack(even, odd);
  return {high, pack(even - __uint_as_float(high << 16), odd - __uint_as_float(high & 0xffff0000U))};
}

// One patch of lookahead does not cover a trip to device memory, so later patches are called into L2.
inline constexpr int kPrefetchAhead = 3;

__device__ __forceinline__ void prefetch_line(const float* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Predicated loads. Written in C++, each would get its own copy of the address arithmetic.
__device__ __forceinline__ void load_if(bool condition, float& value, const float* address) {
  asm("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p ld.global.nc.f32 %0, [%2]; }"
      : "+f"(value)
      : "r"(unsigned{condition}), "l"(address));
}
__device__ __forceinline__ void load_if(bool condition, float4& quad, const float* address) {
  asm("{ .reg .pred p; setp.ne.u32 p, %4, 0; @p ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%5]; }"
      : "+f"(quad.x), "+f"(quad.y), "+f"(quad.z), "+f"(quad.w)
      : "r"(unsigned{condition}), "l"(address));
}

// One warp's share of a slot: 32 lines by kDepth. Lane l holds the shift of line l, or of depth l.
struct Patch {
  float values[kDepth];
  float shift;
};

// For lines that are contiguous: a lane holds 4 depths of 8 lines.
struct AlongDepth {
  // The two lines of a half-warp are 4 apart, so the swizzle sends them to different banks.
  __device__ __forceinline__ static int first_line(int lane) { return lane / 16 + lane / 8 % 2 * 4; }
  __device__ __forceinline__ static int first_k(int lane) { return lane % 8 * 4; }
  __device__ __forceinline__ static constexpr int line_step(int n) { return n / 8 * 8 + n / 4 % 2 * 2; }

  // `lines` and `depth` count what exists from this lane's first element on.
  __device__ __forceinline__ static void load(Patch& patch, const Matrices<const float>& source, const float* first,
                                              int lines, int depth, bool whole, bool aligned, float padding) {
    const int64_t steps[] = {line_step(4) * source.row_stride, (line_step(8) - line_step(4)) * source.row_stride};
    if (whole && aligned) {
#pragma unroll
      for (int n = 0; n < kDepth; first += steps[n / 4 % 2], n += 4) {
        float4 quad{padding, padding, padding, padding};
        load_if(line_step(n) < lines, quad, first);
        patch.values[n] = quad.x, patch.values[n + 1] = quad.y, patch.values[n + 2] = quad.z, patch.values[n + 3] = quad.w;
      }
      return;
    }
#pragma unroll
    for (int n = 0; n < kDepth; first += steps[n / 4 % 2], n += 4) {
      const int count = line_step(n) < lines ? depth : 0;
#pragma unroll
      for (int k = 0; k < 4; ++k) load_if(k < count, patch.values[n + k] = padding, first + k);
    }
  }

  // `next` is this lane's first element of the next patch. Each lane takes one line of a later one.
  __device__ __forceinline__ static void prefetch(const Matrices<const float>& source, const float* next, int lines, int lane) {
    const int step = line_step(lane % 8 * 4);
    if (step < lines) prefetch_line(next + step * source.row_stride + (kPrefetchAhead - 1) * kDepth);
  }

  __device__ __forceinline__ static float line_shift(const Patch& patch, int lane, int n) {
    return __shfl_sync(kWholeWarp, patch.shift, first_line(lane) + line_step(n));
  }
  static constexpr int kSameLine = 4;
  static constexpr int kDistinctDepths = 4;

  __device__ __forceinline__ static void store(const Patch& patch, unsigned base, int lane) {
#pragma unroll
    for (int n = 0; n < kDepth; n += 4) {
      const SplitPair x = split(patch.values[n], patch.values[n + 1]), y = split(patch.values[n + 2], patch.values[n + 3]);
      const unsigned offset = swizzled(first_line(lane) + line_step(n) % 8, first_k(lane) * 2);
      const unsigned group = base + line_step(n) / 8 * 8 * kLineBytes;
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(group + offset), "r"(x.high), "r"(y.high));
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(group + (offset ^ kLowPartBytes)), "r"(x.low), "r"(y.low));
    }
  }
};

// For any other strides: a lane holds one line. Loads are coalesced if neighbouring lines are neighbours in memory.
struct AcrossLines {
  __device__ __forceinline__ static int first_line(int lane) { return lane; }
  __device__ __forceinline__ static int first_k(int) { return 0; }

  __device__ __forceinline__ static void load(Patch& patch, const Matrices<const float>& source, const float* first,
                                              int lines, int depth, bool whole, bool, float padding) {
    if (whole && lines > 0) {
#pragma unroll
      for (int n = 0; n < kDepth; ++n, first += source.column_stride) patch.values[n] = __ldg(first);
      return;
    }
    depth = lines > 0 ? depth : 0;
#pragma unroll
    for (int n = 0; n < kDepth; ++n, first += source.column_stride) load_if(n < depth, patch.values[n] = padding, first);
  }

  __device__ __forceinline__ static void prefetch(const Matrices<const float>& source, const float* next, int lines, int lane) {
    if (lines > 0) prefetch_line(next + ((kPrefetchAhead - 1) * kDepth + lane) * source.column_stride);
  }

  __device__ __forceinline__ static float line_shift(const Patch& patch, int, int) { return patch.shift; }
  static constexpr int kSameLine = kDepth;
  static constexpr int kDistinctDepths = kDepth;

  __device__ __forceinline__ static void store(const Patch& patch, unsigned base, int lane) {
#pragma unroll
    for (int n = 0; n < kDepth; n += 8) {
      SplitPair pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) pairs[pair] = split(patch.values[n + 2 * pair], patch.values[n + 2 * pair + 1]);
      const unsigned offset = swizzled(lane, n * 2);
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(base + offset), "r"(pairs[0].high),
                   "r"(pairs[1].high), "r"(pairs[2].high), "r"(pairs[3].high));
      asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(base + (offset ^ kLowPartBytes)), "r"(pairs[0].low),
                   "r"(pairs[1].low), "r"(pairs[2].low), "r"(pairs[3].low));
    }
  }
};

// Walks one warp's patches of one factor, through all of the block's units.
template <class Mapping>
class PatchStream {
  using Kind = Factor<float>::Kind;

 public:
  __device__ __forceinline__ PatchStream(const Factor<float>& factor, const Schedule& schedule, int side)
      : factor_(factor), schedule_(schedule), side_(side), aligned_(has_aligned_rows(factor.values)) {}

  // Starts the loads of the next patch. Returns false after the last.
  __device__ __forceinline__ bool load(Patch& patch) {
    if (depth_ <= 0 && !open_next_unit()) return false;
    const float padding = factor_.kind == Kind::plain ? 0 : -kInfinity<float>;
    Mapping::load(patch, factor_.values, next_, lines_, depth_ - Mapping::first_k(lane()), depth_ >= kDepth, aligned_, padding);
    next_ += kDepth * factor_.values.column_stride;
    if (depth_ >= (kPrefetchAhead + 1) * kDepth) Mapping::prefetch(factor_.values, next_, lines_, lane());
    patch.shift = 0;
    if (factor_.kind == Kind::shifted_by_line) {
      patch.shift = __ldg(shift_);
    } else if (factor_.kind == Kind::shifted_by_depth) {
      if (lane() < depth_) patch.shift = __ldg(shift_);
      shift_ += kDepth * factor_.shift.column_stride;
    }
    depth_ -= kDepth;
    return true;
  }

  // The first use of a loaded patch: it moves to other registers, which frees its own for the next loads.
  __device__ __forceinline__ void subtract_shifts(const Patch& loaded, Patch& patch) const {
    if (factor_.kind == Kind::shifted_by_depth) {
#pragma unroll
      for (int k = 0; k < Mapping::kDistinctDepths; ++k) {
        const float shift = __shfl_sync(kWholeWarp, loaded.shift, Mapping::first_k(lane()) + k);
#pragma unroll
        for (int n = k; n < kDepth; n += Mapping::kDistinctDepths) patch.values[n] = fminf(loaded.values[n] - shift, 0);
      }
      return;
    }
#pragma unroll
    for (int first = 0; first < kDepth; first += Mapping::kSameLine) {
      const float shift = Mapping::line_shift(loaded, lane(), first);
#pragma unroll
      for (int n = first; n < first + Mapping::kSameLine; ++n) patch.values[n] = loaded.values[n] - shift;
    }
  }

  __device__ __forceinline__ static int lane() { return threadIdx.x % kWarp; }
  __device__ __forceinline__ static int first_line_of_warp() { return threadIdx.x % kTile / kWarp * kWarp; }

 private:
  __device__ __forceinline__ bool open_next_unit() {
    if (index_ >= schedule_.count) return false;
    const Unit unit = schedule_[index_];
    index_ += gridDim.x;
    const Matrices<const float>& values = factor_.values;
    const int64_t top = (side_ == 0 ? unit.corner[0] : unit.corner[1]) + first_line_of_warp();
    const int64_t line = top + Mapping::first_line(lane());
    next_ = values.data + values.offset(unit.matrix, line, unit.first + Mapping::first_k(lane()));
    lines_ = static_cast<int>(at_most<int64_t>(values.rows - line, kWarp));
    depth_ = unit.length;
    shift_ = factor_.shift.data + (factor_.kind == Kind::shifted_by_line
                                       ? factor_.shift.offset(unit.matrix, at_most(top + lane(), values.rows - 1), 0)
                                       : factor_.shift.offset(unit.matrix, 0, unit.first + lane()));
    return true;
  }

  const Factor<float>& factor_;
  const Schedule& schedule_;
  int side_;
  bool aligned_;
  unsigned index_ = blockIdx.x;
  int depth_ = 0;
  int lines_ = 0;
  const float* next_ = nullptr;
  const float* shift_ = nullptr;
};

// One patch's loads are in flight while the one before is converted. More would not help: the compiler tracks all of a
// loop's loads with one counter, so waiting for the oldest waits for the newest.
template <class Mapping, int Slots>
__device__ __forceinline__ void produce(const Factor<float>& factor, const Schedule& schedule, int side,
                                        Pipeline<Slots>& pipeline, unsigned slots) {
  PatchStream<Mapping> stream(factor, schedule, side);
  const unsigned base = slots + side * kFactorBytes + stream.first_line_of_warp() * kLineBytes;
  Patch loaded, patch;
  for (bool more = stream.load(loaded); more;) {
    stream.subtract_shifts(loaded, patch);
    more = stream.load(loaded);
    if (factor.kind != Factor<float>::Kind::plain) {
#pragma unroll
      for (float& value : patch.values) value = fast_exp(value);
    }
    pipeline.await_empty();
    Mapping::store(patch, base + pipeline.slot() * kSlotBytes, stream.lane());
    pipeline.mark_full();
  }
}

}  // namespace sparring::cuda::split_gemm
