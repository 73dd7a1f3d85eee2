#include "sparring/chain.h"
#include "sparring/crf.h"

#include <gtest/gtest.h>

#include "cuda/chain/plan.h"
#include "support.h"

namespace sparring::test {
namespace {

constexpr int64_t kSequences = 5, kSteps = 3, kStates = 19;

struct Path {
  std::array<int64_t, kSteps> states;
  double score;
};

// Slot lower + j - i of a band holds the step from i to j.
int64_t slot_of(const std::optional<Band>& band, int64_t from, int64_t to) {
  return band ? band->lower + to - from : to;
}

std::vector<Path> every_path(const Array<float>& emissions, const Array<float>& transitions,
                             const std::optional<Band>& band, int64_t sequence) {
  std::vector<Path> paths;
  for (int64_t n = 0; n < kStates * kStates * kStates; ++n) {
    Path path{{n % kStates, n / kStates % kStates, n / kStates / kStates}, 0};
    for (int64_t step = 0; step < kSteps; ++step) {
      path.score += emissions(sequence, step, path.states[step]);
      if (step == 0) continue;
      const int64_t slot = slot_of(band, path.states[step - 1], path.states[step]);
      path.score += slot >= 0 && slot < transitions.columns ? transitions(0, path.states[step - 1], slot) : -INFINITY;
    }
    if (path.score > -INFINITY) paths.push_back(path);
  }
  return paths;
}

TEST(Chain, EveryCallAgreesWithEveryPath) {
  for (const std::optional<Band> band : {std::optional<Band>(), std::optional(Band{1, 2})}) {
    const int64_t width = band ? 4 : kStates;
    const auto emissions = normal(kSequences, kSteps, kStates, 2), transitions = normal(1, kStates, width, 2);
    const Chain chain{emissions.view(), Operand(transitions.view({kStates, width}), band)};
    const Array<float> total(1, 1, kSequences), best(1, 1, kSequences), edges(1, kStates, width);
    const Array<int64_t> path(1, kSequences, kSteps), drawn(kSequences, 1, kSteps), seeds(1, 1, kSequences);
    const Array<uint8_t> saved(1, kSequences, saved_size(chain));
    log_partition({}, chain, total.view({kSequences}), saved.matrix());
    marginals({}, chain, saved.matrix(), {}, {.transitions = edges.view({kStates, width})});
    viterbi({}, chain, best.view({kSequences}), path.view({kSequences, kSteps}));
    sample_derivations({}, chain, seeds.view({kSequences}), drawn.view());

    std::vector<double> counts(edges.values.size());
    for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
      const std::vector<Path> paths = every_path(emissions, transitions, band, sequence);
      double sum = 0;
      for (const Path& each : paths) sum += std::exp(each.score);
      for (const auto& [states, score] : paths) {
        for (int step = 1; step < kSteps; ++step)
          counts[states[step - 1] * width + slot_of(band, states[step - 1], states[step])] += std::exp(score) / sum;
      }
      const Path& winner = *std::ranges::max_element(paths, {}, &Path::score);
      const auto is = [&](const Path& each, const Array<int64_t>& found) {
        return std::equal(each.states.begin(), each.states.end(), &found.values[sequence * kSteps]);
      };
      EXPECT_NEAR(total(0, 0, sequence), std::log(sum), 5e-5);
      EXPECT_NEAR(best(0, 0, sequence), winner.score, 5e-6);
      EXPECT_TRUE(is(winner, path));
      EXPECT_TRUE(std::ranges::any_of(paths, [&](const Path& each) { return is(each, drawn); }));
    }
    for (size_t n = 0; n < counts.size(); ++n) ASSERT_NEAR(edges.values[n], counts[n], 2e-5);
  }
}

TEST(Chain, TheQueriesAgreeWithEveryPath) {
  constexpr int64_t kBest = 4;
  const auto emissions = normal(kSequences, kSteps, kStates, 2), transitions = normal(1, kStates, kStates, 2);
  const View matrix = transitions.view({kStates, kStates});
  const Chain chain{emissions.view(), matrix};
  const Array<float> entropies(1, 1, kSequences), slopes(1, 1, kSequences), best(1, kSequences, kBest),
      rescored(1, kSequences, kBest), filtered(kSequences, kSteps, kStates), changes(kSequences, kSteps, kStates),
      likelihoods(1, 1, kSequences);
  const Array<int64_t> paths(kSequences, kBest, kSteps);
  Array<float> ends(1, 1, kStates);
  std::ranges::fill(ends.values, 0);
  entropy({}, chain, entropies.view({kSequences}));
  hessian_product({}, chain, {chain.emissions, matrix}, {}, {changes.view()}, slopes.view({kSequences}));
  top_paths({}, chain, best.view({kSequences, kBest}), paths.view());
  derivation_scores({}, chain, paths.view(), rescored.view({kSequences, kBest}));
  filter({}, chain, filtered.view());
  const View tags(paths.values.data(), DType::int64, std::array{kSequences, kSteps},
                  std::array{kBest * kSteps, int64_t{1}});
  crf_likelihood({}, {chain.emissions, matrix, ends.view({kStates}), ends.view({kStates})}, tags, Reduction::none,
                 likelihoods.view({kSequences}));

  for (int64_t sequence = 0; sequence < kSequences; ++sequence) {
    std::vector<Path> every = every_path(emissions, transitions, {}, sequence);
    std::ranges::sort(every, std::greater{}, &Path::score);
    double sum = 0, mean = 0, last_share = 0, covariance = 0;
    for (const Path& each : every) sum += std::exp(each.score), mean += std::exp(each.score) * each.score;
    mean /= sum;
    for (const auto& [states, score] : every) {
      if (states.back() == 0) last_share += std::exp(score) / sum, covariance += std::exp(score) / sum * (score - mean);
    }
    EXPECT_NEAR(entropies(0, 0, sequence), std::log(sum) - mean, 1e-5);
    EXPECT_NEAR(slopes(0, 0, sequence), mean, 1e-5);
    EXPECT_NEAR(changes(sequence, kSteps - 1, 0), covariance, 1e-5);
    EXPECT_NEAR(filtered(sequence, kSteps - 1, 0), std::log(last_share), 1e-5);
    EXPECT_NEAR(likelihoods(0, 0, sequence), every[0].score - std::log(sum), 1e-5);
    for (int rank = 0; rank < kBest; ++rank) {
      EXPECT_NEAR(best(0, sequence, rank), every[rank].score, 5e-6);
      EXPECT_NEAR(rescored(0, sequence, rank), every[rank].score, 5e-6);
    }
  }
}

// With enough threads, it runs parallel in time.
TEST(Chain, ALongChainDoesNotDependOnItsSchedule) {
  constexpr int64_t kLength = 2111, kFew = 3;
  const auto emissions = normal(1, kLength, kFew, 2), transitions = normal(1, kFew, kFew, 2);
  const Chain chain{emissions.view(), transitions.view({kFew, kFew})};
  const auto results = [&](int threads) {
    Context context;
    context.threads = threads;
    const Array<float> visits(1, kLength, kFew), carried(1, kLength, kFew), score(1, 1, 1);
    const Array<int64_t> path(1, 1, kLength);
    marginals(context, chain, {}, {}, {visits.view()});
    filter_backward(context, chain, emissions.view(), {carried.view()});
    viterbi(context, chain, score.view({1}), path.view({1, kLength}));
    return std::tuple(visits, carried, path);
  };
  const auto [visits, carried, path] = results(1);
  const auto [other_visits, other_carried, other_path] = results(16);
  for (size_t n = 0; n < visits.values.size(); ++n) {
    ASSERT_NEAR(visits.values[n], other_visits.values[n], 1e-5);
    ASSERT_NEAR(carried.values[n], other_carried.values[n], 1e-4);
  }
  EXPECT_EQ(path.values, other_path.values);
}

TEST(Chain, BadShapesThrow) {
  const auto emissions = normal(2, 4, 3), transitions = normal(4, 3, 3);
  const Array<float> total(1, 1, 2);
  for (const View& bad : {transitions.view(), transitions.view({1, 4, 3, 3}), transitions.view({3, 4})}) {
    EXPECT_THROW(log_partition({}, Chain{emissions.view(), bad}, total.view({2})), std::invalid_argument);
  }
  EXPECT_TRUE(std::isnan(total(0, 0, 0)));
}

TEST(Chain, TheGpuPlanKeepsTransitionsOnChipWhereItCan) {
  using namespace cuda::chain;
  const auto plan = [](int64_t states, int64_t depth, bool varies, int most_blocks) {
    return choose_plan({states, depth, depth < states, varies, ValueKind::sum, 4, 2, false, false, most_blocks});
  };
  EXPECT_EQ(plan(31, 31, false, 1).method, Method::warp);
  EXPECT_EQ(plan(191, 191, false, 1).method, Method::factored);
  EXPECT_EQ(plan(509, 509, false, 1).method, Method::grid);
  EXPECT_EQ(plan(509, 509, false, 8).blocks, 8);
  EXPECT_EQ(plan(63, 63, true, 1).method, Method::streamed);
  EXPECT_EQ(plan(4093, 9, false, 8).method, Method::terms);
  EXPECT_EQ(plan(2047, 2047, false, 8).method, Method::grid);
}

TEST(Chain, AFewWalksThroughManyArcsGetClusters) {
  const auto blocks = [](int64_t states, int64_t arcs, int64_t walks, bool has_clusters = true) {
    return cuda::chain::blocks_for_each_walk({states, arcs, walks, 4, false, 227 << 10, 132, has_clusters});
  };
  EXPECT_EQ(blocks(2900, 47'000, 61), 2);
  EXPECT_EQ(blocks(400, 76'000, 2), 4);
  EXPECT_EQ(blocks(2900, 47'000, 61, false), 1);
  EXPECT_EQ(blocks(2900, 47'000, 70), 1);
  EXPECT_EQ(blocks(6000, 10'000, 1), 1);
  EXPECT_EQ(blocks(40'000, 90'000, 1), 0);
}

TEST(Chain, OnlyManyWalksInWarpsMakeTheirOwnGradients) {
  using namespace cuda::chain;
  const auto fuses = [](int64_t states, int64_t walks) {
    return gradients_keep_up(choose_plan({states, states, false, false, ValueKind::sum, 4}), walks, 132);
  };
  EXPECT_TRUE(fuses(19, 800));
  EXPECT_TRUE(fuses(3, 6000));
  EXPECT_FALSE(fuses(19, 100));
  EXPECT_FALSE(fuses(3, 800));
  EXPECT_FALSE(fuses(33, 6000));
}

TEST(Chain, TheGpuCutsAFewLongSequencesIntoPieces) {
  const auto pieces = [](int64_t sequences, int64_t steps, int64_t states) {
    const cuda::chain::Problem problem{states, states, false, false, ValueKind::sum, 4};
    return cuda::chain::choose_pieces(problem, sequences, steps, steps / 2, steps / 512);
  };
  EXPECT_GT(pieces(1, 90'000, 61), 1);
  EXPECT_GT(pieces(3, 17'000, 29), 1);
  EXPECT_EQ(pieces(300, 17'000, 29), 1);
  EXPECT_EQ(pieces(1, 300, 5), 1);
}

}  // namespace
}  // namespace sparring::test
