// The order of a chain's walks.
//
// Two walks go *inward*, from the ends to the middle, where they give the total. For derivatives their messages are
// saved, and they later go on *outward*. A few long sequences are cut into pieces: a scan over the pieces' matrices
// gives each one its true start, and all are then walked side by side.
//
// Packed sequences have no common middle. Their inward walks go from end to end, and no walk goes outward.
#pragma once

#include <functional>

#include "core/chain/schedule_functors.h"

namespace sparring::chains {

template <class T>
class Schedule {
 public:
  enum class Course { both_ways, forward };

  // The scores have sequences, and know their live steps.
  Schedule(const Call& call, const Scores<T>& scores, ValueKind kind, Course course = Course::both_ways);

  // That of the messages that are saved. Packed steps have the forward ones, and then the reversed ones.
  [[nodiscard]] Shape saved_shape() const {
    return {scores_.lines(), (scores_.is_packed ? 2 : 1) * scores_.steps(), scores_.states()};
  }
  // `saved` may be absent. On a forward course it gets the forward messages of all steps.
  void walk_inward(const Cells<T>& saved, const Results& results, const Matrices<uint8_t>& has_path = {});

  // A line's saved row has its messages, room for the scan's vectors, and the number of pieces that those are for.
  [[nodiscard]] static int64_t saved_bytes(int64_t steps, int64_t states, bool is_packed) {
    return ((is_packed ? 4 : 2) * steps * states + steps / 2 + 1) * int64_t{sizeof(T)};
  }
  // Returns the messages in the rows, and writes or reads the scan there. Absent rows give absent messages.
  [[nodiscard]] Cells<T> use_saved(const SavedRows& rows, Use use);

  // For sequences that are not packed. They keep no messages, and last as long as this schedule.
  [[nodiscard]] Walks<T> outward_walks(const Cells<const T>& saved);
  // How many windows `walk_outward` should make, given the fewest that fit in memory.
  [[nodiscard]] int64_t windows_for(int64_t fewest) const;
  // Calls use(window) on windows that cover the steps. After that, it does not read their emissions again.
  void walk_outward(const Cells<const T>& saved, int64_t windows, const std::function<void(const Window<T>&)>& use);

  [[nodiscard]] bool is_parallel_in_time() const { return pieces_ > 1; }

 private:
  [[nodiscard]] Walks<T> inward_walks() const;
  void run(Walks<T> walks) const;
  Held<PieceTree> grow_tree(int64_t leaves, int height) const;
  void walk_packed(const Cells<T>& saved, Totals<T> totals);
  void fold(const Results& results);
  // Returns the vectors of SeedVectors: all of them, which it also keeps as `starts_`, or those at the middle alone.
  // Also sets `offsets_`.
  Held<Cells<double>> scan(bool finds_starts);

  const Call& call_;
  const Scores<T> scores_;
  const ValueKind kind_;
  const Course course_;
  int64_t pieces_ = 1;  // of each half, or of all packed steps
  int64_t middle_;
  Held<Cells<T>> starts_;
  Cells<T> room_for_starts_;
  Held<Matrices<double>> offsets_;  // [0, sequence, half]
};

}  // namespace sparring::chains
