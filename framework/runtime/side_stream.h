#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <functional>
#include <optional>

namespace rhea {

/// A stream of high priority, whose work runs beside that of the current stream, in a graph too. On the CPU the work
/// simply runs at once.
class SideStream {
 public:
  explicit SideStream(c10::Device device);

  /// Queues `work` behind all that the current stream has so far. The result makes the current stream wait for it.
  /// Until that is called, the work's tensors must be kept alive.
  [[nodiscard]] std::function<void()> run(const std::function<void()>& work) const;

 private:
  std::optional<c10::Stream> stream_;
};

}  // namespace rhea
