#pragma once

#include <c10/core/Device.h>

#include <filesystem>

namespace rhea {

/// Records the ops and kernels that run while it lives, for Perfetto. A process can have one at a time.
class Trace {
 public:
  explicit Trace(c10::Device device);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  /// Ends the recording. The device must be done with the work. It creates the folders above the file.
  void save(const std::filesystem::path& file);

 private:
  bool is_recording_ = true;
};

}  // namespace rhea
