// Makes one source's predecessors a tree.
//
// Each node starts with its best last edge. Along a cycle of length 0, or one that rounding hides, those edges can form
// a loop. The nodes that then do not lead home are attached again, each to one that does, by Prim's method.
//
// A Team is the threads that share one source: `lane()` of `kLanes`; and `sum(int)`, `before_own(bool)` (how many lower
// lanes say true) and `least(value, index)`, each of which also makes the team's writes visible to it.
#pragma once

#include "core/base/matrices.h"

namespace sparring {

template <class T>
struct Paths {
  AnyMatrices a;
  Matrices<const T> lengths;
  Matrices<int64_t> before;
  T sign;  // that makes the best length the least
  // [matrix, tail, 1 + nodes]: how many of its edges are themselves best paths, and their heads. No other edge lies on
  // one.
  Matrices<int> heads{};
};

// Fills one row of `paths.heads`.
template <class Team, class T>
SPARRING_INLINE void list_heads(const Paths<T>& paths, int64_t matrix, int tail) {
  const auto nodes = static_cast<int>(paths.a.rows);
  int* const row = &paths.heads(matrix, tail, 0);
  int count = 0;
  for (int first = 0; first < nodes; first += Team::kLanes) {
    const int head = first + Team::lane();
    const T edge =
        head < nodes && head != tail ? paths.sign * paths.a.template load<T>(matrix, tail, head) : kInfinity<T>;
    const bool is_best = edge < kInfinity<T> && edge <= paths.sign * paths.lengths(matrix, tail, head);
    const int place = count + Team::before_own(is_best);
    if (is_best) row[1 + place] = head;
    count += Team::sum(is_best);
  }
  if (Team::lane() == 0) row[0] = count;
}

template <class T, class Team>
class Rooting {
 public:
  // `lists` has 3 elements for each node, and `slack` one.
  SPARRING_INLINE Rooting(const Paths<T>& paths, int64_t matrix, int source, int* lists, T* slack)
      : paths_(paths),
        matrix_(matrix),
        source_(source),
        nodes_(static_cast<int>(paths.a.rows)),
        state_(lists),
        strays_(lists + nodes_),
        homes_(lists + 2 * int64_t{nodes_}),
        slack_(slack) {}

  SPARRING_INLINE void run() {
    if (!may_loop()) return;
    find_strays();
    const int reached = home_count_ + stray_count_;
    bool tries_all_edges = false;
    for (int next = 0; home_count_ < reached;) {
      if (next < home_count_) {
        attach_to(homes_[next++], tries_all_edges);
      } else if (!attach_nearest()) {
        // With negative edges, rounding can make a needed edge look worse than a way round it.
        if (tries_all_edges) return;
        tries_all_edges = true, next = 0;
      }
    }
  }

 private:
  // The state of a node that leads home, or that no path reaches.
  static constexpr int kSettled = -1;

  [[nodiscard]] SPARRING_INLINE T length(int64_t node) const {
    return paths_.sign * paths_.lengths(matrix_, source_, node);
  }
  [[nodiscard]] SPARRING_INLINE int64_t& before(int node) const { return paths_.before(matrix_, source_, node); }
  [[nodiscard]] SPARRING_INLINE bool is_reached(int node) const { return length(node) < kInfinity<T>; }

  // Also clears the predecessors that must not be.
  SPARRING_INLINE bool may_loop() {
    bool found = false;
    for (int node = Team::lane(); node < nodes_; node += Team::kLanes) {
      const int64_t parent = before(node);
      if (node == source_ || !is_reached(node)) {
        before(node) = -1;
      } else {
        found |= parent < 0 || (parent != source_ && !(length(parent) < length(node)));
      }
    }
    return Team::sum(found) > 0;
  }

  // Each round at least doubles how far up a node's state points.
  SPARRING_INLINE void find_strays() {
    for (int node = Team::lane(); node < nodes_; node += Team::kLanes) {
      state_[node] = before(node) < 0 ? node : static_cast<int>(before(node));
    }
    for (int reach = 1, moved = Team::sum(1); reach < nodes_ && moved > 0; reach *= 2, moved = Team::sum(moved)) {
      moved = 0;
      for (int node = Team::lane(); node < nodes_; node += Team::kLanes) {
        const int up = state_[state_[node]];
        moved |= up != state_[node];
        state_[node] = up;
      }
    }
    for (int first = 0; first < nodes_; first += Team::kLanes) {
      const int node = first + Team::lane();
      const bool is_home = node < nodes_ && state_[node] == source_;
      const bool strays = node < nodes_ && !is_home && is_reached(node);
      if (strays) {
        slack_[node] = kInfinity<T>, before(node) = -1;
      } else if (node < nodes_) {
        state_[node] = kSettled;
      }
      append(strays_, stray_count_, node, strays);
      append(homes_, home_count_, node, is_home);
    }
  }

  SPARRING_INLINE static void append(int* list, int& count, int node, bool is_wanted) {
    const int place = count + Team::before_own(is_wanted);
    if (is_wanted) list[place] = node;
    count += Team::sum(is_wanted);
  }

  // Brings home the strays that this node's edges reach at no extra length.
  SPARRING_INLINE void attach_to(int parent, bool tries_all_edges) {
    const int* const listed = &paths_.heads(matrix_, parent, 0);
    const bool tries_strays = tries_all_edges || stray_count_ <= listed[0];
    const int* const nodes = tries_strays ? strays_ : listed + 1;
    const int count = tries_strays ? stray_count_ : listed[0];
    for (int first = 0; first < count; first += Team::kLanes) {
      const int node = first + Team::lane() < count ? nodes[first + Team::lane()] : parent;
      bool is_attached = false;
      if (state_[node] != kSettled) {
        const T slack =
            (length(parent) + paths_.sign * paths_.a.template load<T>(matrix_, parent, node)) - length(node);
        if (slack < slack_[node]) slack_[node] = slack, before(node) = parent;
        is_attached = slack <= 0;
        if (is_attached) state_[node] = kSettled;
      }
      append(homes_, home_count_, node, is_attached);
    }
  }

  // For when rounding leaves no edge without slack.
  SPARRING_INLINE bool attach_nearest() {
    T least = kInfinity<T>;
    int nearest = nodes_;
    for (int slot = Team::lane(); slot < stray_count_; slot += Team::kLanes) {
      const int node = strays_[slot];
      if (state_[node] != kSettled && slack_[node] < least) least = slack_[node], nearest = node;
    }
    nearest = Team::least(least, nearest);
    const bool takes_it = nearest < nodes_ && Team::lane() == 0;
    if (takes_it) state_[nearest] = kSettled;
    append(homes_, home_count_, nearest, takes_it);
    return nearest < nodes_;
  }

  const Paths<T>& paths_;
  int64_t matrix_;
  int source_, nodes_;
  int *state_, *strays_, *homes_;
  T* slack_;
  int stray_count_ = 0, home_count_ = 0;
};

}  // namespace sparring
