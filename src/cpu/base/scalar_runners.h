// The bodies that all instruction sets share. Only a family's scalar.cpp includes this.
#pragma once

#include "cpu/base/teams.h"

namespace sparring::cpu_scalar {

struct ScalarBodies {
  template <class Body>
  static void run(const Call& call, const Work& work, const Body& body) {
    if constexpr (!UsesVectors<Body>) OwnBodies::run(call, work, body);
  }
};

template <class Table>
const Table& scalar_runners() {
  static constexpr Table kTable = Table::template of<ScalarBodies>();
  return kTable;
}

}  // namespace sparring::cpu_scalar
