#include <sparring/matmul.h>

#include <cstdio>

int main() {
  using namespace sparring;
  const float a[] = {0, -1000};
  const float b[] = {-1000, 0};
  float out = 0;
  matmul({}, Semiring::log, View(a, DType::float32, {1, 2}), View(b, DType::float32, {2, 1}),
         View(&out, DType::float32, {1, 1}));
  std::printf("%.3f\n", out);  // -999.307
}
