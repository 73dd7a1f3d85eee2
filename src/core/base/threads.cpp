#include "core/base/threads.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace sparring {
namespace {

// Threads start when a call first needs them, and sleep between calls. A caller works too, and takes whatever the
// helpers have not, so calls from several threads never wait for each other.
class ThreadPool {
 public:
  // Never destroyed, so that it serves other objects' destructors at exit. A forked child has no threads, and may have
  // a held lock, so it gets a new pool.
  static ThreadPool& shared() {
    static ThreadPool* pool = [] {
      pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });  // NOLINT(bugprone-unhandled-exception-at-new)
      return new ThreadPool;
    }();
    return *pool;
  }

  void run(int count, const std::function<void(int)>& work) {
    Region region{work, count, 0, count};
    std::unique_lock lock(mutex_);
    for (; helpers_ < count - 1; ++helpers_) std::thread([this] { help(); }).detach();
    open_.push_back(&region);
    for (int helper = 1; helper < count; ++helper) has_work_.notify_one();
    while (region.next < count) run_next(region, lock);
    has_finished_.wait(lock, [&] { return region.unfinished == 0; });
  }

 private:
  struct Region {
    const std::function<void(int)>& work;
    int count, next, unfinished;
  };

  void run_next(Region& region, std::unique_lock<std::mutex>& lock) {
    const int index = region.next++;
    if (region.next == region.count) std::erase(open_, &region);
    lock.unlock();
    region.work(index);
    lock.lock();
    if (--region.unfinished == 0) has_finished_.notify_all();
  }

  [[noreturn]] void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      has_work_.wait(lock, [&] { return !open_.empty(); });
      run_next(*open_.front(), lock);
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_, has_finished_;
  std::vector<Region*> open_;  // those with work that nobody has taken
  int helpers_ = 0;
};

}  // namespace

int thread_limit(const Context& context) {
  static const int processors = std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  return context.threads > 0 ? context.threads : processors;
}

void run_tasks(const Context& context, int64_t tasks, int workers, TaskRunner runner) {
  if (std::min<int64_t>(workers, tasks) <= 1) return runner.run(runner.closure, 0, tasks, 0);
  const int64_t bundle = std::max<int64_t>(1, tasks / (16 * int64_t{workers}));
  std::atomic<int64_t> next = 0;
  run_workers(context, static_cast<int>(std::min<int64_t>(workers, tasks)), [&](int worker) {
    for (int64_t first = next.fetch_add(bundle); first < tasks; first = next.fetch_add(bundle))
      runner.run(runner.closure, first, std::min(first + bundle, tasks), worker);
  });
}

void run_workers(const Context& context, int count, const std::function<void(int)>& work) {
  if (count <= 1) return work(0);
  context.parallel_for ? context.parallel_for(count, work) : ThreadPool::shared().run(count, work);
}

}  // namespace sparring
