#include "rhea/kernels/common/cuda.cuh"
#include "rhea/kernels/conditional/launch.h"

// CUDA 13 has given the plain names to these forms.
#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
#undef cudaStreamUpdateCaptureDependencies
#define cudaStreamGetCaptureInfo cudaStreamGetCaptureInfo_v3
#define cudaStreamUpdateCaptureDependencies cudaStreamUpdateCaptureDependencies_v2
#define cudaGraphAddNode cudaGraphAddNode_v2
#endif

namespace rhea::kernels {

#if CUDART_VERSION >= 12040
namespace {

__global__ void set_condition(cudaGraphConditionalHandle handle, const bool* condition) {
  cudaGraphSetConditional(handle, *condition ? 1 : 0);
}

/// The graph that a stream is capturing, and the nodes that its next one must wait for.
struct CaptureState {
  explicit CaptureState(Stream stream) {
    cudaStreamCaptureStatus status{};
    check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph, &last_nodes, &edges, &count));
  }

  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* last_nodes = nullptr;
  const cudaGraphEdgeData* edges = nullptr;
  size_t count = 0;
};

}  // namespace

bool begin_conditional(const bool* condition, Stream stream, Stream body) {
  cudaGraphNodeParams node{.type = cudaGraphNodeTypeConditional};
  node.conditional.type = cudaGraphCondTypeIf;
  node.conditional.size = 1;
  check_cuda(cudaGraphConditionalHandleCreate(&node.conditional.handle, CaptureState(stream).graph));
  launch(set_condition, {1, 1}, stream, node.conditional.handle, condition);

  const CaptureState state(stream);
  cudaGraphNode_t added = nullptr;
  check_cuda(cudaGraphAddNode(&added, state.graph, state.last_nodes, state.edges, state.count, &node));
  check_cuda(cudaStreamUpdateCaptureDependencies(stream, &added, nullptr, 1, cudaStreamSetCaptureDependencies));
  check_cuda(cudaStreamBeginCaptureToGraph(body, node.conditional.phGraph_out[0], nullptr, nullptr, 0,
                                           cudaStreamCaptureModeThreadLocal));
  return true;
}
#else
bool begin_conditional(const bool* /*condition*/, Stream /*stream*/, Stream /*body*/) { return false; }
#endif

void end_conditional(Stream body) {
  cudaGraph_t filled = nullptr;  // The node owns it.
  check_cuda(cudaStreamEndCapture(body, &filled));
}

}  // namespace rhea::kernels
