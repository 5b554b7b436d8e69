#pragma once

#include <map>

#include "rhea/framework/train/trainer.h"
#include "support/support.h"

namespace rhea::test {

using Named = std::map<std::string, Tensor>;

/// The model that this YAML describes, with the training settings of tiny_config.
Config config_for(std::string_view model, const std::string& device, const Strings& overrides);

/// A small Llama in fp32 on random tokens, with awkward sizes. `overrides` are "section.key=value".
Config tiny_config(const std::string& device, const Strings& overrides = {});

struct Degrees {
  int replicate, shard, tp;

  int ranks() const { return replicate * shard * tp; }
  Strings overrides(int batch, int passes) const {
    return {str("parallelism.data_parallel_replicate_degree=", replicate),
            str("parallelism.data_parallel_shard_degree=", shard), str("parallelism.tensor_parallel_degree=", tp),
            str("training.global_batch_size=", batch),
            str("training.local_batch_size=", batch / replicate / shard / passes)};
  }
};

using WorldPtr = std::shared_ptr<World>;

/// Steps with every factor at 1.
void plain_step(Optimizer& optimizer, at::Device device, int step = 1);

struct Messages final : Logger {
  void write(Level /*level*/, std::string_view message) override { text.append(message).append("\n"); }
  std::string text;
};

/// A trainer with a folder of its own, which records what it reports.
struct TestRun {
  explicit TestRun(Config config, TrainerParts parts = {});

  /// Takes steps, and waits for them.
  TestRun& steps(int count);

  /// Whole tensors on the CPU. Gradients are unscaled; the parameters without one are left out.
  Named weights() const;
  Named gradients() const;
  Named optimizer_state() const;
  Named gather(const std::map<std::string, ShardedTensor>& tensors) const;

  TempDir folder;
  std::shared_ptr<Messages> log = std::make_shared<Messages>();
  std::vector<StepMetrics> metrics;
  std::unique_ptr<Trainer> trainer;
};

testing::AssertionResult all_close(const Named& actual, const Named& expected, double tolerance);
Named difference(const Named& a, const Named& b);

/// Random tokens of which each sample keeps only its first valid(sample) labels.
std::shared_ptr<DataSource> masked_source(int64_t vocab_size, std::function<int64_t(int64_t)> valid);

/// The model "probe" passes its hidden states through this while the guard lives. `spare` is a vector of ones that it
/// does not otherwise use.
class ProbeHook {
 public:
  using Function = std::function<Tensor(const Tensor& hidden, Weight& spare)>;
  explicit ProbeHook(Function function);
  ~ProbeHook();
  ProbeHook(const ProbeHook&) = delete;
  ProbeHook& operator=(const ProbeHook&) = delete;
};

/// tiny_config for the model "probe".
Config probe_config(const std::string& device, const Strings& overrides = {});

/// tiny_config for the model "relay" of relay_model.cpp.
Config relay_config(const std::string& device, const Strings& overrides = {});

/// Multiplies the gradient of `x`, and not its value, by a device tensor.
Tensor scale_gradient(const Tensor& x, const Tensor& factor);

/// Whether each weight that layers get is a nearest number to its master. Which of two that is, depends on the format.
testing::AssertionResult computes_with_rounded_masters(const TestRun& run);

}  // namespace rhea::test
