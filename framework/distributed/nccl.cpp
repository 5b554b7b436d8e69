#if RHEA_WITH_CUDA
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include <sys/utsname.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/distributed/backends.h"
#include "rhea/framework/distributed/nccl_settings.h"

namespace rhea {

#if RHEA_WITH_CUDA
namespace {

// NCCL reads each variable once, at its first use, and a host program may use it before it makes a trainer. So they are
// set when the library is loaded.
[[gnu::constructor]] void set_nccl_variables() {
  for (const auto& [name, value] : nccl_settings(c10d::getNcclVersionNumber(), process_environment()))
    setenv(name.c_str(), value.c_str(), 0);
}

}  // namespace

void require_nccl_for_hosts() {
  utsname system{};
  uname(&system);
  require_sound_nccl(c10d::getNcclVersionNumber(), system.machine);
}

c10::intrusive_ptr<c10d::Backend> connect_nccl(const GroupSpec& group, at::Device device) {
  // High priority lets a prefetch start while matrix products fill the GPU.
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = group.timeout;
  options->group_name = group.name;
  auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(group.store, group.rank, group.size, options);
  backend->eagerConnectSingleDevice(device);
  return backend;
}
#else
void require_nccl_for_hosts() {}

c10::intrusive_ptr<c10d::Backend> connect_nccl(const GroupSpec& /*group*/, at::Device /*device*/) {
  throw Error("this rhea is built without CUDA");
}
#endif

}  // namespace rhea
