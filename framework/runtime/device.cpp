#include "rhea/framework/runtime/device.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#if RHEA_WITH_CUDA
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <torch/csrc/distributed/c10d/NCCLUtils.hpp>
#endif

#include "rhea/framework/base/error.h"
#include "rhea/version.h"

namespace rhea {
namespace {

std::atomic<int> leases = 0;

}  // namespace

#if RHEA_WITH_CUDA
namespace {

DeviceInfo gpu_info(c10::DeviceIndex index) {
  // More specific names come first.
  constexpr std::array<std::pair<std::string_view, double>, 9> kPeakTeraflops{{{"H100 NVL", 835},
                                                                               {"H100 PCIe", 756},
                                                                               {"H100", 989},
                                                                               {"H200 NVL", 835},
                                                                               {"H200", 989},
                                                                               {"H800", 989},
                                                                               {"A100", 312},
                                                                               {"B200", 2250},
                                                                               {"L40S", 362}}};
  const cudaDeviceProp& gpu = *at::cuda::getDeviceProperties(index);
  DeviceInfo info{gpu.name, std::string(gpu.uuid.bytes, sizeof(gpu.uuid.bytes)),
                  static_cast<double>(gpu.totalGlobalMem)};
  info.has_float8 = 10 * gpu.major + gpu.minor >= 89;
  for (const auto& [name, teraflops] : kPeakTeraflops) {
    if (!info.peak_flops && info.name.find(name) != std::string::npos) info.peak_flops = teraflops * 1e12;
  }
  return info;
}

/// Why CUDA shows no GPU.
std::string why_no_gpu() {
  int driver = 0;  // Stays 0 if there is none.
  static_cast<void>(cudaDriverGetVersion(&driver));
  if (driver > 0 && driver / 1000 < CUDART_VERSION / 1000) {
    return str("the GPU's driver supports CUDA ", driver / 1000, ", but rhea is built for CUDA ", CUDART_VERSION / 1000,
               ". Update the driver, or build with an nvcc that matches it");
  }
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  static_cast<void>(cudaGetLastError());
  return str("CUDA says: ", cudaGetErrorString(error), " (see nvidia-smi and CUDA_VISIBLE_DEVICES)");
}

}  // namespace

int visible_gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  static_cast<void>(cudaGetLastError());  // No driver is no error here.
  return 0;
}
#else
namespace {

std::string why_no_gpu() { return "this rhea is built without CUDA. Build it again with RHEA_CUDA=ON"; }

}  // namespace

int visible_gpus() { return 0; }
#endif

c10::Device choose_device(DeviceChoice choice, int local_rank) {
  const int gpus = choice == DeviceChoice::kCpu ? 0 : visible_gpus();
  if (gpus > 0) {
    // Calls that name no device, such as LibTorch's first look at its streams, would open a context on GPU 0.
    const c10::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(local_rank % gpus));
    c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);
    at::globalContext().lazyInitDevice(at::kCUDA);
    return device;
  }
  if (choice == DeviceChoice::kCuda) throw InputError("job.device is cuda, but no GPU is visible: ", why_no_gpu(), ".");
  if (choice == DeviceChoice::kAuto && is_given_a_gpu("/dev", std::getenv("CUDA_VISIBLE_DEVICES"))) {
    throw InputError("this machine has a GPU that rhea cannot use: ", why_no_gpu(),
                     ". To train on the CPU all the same, set job.device=cpu.");
  }
  return at::kCPU;
}

// A scheduler leaves the files of other jobs' GPUs in place, but they cannot be opened.
bool is_given_a_gpu(const std::filesystem::path& devices, const char* visible_devices) {
  if (visible_devices != nullptr && std::ranges::count(Strings{"", "-1", "NoDevFiles"}, visible_devices) > 0)
    return false;
  std::error_code missing;
  return std::ranges::any_of(std::filesystem::directory_iterator(devices, missing), [](const auto& entry) {
    const std::string name = entry.path().filename();
    constexpr std::string_view kGpu = "nvidia";
    if (!name.starts_with(kGpu) || std::isdigit(name[kGpu.size()]) == 0) return false;
    return std::ifstream(entry.path()).is_open() || (errno != EPERM && errno != EACCES);
  });
}

DeviceInfo device_info([[maybe_unused]] c10::Device device) {
#if RHEA_WITH_CUDA
  if (device.is_cuda()) return gpu_info(device.index());
#endif
  const int threads = at::get_num_threads();
  return {.name = str("CPU, ", threads, threads == 1 ? " thread" : " threads"),
          .memory_bytes = static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))};
}

void require_float8(const DeviceInfo& gpu, at::ScalarType dtype) {
  if (!gpu.has_float8)
    throw InputError("training.float8 needs compute capability 8.9 or higher, which ", gpu.name, " lacks");
  if (dtype != at::kBFloat16)
    throw InputError("training.float8 needs training.mixed_precision_param bfloat16 on a GPU");
}

std::optional<double> allocated_bytes([[maybe_unused]] c10::Device device) {
#if RHEA_WITH_CUDA
  if (device.is_cuda())
    return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index()).allocated_bytes[0].current;
#endif
  return std::nullopt;
}

MemoryLease::MemoryLease(c10::Device device) : device_(device) { ++leases; }

MemoryLease::~MemoryLease() {
  if (--leases > 0 || !device_.is_cuda() || std::uncaught_exceptions() > 0)
    return;  // Another's graph may use a workspace.
#if RHEA_WITH_CUDA
  try {
    at::cuda::clearCublasWorkspaces();
    c10::cuda::CUDACachingAllocator::emptyCache();
    at::getHostAllocator(at::kCUDA)->empty_cache();
  } catch (const c10::Error&) {
    return;  // The device has failed, and that has been reported.
  }
#endif
}

std::string library_versions() {
#if RHEA_WITH_CUDA
  return str("LibTorch " RHEA_TORCH_VERSION ", CUDA ", CUDART_VERSION / 1000, ".", CUDART_VERSION % 1000 / 10,
             ", NCCL ", c10d::getNcclVersion());
#else
  return "LibTorch " RHEA_TORCH_VERSION ", no CUDA, no NCCL";
#endif
}

PeakMemory peak_memory([[maybe_unused]] c10::Device device) {
#if RHEA_WITH_CUDA
  if (device.is_cuda()) {
    const auto stats = c10::cuda::CUDACachingAllocator::getDeviceStats(device.index());
    return {static_cast<double>(stats.allocated_bytes[0].peak), static_cast<double>(stats.reserved_bytes[0].peak)};
  }
#endif
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const double resident = 1024.0 * static_cast<double>(usage.ru_maxrss);
  return {resident, resident};
}

void reset_peak_memory([[maybe_unused]] c10::Device device) {
#if RHEA_WITH_CUDA
  if (device.is_cuda()) c10::cuda::CUDACachingAllocator::resetPeakStats(device.index());
#endif
}

}  // namespace rhea
