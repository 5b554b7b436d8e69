#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

#include <filesystem>
#include <optional>
#include <string>

namespace rhea {

enum class DeviceChoice : uint8_t { kAuto, kCpu, kCuda };

int visible_gpus();

/// Ranks of one node take the visible GPUs in turn, and that GPU becomes the thread's current one. Throws InputError,
/// with the reason, if CUDA is demanded in vain, or if `auto` would leave a GPU idle that it cannot use.
c10::Device choose_device(DeviceChoice choice, int local_rank);

/// Whether the folder of device files has a GPU for this process, whatever CUDA makes of it. `visible_devices` is the
/// variable CUDA_VISIBLE_DEVICES, or null.
bool is_given_a_gpu(const std::filesystem::path& devices, const char* visible_devices);

struct DeviceInfo {
  std::string name;
  std::string identity;  ///< The same in two processes only if they share a GPU.
  double memory_bytes;
  std::optional<double> peak_flops;  ///< Dense 16-bit, by the maker's data sheet.
  bool has_float8 = false;
};

DeviceInfo device_info(c10::Device device);

/// Throws InputError, naming the GPU, unless it can multiply in FP8 beside `dtype`.
void require_float8(const DeviceInfo& gpu, c10::ScalarType dtype);

/// What LibTorch has allocated on a GPU.
std::optional<double> allocated_bytes(c10::Device device);

/// Outlives a trainer's tensors, and then hands what LibTorch has cached for them back to the system.
class MemoryLease {
 public:
  explicit MemoryLease(c10::Device device);
  ~MemoryLease();
  MemoryLease(const MemoryLease&) = delete;
  MemoryLease& operator=(const MemoryLease&) = delete;

 private:
  c10::Device device_;
};

/// Of the libraries in use, on one line.
std::string library_versions();

/// By LibTorch's allocator on a GPU. On the CPU both are the process's resident memory.
struct PeakMemory {
  double allocated_bytes, reserved_bytes;
};

PeakMemory peak_memory(c10::Device device);

/// Of a GPU. The CPU's peak cannot be reset.
void reset_peak_memory(c10::Device device);

}  // namespace rhea
