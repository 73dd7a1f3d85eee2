// Shares tasks among the context's threads.
#pragma once

#include <atomic>

#include "core/base/backend.h"
#include "core/base/threads.h"

namespace sparring::SPARRING_BACKEND {

// How many threads are worth waking for `work` simple operations.
inline int threads_for(const Call& call, double work) {
  constexpr double kWorkPerThread = 3e5;
  if (work < 2 * kWorkPerThread) return 1;
  return static_cast<int>(std::min<double>(thread_limit(call.context), work / kWorkPerThread));
}

// Calls run(task, worker) for each task below `tasks`, with worker below `workers`. Results must not depend on which
// worker gets a task, and `run` must not throw.
template <class Run>
void parallel_tasks(const Call& call, int64_t tasks, int workers, const Run& run) {
  const auto run_some = [](const void* closure, int64_t first, int64_t end, int worker) {
    for (int64_t task = first; task < end; ++task) (*static_cast<const Run*>(closure))(task, worker);
  };
  run_tasks(call.context, tasks, workers, {&run, run_some});
}

// Calls run(matrix, row, first column, end column) on pieces of rows that cover the shape.
template <class Run>
void parallel_rows(const Call& call, Shape shape, double work_per_element, const Run& run) {
  constexpr int64_t kPiece = 1 << 14;
  const int64_t pieces = ceil_div(shape.columns, kPiece);
  const int64_t rows_per_task = std::clamp<int64_t>(kPiece / shape.columns / 16, 1, shape.rows);
  const int64_t groups = ceil_div(shape.rows, rows_per_task);
  const int workers = threads_for(call, static_cast<double>(shape.count()) * work_per_element);
  parallel_tasks(call, shape.batch * groups * pieces, workers, [&](int64_t task, int) {
    const int64_t first = task % pieces * kPiece;
    const int64_t top = task / pieces % groups * rows_per_task;
    for (int64_t row = top; row < std::min(top + rows_per_task, shape.rows); ++row) {
      run(task / pieces / groups, row, first, std::min(first + kPiece, shape.columns));
    }
  });
}

}  // namespace sparring::SPARRING_BACKEND
