// cuBLASLt is not linked: its symbols resolve to the copy that LibTorch has loaded, which matches LibTorch's cuBLAS.
#include "rhea/kernels/gemm/dense/cublas_lt.h"

#include <mutex>

#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/gemm/dense/own_product.h"
#include "rhea/kernels/link/link.h"

namespace rhea::kernels {
namespace {

struct Choices {
  std::mutex mutex;
  ProductChoices places;
};

Choices& known_choices() {
  static Choices choices;
  return choices;
}

}  // namespace

ProductChoices product_choices() {
  const std::scoped_lock lock(known_choices().mutex);
  return known_choices().places;
}

void adopt_product_choices(const ProductChoices& choices) {
  const std::scoped_lock lock(known_choices().mutex);
  for (const auto& [key, place] : choices) known_choices().places[key] = place;
}

}  // namespace rhea::kernels

#if RHEA_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/CUDADataType.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/cuda/Exceptions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

namespace rhea::kernels {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;

bool is_row_major(const Tensor& x) { return x.stride(1) == 1; }

using Candidate = std::optional<cublasLtMatmulAlgo_t>;  // An empty one is rhea's own kernel.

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

  std::vector<Candidate> candidates(int most) {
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
    std::vector<Candidate> best(count);
    for (int i = 0; i < count; ++i) best[i] = found[i].algo;
    return best;
  }

  void run(const Candidate& candidate) {
    if (!candidate) return run_own_product(p_);
    const float alpha = 1;
    const float beta = p_.accumulate ? 1 : 0;
    TORCH_CUDABLAS_CHECK(cublasLtMatmul(handle_, &operation_, &alpha, address(p_.b), &first_, address(p_.a), &second_,
                                        &beta, address(p_.out), &result_, address(p_.out), &result_, &*candidate,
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

/// The favourite comes first: cuBLASLt's, or beside collectives rhea's own kernel.
std::vector<Candidate> all_candidates(Call& call, const LtProduct& p) {
  constexpr int kFromLibrary = 8;
  std::vector<Candidate> candidates = call.candidates(kFromLibrary);
  if (BesideCollectives::is_on() && suits_own_product(p)) candidates.emplace(candidates.begin());
  return candidates;
}

/// The milliseconds of each. They take turns, so that all meet the same clocks. Each starts beside a collective that
/// lasts `held_ms`, unless that is 0.
std::vector<float> time_candidates(Call& call, const std::vector<Candidate>& candidates, at::Device device,
                                   float held_ms) {
  constexpr int kRounds = 4;
  const c10::cuda::CUDAStream side_stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/true);
  const size_t count = candidates.size();
  std::vector<at::cuda::CUDAEvent> marks;
  marks.reserve(kRounds * count + 1);
  marks.emplace_back(cudaEventDefault).record();
  for (size_t i = 0; i < kRounds * count; ++i) {
    if (held_ms > 0) {
      const c10::cuda::CUDAStreamGuard beside(side_stream);
      marks.back().block(side_stream);
      occupy_link(device, {}, held_ms / 1000);
    }
    if (held_ms > 0) pause_at_random(device, 0);  // One short kernel, so that the collective starts first.
    call.run(candidates[i % count]);
    marks.emplace_back(cudaEventDefault).record();
  }
  marks.back().synchronize();
  std::vector<float> times(count);
  for (size_t i = 0; i < kRounds * count; ++i) times[i % count] += marks[i].elapsed_time(marks[i + 1]) / kRounds;
  return times;
}

/// The favourite wins a near tie. For rhea's own kernel that margin is wide: in a step, where collectives come at any
/// moment, it does better than in these trials. That holds most for a short product, which one collective outlasts.
int fastest(Call& call, const std::vector<Candidate>& candidates, at::Device device) {
  constexpr float kHeldShare = 0.25F;                                 // Of a product's time.
  for (const Candidate& candidate : candidates) call.run(candidate);  // Loads the kernels.
  const float held_ms =
      BesideCollectives::is_on() ? kHeldShare * time_candidates(call, {candidates[0]}, device, 0)[0] : 0;
  std::vector<float> times = time_candidates(call, candidates, device, held_ms);
  constexpr float kShortMs = 0.35F;
  const float own_margin = times[0] < kShortMs ? 0.75F : 0.9F;
  times[0] *= candidates[0] ? 0.985F : own_margin;
  return static_cast<int>(std::ranges::min_element(times) - times.begin());
}

std::string key_of(const LtProduct& p) {
  std::string key = c10::str(at::cuda::getCurrentDeviceProperties()->name, ", cuBLASLt ", cublasLtGetVersion(),
                             BesideCollectives::is_on() ? ", beside collectives" : "", p.bias ? ", bias" : "",
                             p.fast_accumulation ? ", fast" : "");
  for (const Tensor& x : {p.out, p.a, p.b}) key += c10::str(", ", x.scalar_type(), x.sizes(), x.strides());
  return key;
}

}  // namespace

void run_on_cublas_lt(const LtProduct& product) {
  constexpr int64_t kWorthTiming = int64_t{1} << 30;  // Multiplications.
  static std::map<std::string, std::vector<Candidate>> lists;

  const c10::DeviceGuard guard(product.out.device());
  Call call(product);
  if (at::globalContext().deterministicAlgorithms() || product.out.numel() * product.a.size(1) < kWorthTiming)
    return call.run(call.candidates(1)[0]);

  auto& [mutex, places] = known_choices();
  const std::scoped_lock lock(mutex);
  const std::string key = key_of(product);
  std::vector<Candidate>& candidates = lists[key];
  if (candidates.empty()) candidates = all_candidates(call, product);
  // Trial runs would spoil a sum. A step's first product of each shape does not accumulate.
  if (!places.contains(key) && !product.accumulate &&
      c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None) {
    places[key] = fastest(call, candidates, product.out.device());
  }
  const size_t place = places.contains(key) ? places[key] : 0;
  const Candidate& chosen = candidates[place < candidates.size() ? place : 0];
  call.run(chosen || suits_own_product(product) ? chosen : candidates[1]);  // It cannot add to a 16-bit result.
}

}  // namespace rhea::kernels
#else
void rhea::kernels::run_on_cublas_lt(const LtProduct& /*product*/) { TORCH_CHECK(false, "rhea is built without CUDA"); }
#endif
