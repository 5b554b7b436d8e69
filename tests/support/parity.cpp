#include "support/parity.h"

#include "rhea/kernels/random/counter.h"
#include "rhea/kernels/random/random.h"

namespace rhea::test {
namespace {

/// Ranks and micro-batches hold very different numbers of valid tokens, some of them none.
std::shared_ptr<DataSource> ragged_data() {
  return masked_source(67, [](int64_t sample) { return sample % 24 < 3 ? 0 : 1 + sample * 7 % 12; });
}

void add_noise(const TestRun& run, float deviation) {
  for (const Parameter* parameter : run.trainer->model().parameters()) {
    parameter->master.edit([&](const Tensor& part) {
      const Tensor noise = at::empty_like(part);
      kernels::fill_normal(noise, parameter->layout().box().offsets, parameter->layout().global_shape(),
                           random_key(1, parameter->name), 0, deviation);
      part.add_(noise);
    });
    parameter->refresh();
  }
}

void expect_copies_to_be_identical(const TestRun& run) {
  const Named first_copies = run.weights();
  for (const Parameter* parameter : run.trainer->model().parameters()) {
    const Tensor own = parameter->master.compact().decoded().cpu();
    EXPECT_TRUE(own.numel() == 0 || at::equal(own, parameter->layout().box().of(first_copies.at(parameter->name))))
        << parameter->name;
  }
}

}  // namespace

void check_parity(const WorldPtr& world, const std::string& device, MakeConfig make, const Strings& model,
                  const Strings& mesh, const std::shared_ptr<DataSource>& data, float noise) {
  SCOPED_TRACE(join(model + mesh));
  TestRun alone(make(device, model + Strings{"training.local_batch_size=24"}), {.data = data ? data : ragged_data()});
  TestRun run(make(device, model + mesh), {.data = data ? data : ragged_data(), .world = world});
  for (const TestRun* each : {&alone, &run}) add_noise(*each, noise);
  const Named start = alone.weights();
  EXPECT_TRUE(all_close(run.weights(), start, 0));
  EXPECT_TRUE(all_close(run.steps(1).gradients(), alone.steps(1).gradients(), 1e-4));
  // Ranks that share a GPU are slow, so there it takes only the warm-up, the captured step and one more replay.
  const int steps = device == "cuda" ? 3 : 5;
  EXPECT_TRUE(all_close(run.steps(steps - 1).gradients(), alone.steps(steps - 1).gradients(), 1e-4));
  EXPECT_TRUE(all_close(run.weights(), alone.weights(), 1e-4));
  for (int step = 0; step < steps; ++step) {
    EXPECT_NEAR(run.metrics[step].loss / alone.metrics[step].loss, 1, 1e-5);
    EXPECT_NEAR(run.metrics[step].grad_norm / alone.metrics[step].grad_norm, 1, 1e-4);
    ASSERT_EQ(run.metrics[step].from_model.size(), alone.metrics[step].from_model.size());
    for (size_t i = 0; const auto& [name, value] : alone.metrics[step].from_model)
      EXPECT_NEAR(run.metrics[step].from_model[i++].second, value, 1e-4 * std::abs(value) + 1e-7) << name;
  }
  EXPECT_EQ(run.trainer->is_captured(), device == "cuda");
  expect_copies_to_be_identical(run.steps(device == "cuda" ? 0 : 5));
}

}  // namespace rhea::test
