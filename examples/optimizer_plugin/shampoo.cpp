// A matrix rule with state for whole matrices: Shampoo (Gupta et al. 2018, arXiv:1802.09568), whose step takes its size
// from Adam's (grafting; Shi et al. 2023, arXiv:2309.06497).
//   S = L^(-1/4) M R^(-1/4)    U = S |D| / |S|, where D is Adam's direction and M its mean gradient
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

class Shampoo final : public MatrixRule {
 public:
  void describe(Schema& s) override {
    s.field("beta1", beta1_, "Share of the mean gradient kept each step").in_half_open(0, 1);
    s.field("beta2", beta2_, "Share of the mean squares, and of L and R, kept each step").in_half_open(0, 1);
    s.field("damping", damping_, "Added to each eigenvalue, as a share of the largest").between(1e-6, 1);
    s.field("frequency", frequency_, "Take new roots every this many updates").between(1, 1000);
  }

  StepOptions defaults() const override { return {.lr = 1e-3, .weight_decay = 0.1}; }

  std::vector<Companion> companions() const override { return {adamw_companion()}; }

  /// Only a matrix's owner has this state. rhea saves it, and gives it to the new owner on another mesh.
  MatrixPlan plan(const Parameter& parameter) const override {
    const Shape& shape = parameter.layout().global_shape();
    if (shape.size() < 2) throw InputError(parameter.name, " is a vector, and Shampoo needs matrices");
    const int64_t m = shape[shape.size() - 2];
    const int64_t n = shape.back();
    constexpr auto kWhole = MatrixPlan::State::Kind::kWhole;
    return {.states = {{"mean", kWhole, {m, n}},
                       {"mean_square", kWhole, {m, n}},
                       {"left", kWhole, {m, m}},
                       {"right", kWhole, {n, n}},
                       {"left_root", kWhole, {m, m}},
                       {"right_root", kWhole, {n, n}}},
            .counts_steps = true};
  }

  GroupPlan group_plan() const override { return {.metrics = {{"shampoo_cosine", ModelMetric::Reduction::kMean}}}; }

  void start_state(const MatrixBatch& batch) const override {
    for (const int root : {kLeftRoot, kRightRoot}) batch.state[root].diagonal(0, 1, 2).fill_(1);
  }

  Matrices prepare(MatrixBatch& batch) const override { return {batch.gradients(), batch.layout}; }

  /// On the owner, inside the step's graph. `x` is [count, m, n].
  Tensor transform(Matrices x, const MatrixBatch& batch) const override {
    const Tensor& g = x.values;
    const Tensor beta1 = batch.value(beta1_);
    const Tensor beta2 = batch.value(beta2_);
    batch.average(batch.state[kMean], g, beta1);
    batch.average(batch.state[kMeanSquare], g.square(), beta2);
    batch.average(batch.state[kLeft], g.bmm(g.mT()), beta2);
    batch.average(batch.state[kRight], g.mT().bmm(g), beta2);

    const Tensor mean = batch.state[kMean] / (1 - beta1.pow(batch.steps));
    const Tensor adam = mean / ((batch.state[kMeanSquare] / (1 - beta2.pow(batch.steps))).sqrt() + 1e-8);
    const Tensor s = batch.state[kLeftRoot].bmm(mean).bmm(batch.state[kRightRoot]);
    const auto dot = [](const Tensor& a, const Tensor& b) { return (a * b).sum({1, 2}, /*keepdim=*/true); };
    const Tensor u = s * (dot(adam, adam) / (dot(s, s) + 1e-30)).sqrt();
    batch.report("shampoo_cosine", dot(u, adam) / (dot(adam, adam) + 1e-30));
    return u;
  }

  bool refreshes_after(int64_t updates) const override { return (updates - 1) % frequency_ == 0; }

  /// On the owner, between two steps, where an eigensolver may wait for the device. Grafting undoes the roots' scale.
  void refresh(const MatrixBatch& batch, int64_t /*updates*/) const override {
    for (const auto& [factor, root] : {std::pair(kLeft, kLeftRoot), std::pair(kRight, kRightRoot)}) {
      const auto [values, vectors] = at::linalg_eigh(batch.state[factor]);
      const Tensor damped = values.clamp_min(0) / (values.amax(1, /*keepdim=*/true) + 1e-30) + damping_;
      batch.state[root].copy_((vectors * damped.pow(-0.25).unsqueeze(1)).bmm(vectors.mT()));
    }
  }

 private:
  static constexpr int kMean = 0, kMeanSquare = 1, kLeft = 2, kRight = 3, kLeftRoot = 4, kRightRoot = 5;

  Tunable beta1_{0.9F}, beta2_{0.95F};  // These may follow a ramp.
  double damping_ = 1e-4;
  int frequency_ = 10;
};

RHEA_REGISTER_MATRIX_OPTIMIZER("shampoo", Shampoo);

}  // namespace
