// Sorts routes into groups, and packs rows that lie anywhere.
#pragma once

#include <bit>

#include "core/blocks/problems.h"
#include "cpu/base/nest.h"
#include "cpu/base/widen.h"

namespace sparring::SPARRING_BACKEND::blocks {

void multiply(const Call& call, const BlockProduct& problem);
void outer(const Call& call, const BlockOuter& problem);
void gate_slots(const Call& call, const SlotGating& problem);

struct Entry {
  int64_t group;
  unsigned route;
};

// Some sorted routes of one group.
struct Piece {
  const Entry* entries;
  int64_t count;

  // `tile` is [route of the piece, output from `top`], and `sums` has a row for each route.
  template <class T>
  SPARRING_COLD void store_sums(const Matrices<const T>& tile, const Matrices<T>& sums, int64_t top) const {
    for_each_vector<T>(tile, 0, [&](Vec<T> values, int64_t n, int64_t row) {
      store(&sums(0, entries[n].route, top + row), 1, lanes_at<T>(row, tile.columns), values);
    });
  }
};

// For an x that `has_dots`.
void multiply_by_dots(const Call& call, const BlockProduct& problem, std::span<const Piece> pieces,
                      const Matrices<float>& sums);

// The routes that use a block, by group and then by number. They are the first row's columns.
SPARRING_COLD Held<Matrices<Entry>> sort_routes(const Call& call, const Choices& choices) {
  constexpr int kDigitBits = 10;
  Held<Matrices<Entry>> sorted = call.scratch<Entry>({1, 2, at_least<int64_t>(choices.routes(), 1)});
  Entry* spare = &sorted(0, 1, 0);
  sorted.columns = 0;
  for (unsigned route = 0; route < choices.routes(); ++route) {
    const int64_t group = choices.group_of(route);
    if (group < choices.groups()) sorted.data[sorted.columns++] = {group, route};
  }
  for (int shift = 0; shift < 63 && (choices.groups() - 1) >> shift > 0; shift += kDigitBits) {
    const auto digit = [shift](const Entry& entry) { return entry.group >> shift & ((1 << kDigitBits) - 1); };
    const std::span entries(sorted.data, sorted.columns);
    unsigned starts[(1 << kDigitBits) + 1] = {};
    for (const Entry& entry : entries) ++starts[digit(entry) + 1];
    for (int n = 1; n < 1 << kDigitBits; ++n) starts[n] += starts[n - 1];
    for (const Entry& entry : entries) spare[starts[digit(entry)]++] = entry;
    std::swap(sorted.data, spare);
  }
  return sorted;
}

// Calls visit(vector, row, column) on vectors that cover a matrix whose rows, or if Transposed whose columns, are
// `count` lines of `length`. read(line, position, lanes) loads a vector of one.
template <class T, bool Transposed, class Read, class Visit>
SPARRING_INLINE void for_each_line_vector(int64_t count, int64_t length, const Read& read, const Visit& visit) {
  for (int64_t line = 0; line < count; line += Transposed ? kLanes<T> : 1) {
    for (int64_t position = 0; position < length; position += kLanes<T>) {
      const int lanes = lanes_at<T>(position, length);
      if constexpr (Transposed) {
        Vec<T> square[kLanes<T>];
        for (int n = 0; n < kLanes<T>; ++n) square[n] = line + n < count ? read(line + n, position, lanes) : Vec<T>{};
        transpose<T>(square);
        for (int n = 0; n < lanes; ++n) visit(square[n], position + n, line);
      } else {
        visit(read(line, position, lanes), line, position);
      }
    }
  }
}

}  // namespace sparring::SPARRING_BACKEND::blocks
