// Trains a small Llama to count, from inside another program.
#include <iostream>

#include "rhea/framework/rhea.h"

namespace {

/// Sample n counts upwards from n.
struct Counting final : rhea::DataSource {
  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    for (int64_t i = 0; i < std::ssize(tokens); ++i) {
      tokens[i] = (sample + i) % 100;
      labels[i] = (sample + i + 1) % 100;
    }
  }
};

struct BestLoss final : rhea::Callback {
  void on_metrics(const rhea::StepMetrics& metrics) override { loss = std::min(loss, metrics.loss); }
  double loss = INFINITY;
};

}  // namespace

int main() try {
  rhea::Config config;
  config.set("job.dump_folder", "outputs/embed").set("checkpoint.enable", true);
  config.set("model.dim", 64).set("model.n_layers", 2).set("model.n_heads", 4).set("model.vocab_size", 100);
  config.set("training.seq_len", 32).set("optimizer.lr", 1e-2).set("lr_scheduler.warmup_steps", 5);

  // The base Logger drops every message.
  rhea::Trainer trainer(config, {.logger = std::make_shared<rhea::Logger>(), .data = std::make_shared<Counting>()});
  const auto best = std::make_shared<BestLoss>();
  trainer.add(best);
  while (!trainer.is_done() && best->loss > 0.1) trainer.step();
  trainer.finish();  // Saves, so the next run goes on from here.

  std::cout << "loss " << trainer.metrics().loss << " after " << trainer.steps_taken() << " steps; the head's norm is "
            << trainer.weight("output.weight").norm().item<float>() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
