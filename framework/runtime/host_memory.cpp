#include "rhea/framework/runtime/host_memory.h"

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <fstream>

#if RHEA_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

thread_local int64_t bytes_offloaded_here = 0;

/// LibTorch's own pinned allocator is not used, since it rounds each size up to a power of two.
class HostMemory {
 public:
  HostMemory(int64_t bytes, at::Device device) : is_pinned_(device.is_cuda()) {
    if (device.is_cpu()) address_ = c10::alloc_cpu(bytes);
#if RHEA_WITH_CUDA
    if (!is_pinned_) return;
    const c10::DeviceGuard guard(device);
    if (const cudaError_t error = cudaHostAlloc(&address_, bytes, cudaHostAllocMapped); error != cudaSuccess) {
      static_cast<void>(cudaGetLastError());
      throw Error("cannot pin ", format_bytes(static_cast<double>(bytes)), " of host memory to offload to, after ",
                  format_bytes(static_cast<double>(bytes_offloaded_here)), ": ", cudaGetErrorString(error));
    }
#endif
  }

  ~HostMemory() {
    if (!is_pinned_) c10::free_cpu(address_);
#if RHEA_WITH_CUDA
    if (is_pinned_) static_cast<void>(cudaFreeHost(address_));  // It waits for the kernels that still use it.
#endif
  }

  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;

  /// With unified addressing, it is the same for the host and the GPU.
  void* address() const { return address_; }

  static void destroy(void* memory) { std::default_delete<HostMemory>()(static_cast<HostMemory*>(memory)); }

 private:
  void* address_ = nullptr;
  bool is_pinned_;
};

/// In a file of lines such as "MemAvailable: 1024 kB", the number after `key`.
std::optional<double> number_after(const std::string& key, const std::filesystem::path& path) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) continue;
  double number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace

Tensor offloaded_zeros(at::IntArrayRef shape, const at::TensorOptions& options) {
  const auto bytes = static_cast<int64_t>(c10::multiply_integers(shape) * options.dtype().itemsize());
  if (bytes == 0) return at::zeros(shape, options);
  auto memory = std::make_unique<HostMemory>(bytes, options.device());
  void* address = memory->address();
  bytes_offloaded_here += bytes;
  return at::for_blob(address, shape)
      .context(memory.release(), HostMemory::destroy)
      .options(options)
      .target_device(options.device())
      .make_tensor()
      .zero_();
}

bool is_offloaded(const Tensor& tensor) { return tensor.storage().data_ptr().get_deleter() == HostMemory::destroy; }

int64_t offloaded_bytes() { return bytes_offloaded_here; }

// A line of proc/self/cgroup is "0::PATH" under cgroup v2, and "N:memory:PATH" under v1. A group's cached files do not
// count against it here, since the kernel drops them before it kills.
double available_host_bytes(const std::filesystem::path& root) {
  double available = 1024 * number_after("MemAvailable:", root / "proc/meminfo").value_or(INFINITY);
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == std::string::npos) continue;
    const std::filesystem::path top = root / (is_v2 ? "sys/fs/cgroup" : "sys/fs/cgroup/memory");
    std::filesystem::path folder;
    for (const auto& name : std::filesystem::path(line.substr(line.find('/')))) {
      folder = name == "/" ? top : folder / name;
      const std::optional<double> limit = number_after("", folder / (is_v2 ? "memory.max" : "memory.limit_in_bytes"));
      const std::optional<double> used = number_after(is_v2 ? "anon" : "total_rss", folder / "memory.stat");
      if (limit) available = std::min(available, *limit - used.value_or(0));
    }
  }
  return available;
}

}  // namespace rhea
