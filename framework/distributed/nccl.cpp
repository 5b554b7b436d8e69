#if RHEA_WITH_CUDA
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include "rhea/framework/base/error.h"
#include "rhea/framework/distributed/backends.h"
#include "rhea/framework/distributed/nccl_settings.h"

namespace rhea {

c10::intrusive_ptr<c10d::Backend> connect_nccl([[maybe_unused]] const GroupSpec& group,
                                               [[maybe_unused]] at::Device device) {
#if RHEA_WITH_CUDA
  // NCCL reads each variable once, at its first use.
  for (const auto& [name, value] : nccl_settings(c10d::getNcclVersionNumber(), process_environment()))
    setenv(name.c_str(), value.c_str(), 0);

  // High priority lets a prefetch start while matrix products fill the GPU.
  const auto options = c10d::ProcessGroupNCCL::Options::create(/*is_high_priority_stream=*/true);
  options->timeout = group.timeout;
  options->group_name = group.name;
  auto backend = c10::make_intrusive<c10d::ProcessGroupNCCL>(group.store, group.rank, group.size, options);
  backend->eagerConnectSingleDevice(device);
  return backend;
#else
  throw Error("this rhea is built without CUDA");
#endif
}

}  // namespace rhea
