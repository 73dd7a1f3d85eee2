#include "sparring/blocks.h"

#include <gtest/gtest.h>

#include "cuda/blocks/plan.h"
#include "support.h"

namespace sparring::test {
namespace {

constexpr int64_t kBlocks = 3, kSlots = 2, kIn = 37, kOut = 21;

Array<int64_t> some_indices(int64_t examples, int seed) {
  Array<int64_t> indices(1, examples, kSlots);
  std::mt19937 engine(seed);
  for (int64_t& index : indices.values) index = static_cast<int64_t>(engine() % (kBlocks + 1)) - 1;
  return indices;
}

// The first size streams each block, and the second has groups that are cut into segments.
TEST(Blocks, ResultsAndGradientsFollowTheDefinition) {
  for (const int64_t examples : {2, 1500}) {
    const auto x = normal(examples, kSlots, kIn), weight = normal(kBlocks * kBlocks, kOut, kIn);
    const auto scale = normal(1, examples, kSlots), grad = normal(examples, kSlots, kOut);
    const auto in = some_indices(examples, 1), out = some_indices(examples, 2);
    const BlockLayer layer{weight.view({kBlocks, kBlocks, kOut, kIn}),
                           {},
                           {in.view({examples, kSlots}), scale.view({examples, kSlots})},
                           {out.view({examples, kSlots})}};
    // Slots first, so that the result's rows do not merge.
    const Array<float> y(kSlots, examples, kOut), to_x(examples, kSlots, kIn), to_weight(kBlocks * kBlocks, kOut, kIn);
    block_linear({}, x.view(), layer,
                 {y.values.data(), DType::float32, std::array{examples, kSlots, kOut},
                  std::array<int64_t, 3>{kOut, examples * kOut, 1}});
    block_linear_backward({}, x.view(), layer, {}, grad.view(),
                          {to_x.view(), to_weight.view({kBlocks, kBlocks, kOut, kIn})});

    std::vector<double> want_y(y.values.size()), want_x(x.values.size()), want_weight(weight.values.size());
    for (int64_t triple = 0; triple < examples * kSlots * kSlots; ++triple) {
      const int64_t example = triple / kSlots / kSlots, m = triple / kSlots % kSlots, l = triple % kSlots;
      if (in(0, example, l) < 0 || out(0, example, m) < 0) continue;
      const int64_t block = out(0, example, m) * kBlocks + in(0, example, l);
      const double factor = scale(0, example, l);
      for (int64_t n = 0; n < kOut * kIn; ++n) {
        const int64_t row = n / kIn, column = n % kIn;
        want_y[(m * examples + example) * kOut + row] += factor * weight(block, row, column) * x(example, l, column);
        want_x[(example * kSlots + l) * kIn + column] += factor * weight(block, row, column) * grad(example, m, row);
        want_weight[block * kOut * kIn + n] += factor * grad(example, m, row) * x(example, l, column);
      }
    }
    for (const auto& [got, want] : {std::pair{&y, &want_y}, {&to_x, &want_x}, {&to_weight, &want_weight}}) {
      for (size_t n = 0; n < want->size(); ++n) ASSERT_NEAR(got->values[n], (*want)[n], tolerance((*want)[n]));
    }
  }
}

// It comes with x's gradient, or else from a second forward pass.
TEST(Blocks, TheOutputScalesGradientNeedsNoPreActivation) {
  constexpr int64_t kExamples = 7;
  const auto x = normal(kExamples, 1, kIn), weight = normal(kBlocks, kOut, kIn);
  const auto scale = normal(1, kExamples, kSlots), grad = normal(kExamples, kSlots, kOut);
  const auto chosen = some_indices(kExamples, 1);
  const BlockLayer layer{.weight = weight.view({kBlocks, 1, kOut, kIn}),
                         .out = {chosen.view({kExamples, kSlots}), scale.view({kExamples, kSlots})}};
  for (const bool with_x : {true, false}) {
    const Array<float> to_x(kExamples, 1, kIn), to_scale(1, kExamples, kSlots);
    block_linear_backward(
        {}, x.view(), layer, {}, grad.view(),
        {.x = with_x ? std::optional(to_x.view()) : std::nullopt, .out_scale = to_scale.view({kExamples, kSlots})});
    for (int64_t pair = 0; pair < kExamples * kSlots; ++pair) {
      const int64_t example = pair / kSlots, slot = pair % kSlots, block = chosen(0, example, slot);
      double want = 0;
      for (int64_t n = 0; block >= 0 && n < kOut * kIn; ++n)
        want += double{grad(example, slot, n / kIn)} * weight(block, n / kIn, n % kIn) * x(example, 0, n % kIn);
      ASSERT_NEAR(to_scale(0, example, slot), want, tolerance(want));
    }
  }
}

TEST(Blocks, ABadIndexThrowsBeforeAnythingIsWritten) {
  const auto x = normal(1, 1, kIn), weight = normal(kBlocks, kOut, kIn);
  const int64_t indices[] = {0, kBlocks};
  const Array<float> y(1, 2, kOut);
  const BlockLayer layer{.weight = weight.view({kBlocks, 1, kOut, kIn}), .out = {View(indices, DType::int64, {1, 2})}};
  EXPECT_THROW(block_linear({}, x.view(), layer, y.view()), std::invalid_argument);
  EXPECT_TRUE(std::isnan(y(0, 0, 0)));
}

TEST(Blocks, TheGpuPlanSuitsEachNeighbourhood) {
  using cuda::blocks::Method;
  for (const int64_t nudge : {-8, 0, 8}) {
    const auto two_sided = [&](int64_t examples, int64_t blocks, int64_t size, int64_t slots) {
      return cuda::blocks::choose_method(
          {examples + nudge, slots, slots, blocks + nudge, blocks, size, size, 4, false, true, false}, 132);
    };
    const auto experts = [&](int64_t tokens) {
      return cuda::blocks::choose_method({tokens, 1, 8, 1, 128, 2048 + nudge, 1536 + nudge, 2, false, true, false},
                                         132);
    };
    EXPECT_EQ(two_sided(128, 384, 32, 8), Method::stream);
    EXPECT_EQ(two_sided(4096, 384, 32, 8), Method::sorted_stream);
    EXPECT_EQ(two_sided(4096, 64, 128, 4), Method::plain_tiles);
    EXPECT_EQ(experts(1), Method::stream);
    EXPECT_GE(experts(16), Method::narrow_tiles);
    EXPECT_EQ(experts(8192), Method::wide_tiles);
  }
}

}  // namespace
}  // namespace sparring::test
