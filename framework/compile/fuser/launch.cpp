#include "rhea/framework/compile/fuser/launch.h"

#include <ATen/ATen.h>

#if RHEA_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>

#include <bit>
#include <mutex>

#include "rhea/framework/compile/fuser/kernel_cache.h"
#include "rhea/framework/compile/fuser/source.h"

namespace rhea::fuser {
namespace {

constexpr int kUsualThreads = 256;
constexpr int kWarp = 32;

const void* kernel_for(const Group& group, const Axes& axes, bool fast) {
  static std::mutex mutex;
  static std::unordered_map<std::string, cudaLibrary_t> libraries;
  const cudaDeviceProp& gpu = *at::cuda::getCurrentDeviceProperties();
  const int capability = 10 * gpu.major + gpu.minor;
  const std::string source = kernel_source(group, axes);
  const std::scoped_lock lock(mutex);
  cudaLibrary_t& library = libraries[std::to_string(capability) + group.dump_dir + source];
  if (library == nullptr) {
    const std::string code = machine_code(whole_source(source), capability, group.dump_dir);
    C10_CUDA_CHECK(cudaLibraryLoadData(&library, code.data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  }
  cudaKernel_t kernel = nullptr;
  C10_CUDA_CHECK(cudaLibraryGetKernel(&kernel, library, fast ? "fast" : "general"));
  return kernel;
}

bool has_dense_aligned_rows(const Tensor& tensor, const Shape& strides) {
  if (tensor.dim() == 0 || tensor.size(-1) == 1) return true;
  return strides[0] == 1 && reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0 &&
         std::all_of(strides.begin() + 1, strides.end(), [](int64_t stride) { return stride % kPack == 0; });
}

dim3 block_for(int64_t columns, bool fast, bool reduces) {
  const int64_t wanted =
      std::min<int64_t>(fast ? ceil_div(columns, kPerThread) : columns, reduces ? kMostThreads : kUsualThreads);
  const auto across = static_cast<unsigned>(wanted < kWarp ? std::bit_ceil<uint64_t>(wanted) : round_up(wanted, kWarp));
  return {across, std::max(1U, kUsualThreads / across)};
}

int64_t bits_of(const Node& scalar) {
  if (scalar.type == at::kFloat) return std::bit_cast<uint32_t>(static_cast<float>(scalar.value.toDouble()));
  if (scalar.type == at::kDouble) return std::bit_cast<int64_t>(scalar.value.toDouble());
  return scalar.type == at::kBool ? static_cast<int64_t>(scalar.value.toBool()) : scalar.value.toLong();
}

}  // namespace

void launch(const Group& group) {
  const c10::cuda::CUDAGuard guard(group.results[0].target.device());
  Axes axes(group);
  Tensors& operands = axes.operands;
  const size_t loads = operands.size() - group.results.size();
  const bool reduces = group.reduces();
  const int64_t columns = axes.columns();
  const int64_t rows = c10::multiply_integers(group.domain) / columns;
  bool fast = columns % kPack == 0 && (!reduces || columns <= int64_t{kMostThreads} * kPerThread);
  for (size_t t = 0; t < operands.size(); ++t) fast = fast && has_dense_aligned_rows(operands[t], axes.strides[t]);

  const void* kernel = kernel_for(group, axes, fast);
  const dim3 block = block_for(columns, fast, reduces);
  const int64_t span = reduces ? columns : int64_t{block.x} * kPerThread;
  const int64_t tiles = ceil_div(columns, span);
  int64_t bands = ceil_div(rows, block.y);
  if (group.sums_rows()) {  // Each band leaves partial sums, so there are only as many as run at once.
    int resident = 0;
    C10_CUDA_CHECK(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, static_cast<int>(block.x * block.y), 0));
    bands =
        std::clamp<int64_t>(resident * at::cuda::getCurrentDeviceProperties()->multiProcessorCount / tiles, 1, bands);
  }
  for (size_t r = 0; r < group.results.size(); ++r) {
    if (!group.results[r].sums_rows) continue;
    Tensor& partials = operands[loads + r];
    partials = partials.new_empty({bands * block.y, columns}, group.results[r].value->type);
    if (!fast) partials.zero_();
  }

  Shape args{rows, columns};
  args.insert(args.end(), axes.sizes.begin() + 1, axes.sizes.end());
  args.insert(args.end(), {tiles, span});
  for (size_t t = 0; t < operands.size(); ++t) {
    args.push_back(reinterpret_cast<int64_t>(operands[t].const_data_ptr()));
    args.insert(args.end(), axes.strides[t].begin(), axes.strides[t].end());
  }
  for (const Expr& node : in_order(group.values())) {
    if (node->op == "scalar") args.push_back(bits_of(*node));
  }
  args.push_back(0);
  void* parameter = args.data();
  C10_CUDA_CHECK(
      cudaLaunchKernel(kernel, dim3(bands * tiles), block, &parameter, 0, c10::cuda::getCurrentCUDAStream()));
  for (size_t r = 0; r < group.results.size(); ++r) {
    if (group.results[r].sums_rows) group.results[r].target.copy_(operands[loads + r].sum(0));
  }
}

}  // namespace rhea::fuser
#else
void rhea::fuser::launch(const Group& /*group*/) { TORCH_CHECK(false, "this rhea is built without CUDA"); }
#endif
