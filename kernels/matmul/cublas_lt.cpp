// cuBLASLt is not linked: its symbols resolve to the copy that LibTorch has loaded, which matches LibTorch's cuBLAS.
#include "rhea/kernels/matmul/cublas_lt.h"

#include "rhea/kernels/common/op.h"

#if RHEA_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>

#include <map>
#include <mutex>

namespace rhea::kernels {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;

bool is_row_major(const Tensor& x) { return x.stride(1) == 1; }

/// cuBLASLt is column-major, so it computes out^T = b^T @ a^T.
class Call {
 public:
  explicit Call(const LtProduct& product) : p_(product), workspace_(p_.out.new_empty({kWorkspaceBytes}, at::kByte)) {
    TORCH_CUDABLAS_CHECK(cublasLtMatmulDescInit(&operation_, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    set(CUBLASLT_MATMUL_DESC_TRANSA, is_row_major(p_.b) ? CUBLAS_OP_N : CUBLAS_OP_T);
    set(CUBLASLT_MATMUL_DESC_TRANSB, is_row_major(p_.a) ? CUBLAS_OP_N : CUBLAS_OP_T);
    if (p_.bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(p_.bias));
    }
    if (p_.a_scale) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, address(p_.b_scale));
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, address(p_.a_scale));
      set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, static_cast<int8_t>(p_.fast_accumulation));
    }
    describe(first_, p_.b);
    describe(second_, p_.a);
    describe(result_, p_.out);
  }

  std::vector<cublasLtMatmulHeuristicResult_t> candidates(int most) {
    cublasLtMatmulPreferenceOpaque_t wishes{};
    TORCH_CUDABLAS_CHECK(cublasLtMatmulPreferenceInit(&wishes));
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      TORCH_CUDABLAS_CHECK(cublasLtMatmulPreferenceSetAttribute(&wishes, attribute, &value, sizeof(value)));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    for (const auto operand : {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES})
      wish(operand, uint32_t{16});
    std::vector<cublasLtMatmulHeuristicResult_t> found(most);
    int count = 0;
    TORCH_CUDABLAS_CHECK(cublasLtMatmulAlgoGetHeuristic(handle_, &operation_, &first_, &second_, &result_, &result_,
                                                        &wishes, most, found.data(), &count));
    TORCH_CHECK(count > 0, "cuBLASLt has no kernel for ", p_.a.sizes(), " @ ", p_.b.sizes(), " in ", p_.a.dtype());
    found.resize(count);
    return found;
  }

  void run(const cublasLtMatmulAlgo_t& algorithm) {
    const float alpha = 1;
    const float beta = p_.accumulate ? 1 : 0;
    TORCH_CUDABLAS_CHECK(cublasLtMatmul(handle_, &operation_, &alpha, address(p_.b), &first_, address(p_.a), &second_,
                                        &beta, address(p_.out), &result_, address(p_.out), &result_, &algorithm,
                                        address(workspace_), kWorkspaceBytes, stream_of(p_.out)));
  }

 private:
  template <class T>
  void set(cublasLtMatmulDescAttributes_t attribute, T value) {
    TORCH_CUDABLAS_CHECK(
        cublasLtMatmulDescSetAttribute(&operation_, attribute, static_cast<const void*>(&value), sizeof(T)));
  }

  static void describe(cublasLtMatrixLayoutOpaque_t& layout, const Tensor& x) {
    const int inner = is_row_major(x) ? 1 : 0;
    TORCH_CUDABLAS_CHECK(cublasLtMatrixLayoutInit(&layout, at::cuda::ScalarTypeToCudaDataType(x.scalar_type()),
                                                  x.size(inner), x.size(1 - inner), x.stride(1 - inner)));
  }

  const LtProduct& p_;
  Tensor workspace_;
  cublasLtHandle_t handle_ = at::cuda::getCurrentCUDABlasLtHandle();
  cublasLtMatmulDescOpaque_t operation_{};
  cublasLtMatrixLayoutOpaque_t first_{}, second_{}, result_{};
};

/// The candidates take turns, so that all meet the same clocks. cuBLASLt's favourite wins a near tie.
cublasLtMatmulAlgo_t fastest(Call& call) {
  constexpr int kCandidates = 8;
  constexpr int kRounds = 4;
  constexpr float kHandicap = 0.985F;
  const auto candidates = call.candidates(kCandidates);
  const size_t count = candidates.size();
  for (const auto& candidate : candidates) call.run(candidate.algo);  // Loads the kernels.
  std::vector<at::cuda::CUDAEvent> marks;
  marks.reserve(kRounds * count + 1);
  marks.emplace_back(cudaEventDefault).record();
  for (size_t i = 0; i < kRounds * count; ++i) {
    call.run(candidates[i % count].algo);
    marks.emplace_back(cudaEventDefault).record();
  }
  marks.back().synchronize();
  std::vector<float> times(count);
  for (size_t i = 0; i < kRounds * count; ++i) times[i % count] += marks[i].elapsed_time(marks[i + 1]);
  times[0] *= kHandicap;
  return candidates[std::ranges::min_element(times) - times.begin()].algo;
}

Shape key_of(const LtProduct& p) {
  Shape key{p.out.get_device(), p.bias ? 1 : 0, p.fast_accumulation ? 1 : 0};
  for (const Tensor& x : {p.out, p.a, p.b})
    key.insert(key.end(), {x.size(0), x.size(1), x.stride(0), x.stride(1), static_cast<int>(x.scalar_type())});
  return key;
}

}  // namespace

void run_on_cublas_lt(const LtProduct& product) {
  constexpr int64_t kWorthTiming = int64_t{1} << 30;  // Multiplications.
  static std::mutex mutex;
  static std::map<Shape, cublasLtMatmulAlgo_t> chosen;

  const c10::DeviceGuard guard(product.out.device());
  Call call(product);
  if (at::globalContext().deterministicAlgorithms() || product.out.numel() * product.a.size(1) < kWorthTiming)
    return call.run(call.candidates(1)[0].algo);

  const std::scoped_lock lock(mutex);
  const Shape key = key_of(product);
  if (!chosen.contains(key)) {
    // Trial runs would spoil a sum. A step's first product of each shape does not accumulate.
    const bool may_try =
        !product.accumulate && c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None;
    chosen[key] = may_try ? fastest(call) : call.candidates(1)[0].algo;
  }
  call.run(chosen[key]);
}

}  // namespace rhea::kernels
#else
void rhea::kernels::run_on_cublas_lt(const LtProduct& /*product*/) { TORCH_CHECK(false, "rhea is built without CUDA"); }
#endif
