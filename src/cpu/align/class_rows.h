// The functions that core/align/class_rows.h asks for.
#pragma once

#include "core/align/class_rows.h"
#include "cpu/base/teams.h"
#include "cpu/base/widen.h"

namespace sparring::SPARRING_BACKEND {

// Calls visit(first index, count, scores) for each vector of a row. Lanes beyond its end hold -inf.
template <class T, class Element, class Visit>
SPARRING_INLINE void for_each_class_vector(const align::ClassRow& row, const Visit& visit) {
  const auto* source = static_cast<const Element*>(row.data);
  int index = 0;
  if (row.stride == 1) {
    for (; index + kLanes<T> <= row.size; index += kLanes<T>) visit(index, kLanes<T>, widen(source + index));
  }
  for (; index < row.size; index += kLanes<T>) {
    const int count = lanes_at<T>(index, row.size);
    visit(index, count,
          first_lanes<T>(count) ? widen(source + index * row.stride, row.stride, count) : splat(-kInfinity<T>));
  }
}

// The processor finds a stream by itself.
inline void ask_for(const Team& /*team*/, const align::ClassRow& /*row*/) {}

template <class T>
__attribute__((noinline)) align::Normaliser<T> normaliser_of(const Team& team, const align::ClassRow& row, T /*type*/) {
  Vec<T> top = splat(std::numeric_limits<T>::lowest()), sum{};
  align::with_stored<T>(row.dtype, [&]<class Element>(Element) {
    for_each_class_vector<T, Element>(row, [&](int, int, Vec<T> scores) { top = at_least(scores, top); });
    top = team.highest(top);
    for_each_class_vector<T, Element>(row, [&](int, int, Vec<T> scores) { sum += exp<T>(scores - top); });
  });
  return {top[0], std::log(team.sum(sum)[0])};
}

template <class T>
__attribute__((noinline)) void write_softmax(const Team& /*team*/, const align::ClassRow& row,
                                             const align::Softmax<T> softmax, const align::ClassRow target) {
  align::with_stored<T>(row.dtype, [&]<class Element>(Element) {
    auto* out = static_cast<Element*>(target.data);
    for_each_class_vector<T, Element>(row, [&](int index, int count, Vec<T> scores) {
      const Vec<T> gradient = softmax.template gradient<VectorMath<T>>(scores);
      if (count == kLanes<T> && target.stride == 1) return store_narrowed(out + index, gradient);
      for (int lane = 0; lane < count; ++lane)
        out[(index + lane) * target.stride] = static_cast<Element>(gradient[lane]);
    });
  });
}

template <class T>
__attribute__((noinline)) void fill_row(const Team& /*team*/, const align::ClassRow target, T value) {
  if (value == 0 && target.stride == 1) return void(std::memset(target.data, 0, target.size * size_of(target.dtype)));
  for (int index = 0; index < target.size; ++index) target.store(index, value);
}

}  // namespace sparring::SPARRING_BACKEND
