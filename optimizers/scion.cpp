// Scion (Pethick et al. 2025, arXiv:2502.07529) and its distributed form DiSCO: a step to the edge of a norm ball.
#include <ATen/ATen.h>

#include "rhea/framework/optim/matrix_rule.h"
#include "rhea/framework/optim/orthogonalizer.h"
#include "rhea/kernels/matrix_step/matrix_step.h"
#include "rhea/kernels/slices/slices.h"

namespace rhea {
namespace {

enum class Norm : uint8_t {
  kSpectral,
  kImageSpectral,
  kEmbedLinear,
  kEmbedSqrt,
  kUnembedLinear,
  kUnembedSqrt,
  kSign,
  kBiasRms,
  kNone
};

using Method = Orthogonalizer::Method;
using Reach = MatrixPlan::Reach;

class Scion final : public MatrixRule {
 public:
  StepOptions defaults() const override { return {.lr = 8e-4, .weight_decay = 0.1}; }

  void describe(Schema& s) override {
    s.field("momentum", kappa_, "Weight of the new gradient, so 0.1 is Muon's mu of 0.9; 0 and 1 keep no history")
        .at_least(0);
    s.field("nesterov", nesterov_, "Blend the gradient in once more");
    s.field("light", light_, "Keep the momentum as a decayed sum of gradients; it saves no memory here");
    s.require(!(light_ && nesterov_), "light", "cannot be combined with nesterov");
    s.toggle("unconstrained", unconstrained_, "true sets the weight decay to 0, false to 1; `auto` uses weight_decay");
    s.choice("norm_factor", norm_,
             {{"spectral", Norm::kSpectral},
              {"image_spectral", Norm::kImageSpectral},
              {"embed_linear", Norm::kEmbedLinear},
              {"embed_sqrt", Norm::kEmbedSqrt},
              {"unembed_linear", Norm::kUnembedLinear},
              {"unembed_sqrt", Norm::kUnembedSqrt},
              {"sign", Norm::kSign},
              {"bias_rms", Norm::kBiasRms},
              {"none", Norm::kNone}},
             "The norm in which the step has unit size");
    s.choice(
        "comm_dtype", comm_dtype_, {{"auto", std::nullopt}, {"bfloat16", at::kBFloat16}, {"float32", at::kFloat}},
        "What the momentum is rounded to first; `auto` follows ns_dtype if an iteration runs. Row rules never round");
    s.choice("expert_layout", in_out_, {{"out_in", false}, {"in_out", true}},
             "The order of an expert tensor's last two axes");
    orthogonalize_.describe(s);
  }

  void settle(Schema& s, StepOptions& step) const override {
    if (unconstrained_ == Toggle::kAuto) return;
    s.require(!s.is_set("weight_decay"), "unconstrained", "and weight_decay both set the decay. Keep one of them.");
    step.weight_decay = unconstrained_ == Toggle::kOn ? 0 : 1;
    s.restate("weight_decay",
              fixed(step.weight_decay, 1));  // Other groups inherit the number, which they can override.
    s.restate("unconstrained", "auto");
  }

  std::vector<Companion> companions() const override {
    return {{"embedding", {Role::kEmbedding}, "{orthogonalizer: identity, norm_factor: embed_sqrt}"},
            {"head", {Role::kHead, Role::kRouter}, "{orthogonalizer: identity, norm_factor: unembed_sqrt}"},
            {"vector", {Role::kVector}, "{orthogonalizer: identity, norm_factor: bias_rms}"}};
  }

  MatrixPlan plan(const Parameter& parameter) const override {
    const Shape& shape = parameter.layout().global_shape();
    const bool plain = !needs_orthogonalizer();
    if (parameter.layout().global_numel() == 1 && !(plain && norm_ == Norm::kSign)) {
      throw InputError(parameter.name,
                       " has one element, so its group needs orthogonalizer identity and norm_factor sign");
    }
    if (shape.size() == 3 && row_exponent())
      throw InputError("the embed and unembed norms need a matrix, but ", parameter.name, " has three axes");
    const at::ScalarType working = orthogonalize_.iterates() ? working_dtype(parameter) : at::kFloat;
    MatrixPlan plan{.states = {{.name = "momentum", .is_only_accumulated = true}},
                    .dtype = comm_dtype_.value_or(working),
                    .scale = scale_for(shape),
                    .flatten = shape.size() > 3,
                    .runs_without_data = true};
    if (plain && row_exponent()) plan.dtype = at::kFloat;
    if (plain && norm_ != Norm::kBiasRms)
      plan.reach = shape.size() == 2 && row_exponent() ? Reach::kRow : Reach::kElement;
    return plan;
  }

  Matrices prepare(MatrixBatch& batch) const override {
    const Tensor kappa = batch.value(kappa_);
    const Tensor one = at::ones_like(kappa);
    const Tensor has_history = (kappa > 0) & (kappa < 1);
    const Tensor keep = (1 - kappa) * has_history;
    const Tensor add = light_ ? one : at::where(has_history, kappa, one);
    // M <- keep M + add G, and then X = keep M + add G with Nesterov's look ahead, or M without it.
    return batch.accumulate_into(0, at::stack({keep, add, nesterov_ ? keep : one, nesterov_ ? add : 0 * one}));
  }

  Tensor transform(Matrices x, const MatrixBatch& batch) const override {
    const size_t axes = batch.example.layout().global_shape().size();
    const at::ScalarType dtype = x.values.scalar_type();
    if (axes == 1 && (norm_ == Norm::kBiasRms || !needs_orthogonalizer())) return bounded(x.values);
    if (axes == 1) {  // A vector stands for its diagonal matrix.
      return bounded(orthogonalized(Matrices::whole(x.values.squeeze(2).diag_embed()), batch))
          .diagonal(0, 1, 2)
          .unsqueeze(2)
          .to(dtype);
    }
    const Tensor y = orthogonalized(std::move(x), batch);
    return (axes > 3 ? y : bounded(y)).to(dtype);
  }

  std::optional<double> direction_norm(int64_t rows, int64_t columns) const override {
    if (norm_ == Norm::kSign || norm_ == Norm::kBiasRms) return std::sqrt(rows * columns);
    if (row_exponent()) return std::sqrt(rows) * scale_for({rows, columns});
    return needs_orthogonalizer() ? std::optional(scale_for({rows, columns})) : std::nullopt;
  }

 private:
  at::ScalarType working_dtype(const Parameter& parameter) const {
    return orthogonalize_.working_dtype(parameter.compute.local().scalar_type());
  }
  bool needs_orthogonalizer() const { return orthogonalize_.method != Method::kIdentity; }

  Tensor orthogonalized(Matrices x, const MatrixBatch& batch) const {
    if (orthogonalize_.iterates()) x.values = x.values.to(working_dtype(batch.example));
    return orthogonalize_(std::move(x));
  }

  /// For the rules that normalise rows: the power of the width that a row's norm becomes.
  std::optional<double> row_exponent() const {
    if (norm_ == Norm::kEmbedLinear || norm_ == Norm::kUnembedLinear) return norm_ == Norm::kEmbedLinear ? 1 : -1;
    if (norm_ == Norm::kEmbedSqrt || norm_ == Norm::kUnembedSqrt) return norm_ == Norm::kEmbedSqrt ? 0.5 : -0.5;
    return std::nullopt;
  }

  /// The part of the norm's rule that is a constant factor.
  double scale_for(const Shape& shape) const {
    auto outputs = static_cast<double>(shape[shape.size() == 3 ? 1 : 0]);
    auto inputs = static_cast<double>(shape.size() > 3 ? shape[1] : shape.back());
    if (shape.size() > 3)
      return std::sqrt(outputs / inputs) / static_cast<double>(c10::multiply_integers(shape.begin() + 2, shape.end()));
    if (shape.size() == 3 && in_out_) std::swap(outputs, inputs);
    if (norm_ == Norm::kSpectral) return std::sqrt(outputs / inputs);
    if (norm_ == Norm::kImageSpectral) return std::max(1.0, std::sqrt(outputs / inputs));
    return std::pow(inputs, row_exponent().value_or(0));
  }

  /// The rest of it, in place.
  Tensor bounded(const Tensor& y) const {
    if (norm_ == Norm::kSign) return y.sign_();
    if (!row_exponent() && norm_ != Norm::kBiasRms) return y;
    const Tensor rows = row_exponent() ? y : y.flatten(1).unsqueeze(1);
    const Tensor sizes = row_exponent() ? kernels::slice_sums(y, 1, 2).sqrt()
                                        : kernels::frobenius_norms(y).unsqueeze(1) / std::sqrt(rows.size(2));
    kernels::scale_rows_into(rows, rows, (sizes + orthogonalize_.eps).reciprocal());
    return y;
  }

  Tunable kappa_{0.95F};
  bool nesterov_ = false, light_ = false, in_out_ = false;
  Toggle unconstrained_ = Toggle::kAuto;
  Norm norm_ = Norm::kSpectral;
  std::optional<at::ScalarType> comm_dtype_;
  Orthogonalizer orthogonalize_{.method = Method::kJordan};
};

RHEA_REGISTER_MATRIX_OPTIMIZER("scion", Scion);
RHEA_REGISTER_MATRIX_OPTIMIZER("disco", Scion);

}  // namespace
}  // namespace rhea
