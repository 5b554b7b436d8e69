#include "rhea/framework/runtime/step_graph.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#if RHEA_WITH_CUDA
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/conditional.h"

namespace rhea {

#if RHEA_WITH_CUDA
namespace {

/// While it lives, LibTorch reports each time that the host waits for the device.
class HostReadDetector final : public c10::WarningHandler {
 public:
  explicit HostReadDetector(bool fatal)
      : fatal_(fatal), outer_(c10::WarningUtils::get_warning_handler()), guard_(this) {
    c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
  }
  ~HostReadDetector() override { c10::cuda::warning_state().set_sync_debug_mode(before_); }
  HostReadDetector(const HostReadDetector&) = delete;
  HostReadDetector& operator=(const HostReadDetector&) = delete;

  void process(const c10::Warning& warning) override {
    if (warning.msg().find("synchronizing CUDA operation") == std::string::npos) return outer_->process(warning);
    if (finding_.empty()) {
      finding_ = str("the step cannot be a CUDA graph, because the host waits for the device in ", Activity::current(),
                     " (as item(), cpu(), nonzero(), an SVD and copies of host tensors do)");
    }
    if (fatal_) throw InputError(finding_, ". Avoid that, or set compile.cuda_graph=false.");
  }

  const std::string& finding() const { return finding_; }

 private:
  bool fatal_;
  std::string finding_;
  c10::cuda::SyncDebugMode before_ = c10::cuda::warning_state().get_sync_debug_mode();
  c10::WarningHandler* outer_;
  c10::WarningUtils::WarningHandlerGuard guard_;
};

void make_wait(const c10::cuda::CUDAStream& waiting, const c10::cuda::CUDAStream& awaited) {
  at::cuda::CUDAEvent event;
  event.record(awaited);
  event.block(waiting);
}

}  // namespace

class StepGraph::Capture {
 public:
  Capture(bool demanded, c10::Device device, Logger& logger)
      : demanded_(demanded), logger_(logger), stream_(c10::cuda::getStreamFromPool(false, device.index())) {}

  /// Returns false if later steps must run uncaptured.
  bool run(const std::function<void()>& step) {
    if (!warm_) return warm_up(step);
    if (!captured_) capture(step);
    graph_.replay();
    return true;
  }

  bool is_captured() const { return captured_; }

 private:
  /// On the stream that will capture, so that libraries set up their workspaces for it now.
  bool warm_up(const std::function<void()>& step) {
    const c10::cuda::CUDAStream caller = c10::cuda::getCurrentCUDAStream();
    make_wait(stream_, caller);
    const c10::cuda::CUDAStreamGuard on_side_stream(stream_);
    HostReadDetector detector(demanded_);
    step();
    make_wait(caller, stream_);
    warm_ = true;
    if (!detector.finding().empty()) logger_.warn(detector.finding(), ". Steps run uncaptured, which is slower.");
    return detector.finding().empty();
  }

  void capture(const std::function<void()>& step) {
    c10::cuda::device_synchronize();
    c10::cuda::CUDACachingAllocator::emptyCache();  // The graph's own pool takes the place of the warm-up's memory.
    const c10::cuda::CUDAStreamGuard on_side_stream(stream_);
    graph_.capture_begin({0, 0}, cudaStreamCaptureModeThreadLocal);  // Other threads may pin memory meanwhile.
    try {
      HostReadDetector detector(/*fatal=*/true);
      conditionals_.capture(step);
    } catch (...) {
      abandon_capture();
      throw;
    }
    graph_.capture_end();
    captured_ = true;
  }

  void abandon_capture() {
    try {
      graph_.capture_end();
    } catch (const c10::Error&) {
      static_cast<void>(cudaGetLastError());  // The first failure is the one to report.
    }
  }

  bool demanded_, warm_ = false, captured_ = false;
  Logger& logger_;
  c10::cuda::CUDAStream stream_;
  ConditionalNodes conditionals_;
  at::cuda::CUDAGraph graph_;
};
#else
class StepGraph::Capture {
 public:
  Capture(bool /*demanded*/, c10::Device /*device*/, Logger& /*logger*/) { throw Error("rhea is built without CUDA"); }
  bool run(const std::function<void()>& /*step*/) { return false; }
  bool is_captured() const { return false; }
};
#endif

StepGraph::StepGraph(std::function<void()> step, Toggle mode, c10::Device device, Logger& logger)
    : step_(std::move(step)) {
  if (mode == Toggle::kOn || (mode == Toggle::kAuto && device.is_cuda())) {
    if (!device.is_cuda())
      throw InputError("compile.cuda_graph is true, but the device is the CPU. Use auto or false.");
    capture_ = std::make_unique<Capture>(mode == Toggle::kOn, device, logger);
  }
}

StepGraph::~StepGraph() = default;

void StepGraph::run() {
  if (!capture_) return step_();
  if (!capture_->run(step_)) capture_.reset();
}

bool StepGraph::is_captured() const { return capture_ && capture_->is_captured(); }

namespace {

Tensor pinned_like(const Tensor& tensor) {
  return at::empty(tensor.sizes(), at::TensorOptions(tensor.dtype()).pinned_memory(true));
}

}  // namespace

Tensor copy_to_device(const Tensor& host, at::Device device) {
  return device.is_cuda() ? pinned_like(host).copy_(host).to(device, /*non_blocking=*/true) : host;
}

void run_unwatched(const std::function<void()>& work) {
#if RHEA_WITH_CUDA
  c10::cuda::WarningState& state = c10::cuda::warning_state();
  const auto restore =
      c10::make_scope_exit([&, before = state.get_sync_debug_mode()] { state.set_sync_debug_mode(before); });
  state.set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
#endif
  work();
}

Tensor copy_to_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  Tensor host = pinned_like(tensor).copy_(tensor, /*non_blocking=*/true);
  c10::Event copied(at::kCUDA);  // LibTorch reports a wait for a stream to StepGraph, but not a wait for an event.
  copied.record(c10::impl::VirtualGuardImpl(at::kCUDA).getStream(tensor.device()));
  copied.synchronize();
  return host;
}

}  // namespace rhea
