// Each iteration maps a singular value x to ax + bx^3 + cx^5. The coefficients are from Jordan et al. 2024 (Muon),
// microsoft/dion, and Amsel et al. 2025 (Polar Express, arXiv:2505.16932). The Gram form is from
// Dao-AILab/gram-newton-schulz.
#include "rhea/framework/optim/orthogonalizer.h"

#include <ATen/ATen.h>

#include "rhea/kernels/gemm/batched/batched_matmul.h"
#include "rhea/kernels/matrix_step/matrix_step.h"
#include "rhea/kernels/slices/slices.h"

namespace rhea {
namespace {

using kernels::batched_matmul;
using Method = Orthogonalizer::Method;

struct Quintic {
  double a, b, c;

  Quintic damped(double d) const { return {a / d, b / std::pow(d, 3), c / std::pow(d, 5)}; }
};

constexpr Quintic kJordan{3.4445, -4.7750, 2.0315};
constexpr std::array<Quintic, 5> kQuintic5{{{4.0848, -6.8946, 2.9270},
                                            {3.9505, -6.3029, 2.6377},
                                            {3.7418, -5.5913, 2.3037},
                                            {2.8769, -3.1427, 1.2046},
                                            {2.8366, -3.0525, 1.2012}}};
constexpr std::array<Quintic, 5> kPolarExpress{{{8.156554524902461, -22.48329292557795, 15.878769915207462},
                                                {4.042929935166739, -2.808917465908714, 0.5000178451051316},
                                                {3.8916678022926607, -2.772484153217685, 0.5060648178503393},
                                                {3.285753657755655, -2.3681294933425376, 0.46449024233003106},
                                                {2.3465413258596377, -1.7097828382687081, 0.42323551169305323}}};
constexpr std::array<Quintic, 8> kUndampedPolarExpress{{{8.28721201814563, -23.595886519098837, 17.300387312530933},
                                                        {4.107059111542203, -2.9478499167379106, 0.5448431082926601},
                                                        {3.9486908534822946, -2.908902115962949, 0.5518191394370137},
                                                        {3.3184196573706015, -2.488488024314874, 0.51004894012372},
                                                        {2.300652019954817, -1.6689039845747493, 0.4188073119525673},
                                                        {1.891301407787398, -1.267995827194587, 0.3768040894852483},
                                                        {1.875001480853448, -1.250001645399949, 0.3750001645474248},
                                                        {1.875, -1.25, 0.375}}};

struct Iteration {
  std::vector<Quintic> steps;
  double safety = 1;  // Keeps the largest singular value below 1 despite rounding.
};

Iteration iteration_for(Method method, int ns_steps) {
  if (method == Method::kPolarExpress) return {{kPolarExpress.begin(), kPolarExpress.end()}, 1.02};
  if (method == Method::kQuintic5) return {{kQuintic5.begin(), kQuintic5.end()}};
  if (method == Method::kJordan) return {std::vector(ns_steps, kJordan)};
  const bool gram = method == Method::kGram;
  Iteration iteration{.safety = gram ? 1 : 1.01};
  for (int i = 0; i < (gram ? 5 : ns_steps); ++i) {
    const bool tabled = i + 1 < std::ssize(kUndampedPolarExpress);
    iteration.steps.push_back(tabled ? kUndampedPolarExpress.at(i).damped(gram ? 1.05 : 1.01)
                                     : kUndampedPolarExpress.back());
  }
  return iteration;
}

bool is_tall(const Tensor& x) { return x.size(1) > x.size(2); }

/// The Gram matrix of the short side.
Tensor gram_of(const Tensor& x) {
  return batched_matmul(is_tall(x) ? x.mT() : x, is_tall(x) ? x : x.mT(), {.symmetric = true});
}

/// Applies the symmetric `q` to the short side.
Tensor times(const Tensor& q, const Tensor& x, const kernels::MatmulOptions& options) {
  return is_tall(x) ? batched_matmul(x, q, options) : batched_matmul(q, x, options);
}

/// alpha * p @ q + beta * addend, for polynomials in one Gram matrix: they commute, so the product is symmetric.
Tensor commuting(const Tensor& p, const Tensor& q, double alpha, const Tensor& addend, double beta) {
  return batched_matmul(p, q, {.alpha = alpha, .addend = addend, .beta = beta, .symmetric = true});
}

Tensor newton_schulz(Tensor x, std::span<const Quintic> steps, at::ScalarType result_dtype) {
  for (const Quintic& step : steps) {
    Tensor z = gram_of(x);
    z = commuting(z, z, step.c, z, step.b);
    x = times(z, x, {.addend = x, .beta = step.a, .dtype = &step == &steps.back() ? result_dtype : x.scalar_type()});
  }
  return x;
}

/// The matrix Q for which Q x is the result of the steps, found from r = x x^T alone.
Tensor gram_polynomial(Tensor r, std::span<const Quintic> steps) {
  Tensor q;
  for (const Quintic& step : steps) {
    const Tensor z = commuting(r, r, step.c, r, step.b);
    if (&step != &steps.back()) {
      r = commuting(r, z, 1, r, step.a);
      r = commuting(z, r, 1, r, step.a);
    }
    if (!q.defined()) z.diagonal(0, 1, 2).add_(step.a);
    q = q.defined() ? commuting(q, z, 1, q, step.a) : z;
  }
  return q;
}

Tensor gram_newton_schulz(Tensor x, std::span<const Quintic> steps, at::ScalarType result_dtype) {
  constexpr size_t kRestart = 2;  // A fresh Gram matrix drops the negative eigenvalues that rounding has let in.
  x = times(gram_polynomial(gram_of(x), steps.first(kRestart)), x, {});
  return times(gram_polynomial(gram_of(x), steps.subspan(kRestart)), x, {.dtype = result_dtype});
}

Tensor normalised(const Matrices& x, double safety, double eps, at::ScalarType dtype) {
  const Tensor flat = x.values.flatten(1).unsqueeze(1);
  if (dtype == at::kDouble)
    return x.values / (safety * flat.norm(2, {1, 2}, true) + eps);  // For checks of the coefficients.
  const Tensor norms = x.norms.defined() ? x.norms : kernels::frobenius_norms(x.values);
  kernels::scale_rows_into(flat.view(dtype), flat, (safety * norms + eps).reciprocal().unsqueeze(1));
  return x.values.view(dtype);
}

Tensor by_svd(const Tensor& x) {
  const Tensor wide = x.to(at::kFloat);
  const auto [u, singular_values, vh] = at::linalg_svd(wide, /*full_matrices=*/false);
  // The vectors of a singular value at the level of rounding are noise, and would differ from mesh to mesh.
  const double noise = 4 * std::sqrt(std::max(x.size(1), x.size(2))) * std::numeric_limits<float>::epsilon();
  const Tensor kept = singular_values > noise * singular_values.slice(1, 0, 1);
  return (u * kept.unsqueeze(1)).matmul(vh).to(x.dtype());
}

}  // namespace

void Orthogonalizer::describe(Schema& s) {
  s.choice("orthogonalizer", method,
           {{"polar_express", Method::kPolarExpress},
            {"quintic5", Method::kQuintic5},
            {"jordan", Method::kJordan},
            {"polar_express_101", Method::kPolarExpress101},
            {"gram", Method::kGram},
            {"svd", Method::kSvd},
            {"identity", Method::kIdentity}},
           "`gram` is the fastest iteration; `svd` is exact, but cannot be captured");
  s.field("ns_steps", ns_steps, "Iterations of `jordan` and `polar_express_101`; the others take five").between(1, 100);
  s.choice("ns_dtype", precision,
           {{"auto", Precision::kAuto}, {"half", Precision::kHalf}, {"float32", Precision::kFloat32}},
           "Precision of the exchange and the iteration; `auto` is float32 only when training is");
  if (method == Method::kGram) eps = 1e-7;  // Its authors' default.
  s.field("eps", eps, "Added to norms before dividing by them; 1e-7 by default for `gram`").in_fp32().above(0);
}

at::ScalarType Orthogonalizer::working_dtype(at::ScalarType compute_dtype) const {
  const bool half = precision == Precision::kAuto ? compute_dtype != at::kFloat : precision == Precision::kHalf;
  return half ? at::kBFloat16 : at::kFloat;
}

Tensor Orthogonalizer::operator()(Matrices x) const {
  x.values = x.values.contiguous();
  if (!iterates()) return method == Method::kSvd ? by_svd(x.values) : x.values;
  const bool gram = method == Method::kGram;
  const at::ScalarType dtype = x.values.scalar_type();
  const Iteration iteration = iteration_for(method, ns_steps);
  Tensor start = normalised(x, iteration.safety, eps, gram && dtype == at::kBFloat16 ? at::kHalf : dtype);
  x.values.reset();  // So that the iteration can free its input.
  const auto iterate = gram && start.size(1) != start.size(2) ? gram_newton_schulz : newton_schulz;
  return iterate(std::move(start), iteration.steps, dtype);
}

}  // namespace rhea
