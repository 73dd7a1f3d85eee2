// The C++ interface on a GPU, with its default allocator and the caller's stream.
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include "support.h"

namespace sparring::test {
namespace {

class OnDevice {
 public:
  explicit OnDevice(const Array<float>& host) : view(host.view()), bytes_(host.values.size() * sizeof(float)) {
    view.device = Device::cuda();
    EXPECT_EQ(cudaMalloc(&view.data, bytes_), cudaSuccess);
    EXPECT_EQ(cudaMemcpy(view.data, host.values.data(), bytes_, cudaMemcpyHostToDevice), cudaSuccess);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() { cudaFree(view.data); }

  void copy_to(Array<float>& host) const {
    EXPECT_EQ(cudaMemcpy(host.values.data(), view.data, bytes_, cudaMemcpyDeviceToHost), cudaSuccess);
  }

  View view;

 private:
  size_t bytes_;
};

TEST(Cuda, MatchesTheDefinitionWithATransposedResult) {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) GTEST_SKIP() << "no GPU";
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreate(&stream), cudaSuccess);
  Context context;
  context.stream = stream;
  const auto a = normal(3, 170, 90);
  const auto b = normal(1, 90, 130);
  for (const Semiring semiring : kSemirings) {
    Array<float> out(3, 130, 170);
    const OnDevice left(a), right(b), result(out);
    matmul(context, semiring, left.view, right.view, result.view.transposed());
    result.copy_to(out);
    for_each_element(out, [&](int64_t matrix, int64_t column, int64_t row) {
      const double want = definition(semiring, a, b, matrix, row, column);
      ASSERT_NEAR(out(matrix, column, row), want, tolerance(want));
    });
  }
  cudaStreamDestroy(stream);
}

}  // namespace
}  // namespace sparring::test
