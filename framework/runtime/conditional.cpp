#include "rhea/framework/runtime/conditional.h"

#if RHEA_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "rhea/framework/runtime/set_for_now.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/conditional/launch.h"

namespace rhea {
namespace {

thread_local ConditionalNodes* capturing = nullptr;

/// Whether this is the step before a capture, in which a wait for the device would rule the graph out.
bool forbids_host_reads() {
#if RHEA_WITH_CUDA
  return c10::cuda::warning_state().get_sync_debug_mode() != c10::cuda::SyncDebugMode::L_DISABLED;
#else
  return false;
#endif
}

}  // namespace

#if RHEA_WITH_CUDA
// A node's body is a capture of its own, so the allocator would not know that the graph goes on using its memory. A
// pool that is held until the graph ends keeps that memory from others.
struct ConditionalNodes::Resources {
  explicit Resources(c10::DeviceIndex index) : device(index) {
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));  // LibTorch's are shared in turns.
  }
  ~Resources() {
    for (; pool_uses > 0; --pool_uses) c10::cuda::CUDACachingAllocator::releasePool(device, pool);
    C10_CUDA_CHECK_WARN(cudaStreamDestroy(stream));
  }
  Resources(const Resources&) = delete;
  Resources& operator=(const Resources&) = delete;

  c10::DeviceIndex device;
  cudaStream_t stream = nullptr;
  c10::cuda::MempoolId_t pool = at::cuda::graph_pool_handle();
  int pool_uses = 0;
};

void ConditionalNodes::add(const Tensor& condition, const std::function<void()>& work) {
  if (!resources_) resources_ = std::make_shared<Resources>(condition.device().index());
  Resources& own = *resources_;
  if (!kernels::begin_conditional(condition.const_data_ptr<bool>(), c10::cuda::getCurrentCUDAStream(), own.stream)) {
    kernels::SlowPathLog::report(
        "the graph runs every round of the experts in every step. Skipping them needs CUDA 12.4.");
    return work();
  }
  c10::cuda::CUDACachingAllocator::beginAllocateToPool(own.device, own.pool,
                                                       [body = own.stream](cudaStream_t any) { return any == body; });
  ++own.pool_uses;
  std::exception_ptr failure;
  try {
    const c10::cuda::CUDAStreamGuard on_body(c10::cuda::getStreamFromExternal(own.stream, own.device));
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  c10::cuda::CUDACachingAllocator::endAllocateToPool(own.device, own.pool);
  kernels::end_conditional(own.stream);
  if (failure) std::rethrow_exception(failure);
}
#else
void ConditionalNodes::add(const Tensor& /*condition*/, const std::function<void()>& work) { work(); }
#endif

void ConditionalNodes::capture(const std::function<void()>& step) {
  const auto reachable = set_for_now(capturing, this);
  step();
}

void run_if(const Tensor& condition, const std::function<void()>& work) {
  if (capturing != nullptr) return capturing->add(condition, work);
  if (condition.is_meta() || (condition.is_cuda() && forbids_host_reads()) || condition.item<bool>()) work();
}

}  // namespace rhea
