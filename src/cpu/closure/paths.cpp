// Predecessors, from a finished closure.
#include <numeric>
#include <vector>

#include "cpu/base/nest.h"
#include "cpu/closure/kernels.h"

namespace sparring::SPARRING_BACKEND::closure {
namespace {

// The edges into each node, loops aside, in the order of their tails. Lengths are signed so that the least is best.
template <class T>
struct Incoming {
  struct Edge {
    int tail;
    T length;
  };
  std::vector<int64_t> starts;
  std::vector<Edge> edges;

  // Stays empty if there are more than `most` edges.
  Incoming(const Paths<T>& paths, int64_t matrix, size_t most) {
    const auto nodes = static_cast<int>(paths.a.rows);
    std::vector<Edge> by_tail;
    std::vector<int> heads;
    for (int tail = 0; tail < nodes; ++tail) {
      for (int head = 0; head < nodes; ++head) {
        const T length = paths.sign * paths.a.template load<T>(matrix, tail, head);
        if (length < kInfinity<T> && head != tail) by_tail.push_back({tail, length}), heads.push_back(head);
      }
      if (heads.size() > most) return;
    }
    starts.resize(nodes + 2);
    for (const int head : heads) ++starts[head + 2];
    std::partial_sum(starts.begin(), starts.end(), starts.begin());
    edges.resize(heads.size());
    for (size_t n = 0; n < heads.size(); ++n) edges[starts[heads[n] + 1]++] = by_tail[n];
  }
};

// Lanes are sources, so each edge costs a few instructions for kVectors vectors of them.
constexpr int kVectors = 2;

template <class T>
void choose_last_edges(const Paths<T>& paths, const Incoming<T>& incoming, int64_t matrix, int64_t first, T* lengths) {
  constexpr int kSources = kVectors * kLanes<T>;
  const int64_t nodes = paths.a.rows, sources = std::min<int64_t>(kSources, nodes - first);
  if (sources < kSources) std::fill_n(lengths, nodes * kSources, T{0});
  for_each_vector<T>(paths.lengths.block(matrix, first, 0, sources, nodes).transposed(), 0,
                     [&](Vec<T> values, int64_t node, int64_t source) {
                       store(lengths + node * kSources + source, values * paths.sign);
                     });
  const Matrices<int64_t> before = paths.before.block(matrix, first, 0, sources, nodes);
  for (int64_t node = 0; node < nodes; ++node) {
    Vec<T> best[kVectors];
    Ints<T> tails[kVectors];
    for (int n = 0; n < kVectors; ++n) best[n] = splat(kInfinity<T>), tails[n] = Ints<T>{} - 1;
    for (int64_t index = incoming.starts[node]; index < incoming.starts[node + 1]; ++index) {
      const auto [tail, length] = incoming.edges[index];
      for (int n = 0; n < kVectors; ++n) {
        const Vec<T> total = load(lengths + int64_t{tail} * kSources + n * kLanes<T>) + length;
        tails[n] = total < best[n] ? Ints<T>{} + tail : tails[n];
        best[n] = at_most(total, best[n]);
      }
    }
    Int<T> chosen[kSources];
    memcpy(chosen, tails, sizeof chosen);
    for (int64_t source = 0; source < sources; ++source) before(0, source, node) = chosen[source];
  }
}

struct OneThread {
  static constexpr int kLanes = 1;

  static int lane() { return 0; }
  static int sum(int own) { return own; }
  static int before_own(bool /*own*/) { return 0; }
  template <class T>
  static int least(T /*value*/, int index) {
    return index;
  }
};

}  // namespace

template <class T>
bool last_edges(const Call& call, const Paths<T>& paths) {
  constexpr int64_t kSources = kVectors * kLanes<T>, kFewestNodes = 256;
  const int64_t nodes = paths.a.rows;
  if (nodes < kFewestNodes) return false;
  const int workers = threads_for(call, 16 * static_cast<double>(nodes * nodes));
  const auto lengths = call.scratch<T>({std::min(int64_t{workers}, ceil_div(nodes, kSources)), nodes, kSources});
  for (int64_t matrix = 0; matrix < paths.a.batch; ++matrix) {
    const Incoming<T> incoming(paths, matrix, nodes * nodes / 8);
    if (incoming.starts.empty()) return false;
    parallel_tasks(call, ceil_div(nodes, kSources), workers, [&](int64_t task, int worker) {
      choose_last_edges(paths, incoming, matrix, task * kSources, &lengths(worker, 0, 0));
    });
  }
  call.note("lists of edges");
  return true;
}

template <class T>
void root_paths(const Call& call, const Paths<T>& paths) {
  const int64_t nodes = paths.a.rows;
  const int workers = threads_for(call, 16 * static_cast<double>(paths.a.count()));
  const auto lists = call.scratch<int>({workers, 3, nodes});
  const auto slack = call.scratch<T>({workers, 1, nodes});
  parallel_tasks(call, paths.a.batch * nodes, workers, [&](int64_t task, int /*worker*/) {
    list_heads<OneThread>(Paths<T>(paths), task / nodes, static_cast<int>(task % nodes));
  });
  parallel_tasks(call, paths.a.batch * nodes, workers, [&](int64_t task, int worker) {
    const Paths<T> own = paths;
    Rooting<T, OneThread>(own, task / nodes, static_cast<int>(task % nodes), &lists(worker, 0, 0), &slack(worker, 0, 0))
        .run();
  });
}

template bool last_edges(const Call&, const Paths<float>&);
template bool last_edges(const Call&, const Paths<double>&);
template void root_paths(const Call&, const Paths<float>&);
template void root_paths(const Call&, const Paths<double>&);

}  // namespace sparring::SPARRING_BACKEND::closure
