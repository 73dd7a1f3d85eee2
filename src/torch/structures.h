// What the structures' kernels share.
#pragma once

#include <tuple>
#include <vector>

#include "torch/tensors.h"

namespace sparring::binding {

inline DType total_dtype(const View& scores) { return scores.dtype == DType::float64 ? scores.dtype : DType::float32; }

// Totals, [items, sizes...], for scores that have the items first.
template <class... Sizes>
Tensor per_item(const View& scores, Sizes... sizes) {
  return allocate(std::array<int64_t, 1 + sizeof...(Sizes)>{scores.sizes[0], sizes...}, total_dtype(scores),
                  scores.device);
}

// A result shaped like each of a structure's scores, by the bits of `wanted`. The first score is never absent.
template <size_t Count>
class ScoreResults {
 public:
  ScoreResults(int64_t wanted, const std::array<std::optional<View>, Count>& scores) {
    const std::optional<View>& first = scores[0];
    const Device device = first ? first->device : Device{};
    for (size_t place = 0; place < Count; ++place)
      each_.emplace_back((wanted >> place & 1) != 0, scores[place], device);
  }

  // As the members of an aggregate.
  template <class Views = std::array<std::optional<View>, Count>>
  [[nodiscard]] Views views() const {
    return [&]<size_t... Place>(std::index_sequence<Place...>) { return Views{each_[Place].view...}; }(kPlaces);
  }
  [[nodiscard]] auto tensors() const {
    return [&]<size_t... Place>(std::index_sequence<Place...>) { return std::tuple(each_[Place].tensor...); }(kPlaces);
  }

 private:
  static constexpr std::make_index_sequence<Count> kPlaces{};
  std::vector<Result> each_;
};

}  // namespace sparring::binding
