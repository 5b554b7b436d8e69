// Rules with the mistakes that `rhea check` is there to find.
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

class Faulty final : public MatrixRule {
 public:
  void describe(Schema& s) override {
    s.choice("fault", fault_, {"none", "shard_norm", "host_counter", "hidden_state", "host_read"},
             "What it does wrong");
  }

  MatrixPlan plan(const Parameter& /*parameter*/) const override { return {}; }

  Matrices prepare(MatrixBatch& batch) const override {
    Tensor x = batch.gradients();
    if (fault_ == "shard_norm") x = x / (x.norm() + 1e-12);
    if (fault_ == "host_counter") x = x * (1 + 0.01 * calls_++);
    if (fault_ == "host_read") x = x / (1 + x.norm().item<float>());
    if (fault_ == "hidden_state") {
      if (!count_.defined()) count_ = x.new_zeros({});
      x = x * count_.add_(0.01);
    }
    return {x, batch.layout};
  }

  Tensor transform(Matrices x, const MatrixBatch& /*batch*/) const override { return x.values; }

 private:
  std::string fault_ = "none";
  mutable int calls_ = 0;
  mutable Tensor count_;
};

RHEA_REGISTER_MATRIX_OPTIMIZER("faulty", Faulty);

}  // namespace
