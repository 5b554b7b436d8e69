// Rules that use each part of the matrix rules' interface, written as a plugin would.
#include "optimizers/rules.h"

#include "rhea/framework/optim/matrix_rule.h"

namespace rhea::test {
namespace {

using Kind = MatrixPlan::State::Kind;

Tensor norms_over_shards(const Tensor& parts, const MatrixBatch& batch) {
  return batch.sum_over_shards(parts.square().sum({1, 2}, /*keepdim=*/true)).sqrt();
}

/// LAMB (You et al. 2020) without momentum. It clamps the new weights, and offers their running mean for evaluation.
class Lamb final : public MatrixRule {
 public:
  void describe(Schema& s) override { s.field("beta2", beta2_, "Share of the mean square kept"); }

  MatrixPlan plan(const Parameter& /*parameter*/) const override {
    return {.states = {{"mean_square"}, {"mean_weights"}, {"last_trust", Kind::kPerMatrix, {1, 1}, 7}},
            .reach = MatrixPlan::Reach::kElement,
            .counts_steps = true,
            .offers_weights = true};
  }

  GroupPlan group_plan() const override { return {.metrics = {{"trust", ModelMetric::Reduction::kMean}}}; }
  void start_state(const MatrixBatch& batch) const override { batch.state[1].copy_(batch.weights()); }

  Matrices prepare(MatrixBatch& batch) const override {
    const Tensor g = batch.gradients();
    batch.average(batch.state[0], g.square(), batch.value(beta2_));
    const Tensor u = g / ((batch.state[0] / (1 - batch.value(beta2_).pow(batch.steps))).sqrt() + 1e-5);
    const Tensor trust = norms_over_shards(batch.weights(), batch) / norms_over_shards(u, batch);
    for (int64_t i = 0; i < trust.size(0); ++i) {
      if (batch.parameters[i]->name.ends_with("wv.weight")) trust[i].zero_();
    }
    batch.report("trust", trust);
    batch.commit(batch.state[2], trust);
    return {u * trust, batch.layout};
  }

  Tensor transform(Matrices x, const MatrixBatch& /*batch*/) const override { return x.values; }

  void after_update(const MatrixBatch& batch) const override {
    batch.set_weights(batch.weights().clamp(-1.5, 1.5));
    batch.average(batch.state[1], batch.weights(), batch.lr() * 0 + 0.5);
  }

  Tensor evaluated(const MatrixBatch& batch) const override { return batch.state[1]; }

 private:
  Tunable beta2_{0.9F};
};

/// Gradient descent whose step d grows as Prodigy's does (Mishchenko and Defazio 2024): to the sum of G . (P0 - P) over
/// all steps and parameters, divided by the L1 norm of the summed gradients.
class Growing final : public MatrixRule {
 public:
  void describe(Schema& /*s*/) override {}

  MatrixPlan plan(const Parameter& /*parameter*/) const override {
    return {.states = {{"first_weights"}, {"sum"}}, .reach = MatrixPlan::Reach::kElement};
  }

  GroupPlan group_plan() const override {
    return {.states = {{.name = "d", .start = 1e-9F}, {.name = "progress"}},
            .totals = 2,
            .metrics = {{"d", ModelMetric::Reduction::kSum}}};
  }

  void start_state(const MatrixBatch& batch) const override { batch.state[0].copy_(batch.weights()); }

  Matrices prepare(MatrixBatch& batch) const override {
    const Tensor g = batch.gradients();
    batch.state[1].add_(g);
    batch.add_to_total(0, g * (batch.state[0] - batch.weights()));
    batch.add_to_total(1, batch.state[1].abs());
    return {g * (10 + 1e4 * batch.group->state[0]), batch.layout};
  }

  Tensor transform(Matrices x, const MatrixBatch& /*batch*/) const override { return x.values; }

  void end_step(const GroupStep& group) const override {
    group.commit(group.state[1], group.state[1] + group.totals[0].abs());
    group.commit(group.state[0], at::maximum(group.state[0], group.state[1] / group.totals[1]));
    group.report("d", group.state[0]);
  }
};

RHEA_REGISTER_MATRIX_OPTIMIZER("test_lamb", Lamb);
RHEA_REGISTER_MATRIX_OPTIMIZER("test_growing", Growing);

}  // namespace

const std::vector<Strings>& open_rules() {
  // With a larger eps, rounding does not decide the step where a rotated gradient is nearly zero.
  const Strings often{"optimizer.precondition_frequency=2", "optimizer.eps=1e-6"};
  static const std::vector<Strings> rules{
      Strings{"optimizer.name=soap"} + often,
      Strings{"optimizer.name=kl_soap", "optimizer.max_precondition_dim=60"} + often,
      Strings{"optimizer.name=kl_shampoo", "optimizer.lr=0.1", "optimizer.companion.lr=3e-3"} + often,
      {"optimizer.name=schedule_free", "optimizer.eps=1e-6"},
      {"optimizer.name=ademamix", "optimizer.alpha_warmup=4", "optimizer.beta3_warmup=9", "optimizer.eps=1e-6",
       "optimizer.hyperball=true", "optimizer.beta1=[[1, 0.5], [4, 0.9]]"},
      {"optimizer.name=muon", "optimizer.hyperball=true", "optimizer.qk_clip.threshold=0.02", "optimizer.ema.horizon=3",
       "optimizer.ema.start_step=2", "optimizer.mu=[[1, 0.5], [4, 0.9]]",
       "optimizer.companion.lr_scheduler.warmup_steps=5"},
      {"optimizer.name=test_lamb"},
      {"optimizer.name=test_growing"}};
  return rules;
}

Tensor injected_gradient(const Parameter& parameter, int step) {
  at::manual_seed(std::hash<std::string>()(parameter.name) + step);
  return at::randn(parameter.master.global_shape());
}

void injected_step(const TestRun& run, int step) {
  for (Parameter* parameter : run.trainer->model().parameters()) {
    parameter->grad.assign(injected_gradient(*parameter, step));
    parameter->has_grad = true;
  }
  plain_step(run.trainer->optimizer(), run.trainer->model().context().device, step);
}

Named evaluated_weights(const TestRun& run) {
  std::map<std::string, ShardedTensor> all;
  for (const Parameter* p : run.trainer->model().parameters())
    all.emplace(p->name, run.trainer->optimizer().evaluated(*p));
  return run.gather(all);
}

}  // namespace rhea::test
