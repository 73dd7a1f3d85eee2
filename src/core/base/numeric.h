// Scalar arithmetic shared by the host and the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __CUDACC__
#define SPARRING_INLINE __host__ __device__ __forceinline__
#elif defined(__SANITIZE_ADDRESS__)
// Instrumenting the huge functions that forced inlining makes would take most of the build's time.
#define SPARRING_INLINE inline
#else
#define SPARRING_INLINE inline __attribute__((always_inline))
#endif

// For work that is long beside a call: a CPU keeps one copy of it. A GPU's calls would cost registers.
#ifdef __CUDACC__
#define SPARRING_COLD SPARRING_INLINE
#else
#define SPARRING_COLD inline __attribute__((noinline))
#endif

#ifdef __CUDA_ARCH__
#define SPARRING_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define SPARRING_UNROLL
#else
#define SPARRING_UNROLL _Pragma("GCC unroll 32")
#endif

// For a loop whose count is a constant on a GPU, and is not on a CPU.
#ifdef __CUDA_ARCH__
#define SPARRING_DEVICE_UNROLL _Pragma("unroll")
#else
#define SPARRING_DEVICE_UNROLL
#endif

namespace sparring {

template <class T>
inline constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
inline constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();

template <class I>
SPARRING_INLINE constexpr I ceil_div(I count, std::type_identity_t<I> step) {
  return (count + step - 1) / step;
}

template <class I>
SPARRING_INLINE constexpr I round_up(I count, std::type_identity_t<I> step) {
  return ceil_div(count, step) * step;
}

// These take their arguments by value, so device code may pass constants. If x is NaN they return `bound`.
template <class T>
SPARRING_INLINE constexpr T at_most(T x, std::type_identity_t<T> bound) {
  return x < bound ? x : bound;
}

template <class T>
SPARRING_INLINE constexpr T at_least(T x, std::type_identity_t<T> bound) {
  return x > bound ? x : bound;
}

template <class To, class From>
SPARRING_INLINE To reinterpret_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

template <class T>
SPARRING_INLINE auto is_nan(T x) {
  return x != x;  // NOLINT(misc-redundant-expression): also works on each lane of a vector
}

template <class T>
SPARRING_INLINE bool is_infinite(T x) {
  return std::abs(x) == kInfinity<T>;
}

inline constexpr float kLog2E = 1.44269504F;

// Results below the smallest normal number may be 0.
SPARRING_INLINE float fast_exp2(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return std::exp2(x);
#endif
}
SPARRING_INLINE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
SPARRING_INLINE double fast_exp(double x) { return std::exp(x); }

// offset + log(x) for a positive normal x.
SPARRING_INLINE float add_log(float offset, float x) {
#ifdef __CUDA_ARCH__
  // The hardware's error grows with the result, so it only sees the mantissa.
  const int exponent = (__float_as_int(x) - 0x3f400000) & ~0x7fffff;
  float fraction;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(fraction) : "f"(__int_as_float(__float_as_int(x) - exponent)));
  return fmaf(fraction, 0.69314718f, fmaf(static_cast<float>(exponent >> 23), 0.69314718f, offset));
#else
  return offset + std::log(x);
#endif
}
SPARRING_INLINE double add_log(double offset, double x) { return offset + std::log(x); }

// Sets `high` to the rounded sum of the two and `low` to what the rounding lost. An infinite or NaN sum loses 0.
template <class T>
SPARRING_INLINE void two_sum(T& high, T& low) {
  const T sum = high + low;
  const T low_part = sum - high;
  const T lost = (high - (sum - low_part)) + (low - low_part);
  high = sum;
  low = is_nan(lost) ? T{} : lost;
}

// Moves `part` to `total`, but for what the rounding loses, so that a total of finite parts of one sign does not drift.
template <class T>
SPARRING_INLINE void carry_over(T& total, T& part) {
  const T sum = total + part;
  part -= sum - total;
  total = sum;
}

template <class T>
struct PlainSum {
  T sum{};

  SPARRING_INLINE void add(T x) { sum += x; }
  SPARRING_INLINE void scale(T factor) { sum *= factor; }
  [[nodiscard]] SPARRING_INLINE T value() const { return sum; }
};

// A running total whose error does not grow with the number of additions. T may be a vector.
template <class T>
struct CompensatedSum {
  T high{};
  T low{};

  SPARRING_INLINE void add(T x) {
    low += x;
    two_sum(high, low);
  }
  SPARRING_INLINE void scale(T factor) {
    high *= factor;
    low *= factor;
  }
  [[nodiscard]] SPARRING_INLINE T value() const { return high; }
};

}  // namespace sparring
