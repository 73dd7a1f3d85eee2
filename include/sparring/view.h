// Non-owning descriptions of strided arrays.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>

#define SPARRING_API __attribute__((visibility("default")))

namespace sparring {

enum class DType { float32, float64, float16, bfloat16, int64, int32, int8, uint8, boolean };

struct Device {
  enum class Kind { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  static constexpr Device cuda(int index = 0) { return {Kind::cuda, index}; }
  bool operator==(const Device&) const = default;
};

// Strides count elements. An input may have any strides, 0 included. An output's elements must not overlap each other
// or an input. Sparring never writes through an input's view.
struct SPARRING_API View {
  static constexpr int kMaxRank = 8;

  // A row-major array without gaps.
  View(const void* data, DType dtype, std::initializer_list<int64_t> sizes, Device device = {});
  View(const void* data, DType dtype, std::span<const int64_t> sizes, std::span<const int64_t> strides,
       Device device = {});

  // The same memory with the last two axes swapped.
  [[nodiscard]] View transposed() const;

  void* data;
  DType dtype;
  Device device;
  int rank;
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kMaxRank> strides{};
};

}  // namespace sparring
