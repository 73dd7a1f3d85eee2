// A log product and a 2:4 layer, with no PyTorch.
#include <sparring/linear.h>
#include <sparring/matmul.h>

#include <cstdio>
#include <vector>

using namespace sparring;

namespace {

void log_product(const Context& context) {
  const float a[] = {0, -1000};
  const float b[] = {-1000, 0};
  float out = 0;
  matmul(context, Semiring::log, View(a, DType::float32, {1, 2}), View(b, DType::float32, {2, 1}),
         View(&out, DType::float32, {1, 1}));
  std::printf("log product: %.3f\n", out);  // -999.307
}

void sparse_layer(const Context& context) {
  constexpr int64_t kRows = 2, kColumns = 4;
  const float dense[kRows][kColumns] = {{1, 0, 2, 0}, {0, -3, 0, 1}};
  const DenseWeight source{View(dense, DType::float32, {kRows, kColumns})};

  // The caller owns the packed weight: first its pattern, which tells how many values there are, and then those.
  std::vector<uint8_t> pattern(pattern_size(Format::sparse24, kRows, kColumns));
  const View pattern_view(pattern.data(), DType::uint8, {std::ssize(pattern)});
  std::vector<float> values(pack_pattern(context, Format::sparse24, source, pattern_view));
  const Weight weight{Format::sparse24, kRows, kColumns, View(values.data(), DType::float32, {std::ssize(values)}),
                      pattern_view};
  pack_values(context, source, weight);

  const float x[kColumns] = {1, 1, 1, 1};
  float out[kRows] = {};
  linear(context, View(x, DType::float32, {1, kColumns}), weight, View(out, DType::float32, {1, kRows}),
         {.activation = Activation::relu});
  std::printf("2:4 layer: %g %g\n", out[0], out[1]);  // 3 0
}

}  // namespace

int main() {
  const Context context;
  log_product(context);
  sparse_layer(context);
}
