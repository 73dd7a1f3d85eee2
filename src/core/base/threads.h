// The context's threads, or the default ones.
#pragma once

#include "sparring/context.h"

namespace sparring {

int thread_limit(const Context& context);

// Runs some tasks on one worker. Unlike a std::function, it costs nothing to compile for each kernel.
struct TaskRunner {
  const void* closure;
  void (*run)(const void* closure, int64_t first, int64_t end, int worker);
};

// Hands bundles of the tasks to whichever worker is free.
void run_tasks(const Context& context, int64_t tasks, int workers, TaskRunner runner);

// Runs work(0) ... work(count - 1), at once if it can.
void run_workers(const Context& context, int count, const std::function<void(int)>& work);

}  // namespace sparring
