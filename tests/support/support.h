#pragma once

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/file.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea::test {

bool has_gpu();

inline Strings operator+(Strings first, const Strings& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

/// Runs each test on the CPU and on a GPU; the latter is skipped, visibly, where there is none.
class DeviceTest : public testing::TestWithParam<at::DeviceType> {
 protected:
  void SetUp() override;
  bool on_gpu() const { return GetParam() == at::kCUDA; }
  at::Device device() const { return on_gpu() ? at::Device(at::kCUDA, 0) : at::kCPU; }
  std::string device_name() const { return on_gpu() ? "cuda" : "cpu"; }
};

std::string device_label(const testing::TestParamInfo<at::DeviceType>& info);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a class name.
#define ON_EACH_DEVICE(Suite)                       \
  class Suite : public ::rhea::test::DeviceTest {}; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(at::kCPU, at::kCUDA), ::rhea::test::device_label)
// NOLINTEND(bugprone-macro-parentheses)

#define REQUIRE_GPU() \
  if (!::rhea::test::has_gpu()) GTEST_SKIP() << "needs a GPU"

constexpr double kOutlierFactor = 4;

/// ||actual - expected|| <= tolerance * ||expected|| in the L2 norm, and the same in the maximum norm with
/// kOutlierFactor times the tolerance. It computes in double precision, and NaN never passes.
testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance);

/// The text has every one of `parts`.
testing::AssertionResult mentions(const std::string& text, const Strings& parts);

template <class Exception = InputError>
testing::AssertionResult throws(const std::function<void()>& action, const Strings& parts) {
  try {
    action();
  } catch (const Exception& error) {
    return mentions(error.what(), parts);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// A fresh folder, removed with its contents.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  const fs::path& path() const { return path_; }
  fs::path write(const std::string& name, std::string_view bytes) const;

 private:
  fs::path path_;
};

std::string read_file(const fs::path& path);
fs::path source_dir();
fs::path build_dir();

}  // namespace rhea::test
