// The only file that sees ProcessGroupGloo, which compiles against the declarations in cmake/gloo.h.
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "rhea/framework/distributed/backends.h"

namespace rhea {

c10::intrusive_ptr<c10d::Backend> connect_gloo(const GroupSpec& group, bool one_host) {
  using c10d::ProcessGroupGloo;
  const bool loopback = one_host && std::getenv("GLOO_SOCKET_IFNAME") == nullptr;
  const auto options = loopback ? ProcessGroupGloo::Options::create(group.timeout)
                                : ProcessGroupGloo::Options::create_default(group.timeout);
  if (loopback) options->devices.push_back(ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
  options->group_name = group.name;
  options->threads = 1;  // In LibTorch 2.11 the workers all assign to one status string, without a lock.
  return c10::make_intrusive<ProcessGroupGloo>(group.store, group.rank, group.size, options);
}

}  // namespace rhea
