// The CPU's schedule over a chart. A thread has an item, and a vector has cells of one width side by side.
#include "core/base/entry_points.h"
#include "core/trees/problems.h"
#include "cpu/base/teams.h"

namespace sparring::SPARRING_BACKEND {
namespace {

using namespace trees;

// All widths of this many starts are done before any of the next, so that what they read stays in the cache.
constexpr int kStrip = 64;

// A whole vector, whose lanes beyond the cells of one width hold anything.
struct Overrun {
  int64_t index;

  template <class T>
  SPARRING_INLINE Vec<T> load(const T* row, int64_t /*stride*/, T /*padding*/) const {
    return SPARRING_BACKEND::load(row + index);
  }
  template <class T>
  SPARRING_INLINE void store(T* row, int64_t /*stride*/, Vec<T> values) const {
    SPARRING_BACKEND::store(row + index, values);
  }
};

// The cells of a rule's terms, from the narrowest left one on.
struct Splits {
  Overrun left, right;
  int64_t left_step, right_step;
  int count;

  template <class T>
  Splits(const Chart<T>& chart, const Rule& rule, int i, int width)
      : left{chart.index(i, i + rule.narrowest())},
        right{chart.index(i + 1, i + width)},
        left_step(chart.positions - rule.narrowest()),
        right_step(chart.positions - width + 1),
        count(width - rule.narrowest()) {}

  void advance() { left.index += left_step--, right.index -= right_step++, --count; }
};

template <class Grammar, class Value>
class Item {
  using T = typename Value::T;
  using V = typename Value::V;
  using Flow = typename Value::Linear;
  static constexpr int kParts = parts_of(Value::kKind);

 public:
  Item(const Parse& parse, int64_t item) : parse_(parse), item_(item), chart_(parse.chart<T>(item)) {}

  void inside() const {
    const int positions = chart_.positions;
    if (positions == 0) return parse_.report_no_parts(item_);
    for (int first = (positions - 1) / kStrip * kStrip; first >= 0; first -= kStrip) {
      for (int width = 0; first + width < positions; ++width)
        across(first, width, [&](int i, Lanes place) { fill(i, width, place); });
    }
    const auto top = top_of<Grammar, Value>(chart_);
    parse_.report(item_, top.log(), mean_of(top));
  }

  // Each cell pushes its flow to its terms. `memory` has room for the flows of all symbols.
  void outside(T* memory) const {
    const int positions = chart_.positions;
    const double factor = positions == 0 ? 0 : parse_.factor(item_, top_of<Grammar, Value>(chart_).log());
    if (factor == 0) return;
    const Chart<T> flows{memory, positions};
    std::fill_n(memory, cells_for(positions) * Grammar::kSymbols * (kParts - 1) + kSlack, T{});
    flows.template entry<kParts - 1>(Grammar::kTop).data[flows.index(0, positions - 1)] = 1;
    for (int first = 0; first < positions; first += kStrip) {
      for (int width = positions - 1 - first; width >= 0; --width)
        across(first, width, [&](int i, Lanes place) { drain(i, width, place, flows, static_cast<T>(factor)); });
    }
  }

 private:
  template <class Visit>
  void across(int first, int width, const Visit& visit) const {
    const int end = at_most(first + kStrip, chart_.positions - width);
    for (int i = first; i < end; i += kLanes<T>) visit(i, Lanes{chart_.index(i, i + width), lanes_at<T>(i, end)});
  }

  [[nodiscard]] CellRow<T> entry(int number) const { return chart_.template entry<kParts>(number); }
  [[nodiscard]] Part part(int symbol, int i, int width) const {
    return parse_.part<Grammar>(symbol, i, i + width, chart_.positions);
  }
  [[nodiscard]] SPARRING_INLINE Value term(const Rule& rule, const Splits& at) const {
    return entry(rule.left).template load<Value>(at.left) * entry(rule.right).template load<Value>(at.right);
  }
  [[nodiscard]] SPARRING_INLINE V gather(const AnyMatrices& entries, int symbol, int i, int width, int count) const {
    T lanes[kLanes<T>] = {};
    for (int lane = 0; lane < count; ++lane)
      lanes[lane] = Parse::score<T>(entries, item_, part(symbol, i + lane, width));
    return load(lanes);
  }

  void fill(int i, int width, Lanes place) const {
    Cell<Grammar, Value> cell;
    SPARRING_UNROLL
    for (int symbol = 0; symbol < Grammar::kSymbols; ++symbol) {
      cell.symbols[symbol] =
          Value::of(gather(parse_.scores, symbol, i, width, place.count),
                    Value::kKind == ValueKind::tangent ? gather(parse_.tangents, symbol, i, width, place.count) : V{});
    }
    for (int rule = 0; rule < Grammar::kRules; ++rule)
      cell.totals[rule] = width == 0 ? only_term(Value::one()) : sum(Grammar::rule(rule), i, width);
    cell.finish();
    for (int symbol = 0; symbol < Grammar::kSymbols; ++symbol) entry(symbol).store(place, cell.symbols[symbol]);
    if constexpr (Value::kKind == ValueKind::sum || Value::kKind == ValueKind::tangent) {
      for (int rule = 0; rule < Grammar::kRules && parse_.keeps_totals; ++rule)
        entry(Grammar::kSymbols + rule).store(place, cell.totals[rule]);
    }
  }

  [[nodiscard]] Total<Value> sum(const Rule& rule, int i, int width) const {
    Splits at(chart_, rule, i, width);
    const auto next = [&] __attribute__((always_inline)) {
      const Value value = term(rule, at);
      at.advance();
      return value;
    };
    Total<Value> total = no_terms<Value>();
    while (at.count >= 4) add_terms(total, {next(), next(), next(), next()});
    while (at.count > 0) add_terms(total, {next()});
    return total;
  }

  void drain(int i, int width, Lanes place, const Chart<T>& all_flows, T factor) const {
    const auto flows_of = [&](int symbol) { return all_flows.template entry<kParts - 1>(symbol); };
    const Overrun whole{place.index};
    Cell<Grammar, Value> cell;
    Flow flows[Grammar::kSymbols];
    Outlet<Value> outlets[Grammar::kRules];
    for (int symbol = 0; symbol < Grammar::kSymbols; ++symbol) {
      cell.symbols[symbol] = entry(symbol).template load<Value>(whole);
      flows[symbol] = flows_of(symbol).template load<Flow>(whole);
    }
    for (int rule = 0; rule < Grammar::kRules; ++rule)
      outlets[rule] = Outlet<Value>::of(entry(Grammar::kSymbols + rule).template load<Total<Value>>(whole));
    cell.drain(flows, outlets);

    SPARRING_UNROLL
    for (int symbol = 0; symbol < Grammar::kSymbols; ++symbol) {
      const V gradient = last_part_of(flows[symbol]) * factor;
      for (int lane = 0; lane < place.count; ++lane) {
        const Part own = part(symbol, i + lane, width);
        if (own.kind == Part::scored) write(parse_.gradient, item_, own.row, own.column, gradient[lane]);
      }
    }
    const Ints<T> is_cell = first_lanes<T>(place.count);
    for (int index = 0; index < Grammar::kRules; ++index) {
      const Rule rule = Grammar::rule(index);
      const Outlet<Value> outlet = outlets[index];
      const CellRow<T> lefts = flows_of(rule.left), rights = flows_of(rule.right);
      for (Splits at(chart_, rule, i, width); at.count > 0; at.advance()) {
        const Flow flow = either<V>(is_cell, outlet.flow_to(term(rule, at)), Flow{});
        lefts.store(at.left, lefts.template load<Flow>(at.left) + flow);
        rights.store(at.right, rights.template load<Flow>(at.right) + flow);
      }
    }
  }

  const Parse& parse_;
  const int64_t item_;
  const Chart<T> chart_;
};

template <bool IsOutside>
void run_pass(const Call& call, const Parse& parse) {
  call.note(IsOutside ? "outside" : "inside");
  const double positions = parse.most_positions();
  const double work = static_cast<double>(parse.items()) * positions * positions * (positions + 100);
  const int workers = static_cast<int>(at_most<int64_t>(threads_for(call, work), parse.items()));
  with_grammar(parse.tree_kind, [&]<class Grammar>(Grammar) {
    with_types_of<VectorMath, IsOutside>(parse, [&]<class Value>(const Value&) {
      using T = typename Value::T;
      const int64_t flows = cells_for(parse.most_positions()) * Grammar::kSymbols * (parts_of(Value::kKind) - 1);
      const auto memory = IsOutside ? call.scratch<T>({1, workers, flows + kSlack}) : Held<Matrices<T>>();
      parallel_tasks(call, parse.items(), workers, [&](int64_t index, [[maybe_unused]] int worker) {
        const FlushSubnormals flush;
        const Item<Grammar, Value> item(parse, index);
        if constexpr (IsOutside) {
          item.outside(&memory(0, worker, 0));
        } else {
          item.inside();
        }
      });
    });
  });
}

}  // namespace

template <>
const TreeKernels& kernel_table() {
  static constexpr TreeKernels kKernels{run_pass<false>, run_pass<true>, decltype(TreeKernels::run)::of<Bodies>()};
  return kKernels;
}

}  // namespace sparring::SPARRING_BACKEND
