#include "support/support.h"

#include <fstream>

#include "rhea/framework/runtime/device.h"

namespace rhea::test {

bool has_gpu() { return visible_gpus() > 0; }

void DeviceTest::SetUp() {
  if (on_gpu()) REQUIRE_GPU();
  at::manual_seed(1);
}

std::string device_label(const testing::TestParamInfo<at::DeviceType>& info) {
  return info.param == at::kCUDA ? "Gpu" : "Cpu";
}

testing::AssertionResult is_close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (!actual.defined() || !expected.defined()) return testing::AssertionFailure() << "a tensor is undefined";
  if (actual.sizes() != expected.sizes())
    return testing::AssertionFailure() << str("shape ", actual.sizes(), ", not ", expected.sizes());
  const Tensor wanted = expected.detach().to(at::kCPU, at::kDouble);
  const Tensor errors = actual.detach().to(at::kCPU, at::kDouble) - wanted;
  const auto error = errors.norm().item<double>();
  const auto size = wanted.norm().item<double>();
  if (!(error <= tolerance * size))
    return testing::AssertionFailure() << "the relative error is " << error / size << ", above " << tolerance;
  if (error == 0) return testing::AssertionSuccess();

  // In a large tensor, a few elements that are plainly wrong hardly move the norm.
  const double largest = errors.abs().max().item<double>() / wanted.abs().max().item<double>();
  if (largest <= kOutlierFactor * tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "element " << errors.abs().argmax().item<int64_t>() << " is off by " << largest
                                     << " of the largest value, above " << kOutlierFactor << " x " << tolerance;
}

testing::AssertionResult mentions(const std::string& text, const Strings& parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos)
      return testing::AssertionFailure() << quote(part) << " is not in:\n" << text;
  }
  return testing::AssertionSuccess();
}

TempDir::TempDir() {
  std::string pattern = fs::temp_directory_path() / "rhea-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot create ", pattern);
  path_ = pattern;
}

TempDir::~TempDir() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path TempDir::write(const std::string& name, std::string_view bytes) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << bytes;
  return path_ / name;
}

std::string read_file(const fs::path& path) { return str(std::ifstream(path, std::ios::binary).rdbuf()); }

fs::path build_dir() { return fs::read_symlink("/proc/self/exe").parent_path(); }

fs::path source_dir() {  // A build that was copied to another machine runs from the checkout there.
  return fs::exists(RHEA_SOURCE_DIR) ? fs::path(RHEA_SOURCE_DIR) : fs::current_path();
}

}  // namespace rhea::test
