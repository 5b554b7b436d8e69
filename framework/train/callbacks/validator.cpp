#include "rhea/framework/train/callbacks/validator.h"

#include "rhea/framework/inference/evaluation.h"
#include "rhea/framework/train/trainer.h"

namespace rhea {

Validator::Validator(const ValidationOptions& options, const BatchPlan& pass, int64_t samples_per_step,
                     int64_t vocab_size, uint64_t seed, const std::string& assets)
    : evaluation_(
          std::make_shared<Evaluation>(options, EvaluationSetup{pass, samples_per_step, vocab_size, seed, assets})) {}

const DataSource& Validator::source() const { return evaluation_->sets().at(0).source(); }

bool Validator::validate(Trainer& trainer) const {
  const EvaluatedModel model{.context = trainer.model().context(),
                             .loss = std::bind_front(&Trainer::evaluate, &trainer),
                             .scores = std::bind_front(&Trainer::score, &trainer),
                             .read = [&](const std::function<void()>& reading) {
                               trainer.defer_errors(reading);
                               return trainer.may_go_on();
                             }};
  EvaluationResults results;
  trainer.with_evaluated_weights([&] { results = evaluation_->run(model); });
  for (const auto& [key, value] : results.metrics) trainer.report(key, value);
  return !results.metrics.empty();
}

}  // namespace rhea
