#include "rhea/framework/train/trainer.h"

#include <ATen/ATen.h>

#include "rhea/framework/optim/optimizer.h"
#include "rhea/framework/runtime/set_for_now.h"
#include "rhea/framework/train/loop.h"

namespace rhea {

Trainer::Trainer(const Config& config, TrainerParts parts) : loop_(std::make_unique<Loop>(config, std::move(parts))) {}

Trainer::~Trainer() = default;

void Trainer::train() {
  const auto started = std::chrono::steady_clock::now();
  Logger& logger = *loop_->logger;
  if (loop_->is_complete()) {
    std::vector<Difference> changes = loop_->checkpoints->training_changes();
    std::erase_if(changes, [](const Difference& change) { return change.key == "training.steps"; });
    if (!changes.empty() && steps_taken() == loop_->resumed_at) {
      throw InputError(quote(options().job.dump_folder), " holds a finished run with other settings (",
                       to_string(changes), "). Use another job.dump_folder, or raise training.steps.");
    }
    logger.info("No step is left. Raise training.steps, or use another job.dump_folder.");
  }
  while (!is_done()) step();
  finish();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
  logger.info(loop_->is_complete() ? "Finished" : str("Stopped on request after step ", steps_taken(), ","), " in ",
              format_duration(elapsed.count()), "; the results are in ", options().job.dump_folder);
  if (const CheckpointOptions& o = options().checkpoint; !loop_->is_complete() && o.saves() && !o.resumes())
    logger.info("To go on from there, add --checkpoint.enable. Without it, the same command starts afresh.");
}

void Trainer::step() {
  loop_->telling_of_failure([&] { loop_->step(*this); });
}

void Trainer::flush() {
  loop_->telling_of_failure([&] {
    loop_->flush();
    if (dims().world.size() == 1) loop_->throw_if_failed_everywhere();
  });
}

void Trainer::save() {
  if (!options().checkpoint.resumes()) throw InputError("saving needs checkpoint.enable");
  loop_->save();
}

void Trainer::finish() {
  loop_->telling_of_failure([&] { loop_->finish(*this); });
}

void Trainer::defer_errors(const std::function<void()>& action) { loop_->errors.catch_from(action); }

void Trainer::request_stop() {
  loop_->stop_vote.request();
  loop_->stall_guard.hurry(loop_->meter.slowest_step_seconds());
}

void Trainer::request_stop_from_handler() { loop_->stop_vote.request(); }

bool Trainer::may_go_on() {
  loop_->stall_guard.renew(loop_->next_step(), metrics().step);
  loop_->stop_vote.hold_now(dims().world, loop_->device, steps_taken());
  return loop_->stop_vote.last_step() != steps_taken();
}

Tensor Trainer::evaluate(const Tensor& tokens, const Tensor& labels) {
  return loop_->evaluating(*this, [&](const ForwardPasses& passes) { return passes.loss(tokens, labels); });
}

Tensor Trainer::score(const Tensor& tokens, const Tensor& labels) {
  return loop_->evaluating(*this, [&](const ForwardPasses& passes) { return passes.scores(tokens, labels); });
}

void Trainer::with_evaluated_weights(const std::function<void()>& work) {
  if (loop_->has_evaluated_weights) return work();
  const c10::DeviceGuard guard(loop_->device);
  const EvaluatedWeights evaluated(optimizer());
  const auto in_place = set_for_now(loop_->has_evaluated_weights, true);
  work();
}

void Trainer::report(std::string key, double value) {
  if (!loop_->is_measuring) loop_->require_free_name(key);
  const bool is_late = loop_->late_reports && loop_->readback.size() == 0;
  (is_late ? *loop_->late_reports : loop_->readback.newest().extra).emplace_back(std::move(key), value);
}

const Parameter& Trainer::parameter(const std::string& name) const {
  const Parameters parameters = model().parameters();
  const auto found = std::ranges::find(parameters, name, &Parameter::name);
  if (found == parameters.end())
    throw InputError("the model has no parameter ", quote(name), ".", suggestion(name, names_of(parameters)));
  return **found;
}

Tensor Trainer::weight(const std::string& name) const {
  const c10::DeviceGuard guard(loop_->device);
  return parameter(name).master.gather().to(at::kFloat);
}

void Trainer::add(std::shared_ptr<Callback> callback) { loop_->add(std::move(callback), /*is_of_config=*/false); }

bool Trainer::is_done() const {
  return steps_taken() >= std::min(options().training.steps, loop_->stop_vote.last_step());
}
int64_t Trainer::steps_taken() const { return loop_->progress.step; }
const StepMetrics& Trainer::metrics() const { return loop_->meter.logged(); }
const Options& Trainer::options() const { return loop_->options; }
const ParallelDims& Trainer::dims() const { return loop_->dims; }
bool Trainer::is_captured() const { return loop_->graph->is_captured(); }
Model& Trainer::model() const { return loop_->train_step->model(); }
Optimizer& Trainer::optimizer() const { return loop_->train_step->optimizer(); }
GradScaler& Trainer::scaler() const { return loop_->train_step->scaler(); }

}  // namespace rhea
