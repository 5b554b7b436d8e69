// A callback with options and state: it stops the run when the validation loss has not improved for a while.
#include "rhea/framework/rhea.h"

namespace {

using namespace rhea;

class EarlyStopping final : public PluginCallback {
 public:
  void describe(Schema& s) override {
    s.field("patience", patience_, "Stop after this many validations without a new best").at_least(1);
  }

  State start(Model& /*model*/) override {
    return {{"best", ShardedTensor::replicated(best_)}, {"since_best", ShardedTensor::replicated(since_best_)}};
  }

  void on_metrics(const StepMetrics& metrics) override {
    for (const auto& [key, loss] : metrics.extra) {
      if (key != "val_loss") continue;
      const bool is_best = loss < best_.item<double>();
      if (is_best) best_.fill_(loss);
      since_best_.fill_(is_best ? 0 : since_best_.item<int64_t>() + 1);
    }
  }

  void after_step(Trainer& trainer) override {
    if (since_best_.item<int64_t>() >= patience_) trainer.request_stop();
  }

 private:
  int64_t patience_ = 3;
  Tensor best_ = at::full({1}, INFINITY, at::kDouble), since_best_ = at::zeros({1}, at::kLong);
};

RHEA_REGISTER_CALLBACK("early_stopping", EarlyStopping);

}  // namespace
