// Which GPUs and drivers a build serves. This needs no GPU.
#include <gtest/gtest.h>

#include "cuda/base/fitness.h"

namespace sparring::cuda {
namespace {

bool mentions(const std::string& text, const char* part) { return text.find(part) != std::string::npos; }

TEST(Fitness, TheDriverMustHaveTheToolkitsMajorVersion) {
  EXPECT_TRUE(mentions(driver_obstacle(0, 13000), "no NVIDIA driver"));
  EXPECT_TRUE(mentions(driver_obstacle(12080, 13000), "for CUDA 12.8"));
  EXPECT_EQ(driver_obstacle(12020, 12080), "");
  EXPECT_EQ(driver_obstacle(13000, 12080), "");
}

TEST(Fitness, AGpuNeedsMachineCodeOrPtxThatTheDriverKnows) {
  const std::string wheel = "sm_80 sm_90a sm_100 sm_120 compute_80";
  for (const int capability : {80, 86, 89, 90, 100, 103, 120, 121})
    EXPECT_EQ(gpu_obstacle(capability, wheel, 13000, 13020), "") << capability;
  EXPECT_TRUE(mentions(gpu_obstacle(75, wheel, 13000, 13000), "sm_80 or later"));
  EXPECT_TRUE(mentions(gpu_obstacle(110, wheel, 13000, 13020), "only PTX"));
  EXPECT_EQ(gpu_obstacle(110, wheel, 13020, 13020), "");
  EXPECT_EQ(gpu_obstacle(120, "sm_80+ptx sm_90a", 13000, 13000), "");
  EXPECT_TRUE(mentions(gpu_obstacle(80, "sm_86 sm_90a", 13000, 13000), "none for sm_80"));
  EXPECT_TRUE(mentions(gpu_obstacle(100, "sm_90a+ptx", 13000, 13000), "none for sm_100"));
}

}  // namespace
}  // namespace sparring::cuda
