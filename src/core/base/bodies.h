// A *body* is a small kernel that is written once, for the teams of core/math/teams.h, and run by either back end.
//
// It is called as body(team, matrix, row, column) for each item of a shape. One that declares `kHasCrew` is called as
// body(crew, item) instead. One that declares `kOverlaps` may run beside the kernel before it: it touches nothing that
// that one writes, and no memory that was let go after it. One that declares `kUsesVectors` is compiled for each of a
// CPU's instruction sets, and the others once.
#pragma once

#include "core/base/backend.h"

namespace sparring {

struct Work {
  Shape items;
  // How many elements a team shares out. With 1, a team is one thread.
  int64_t span = 1;
  // Simple operations for each item.
  double cost = 16;
  // For a crew: the most teams that it has work for, and the bytes that it needs, in all and for each team.
  int64_t teams = 1, bytes = 0, team_bytes = 0;
};

// A crew for each item, whose members take one of `count` elements each. A team has one double of memory.
inline Work crews_over(int64_t items, int64_t count) {
  constexpr int64_t kWholeTeam = 32;
  return {{1, 1, items}, kWholeTeam, 8.0 * static_cast<double>(count), ceil_div(count, kWholeTeam), 0, sizeof(double)};
}

template <class Body>
using Runner = void (*)(const Call&, const Work&, const Body&);

// Part of a family's table of kernels.
template <class... Bodies>
struct Runners {
  std::tuple<Runner<Bodies>...> each;

  // `Backend::run<Body>` is a runner.
  template <class Backend>
  static constexpr Runners of() {
    return {{Backend::template run<Bodies>...}};
  }

  template <class Body>
  void operator()(const Call& call, const Work& work, const Body& body) const {
    if (work.items.count() > 0) std::get<Runner<Body>>(each)(call, work, body);
  }
};

}  // namespace sparring
