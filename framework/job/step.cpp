#include "rhea/framework/job/step.h"

#include <ATen/ATen.h>

#include <cstring>

#include "rhea/framework/base/error.h"
#include "rhea/framework/data/source.h"
#include "rhea/framework/optim/qk_clip.h"
#include "rhea/kernels/common/beside_collectives.h"
#include "rhea/kernels/multi_tensor/multi_tensor.h"

namespace rhea {
namespace {

Tensor run_forward(const ForwardPasses& passes, const Tensor& tokens, const Tensor& labels,
                   const OptionalTensor& scores) {
  const Context& context = passes.context;
  const int64_t size = context.dims.pp.size() > 1 ? passes.micro_batch_size : tokens.size(0);
  const auto micro_batch = [&](int i) {
    const auto rows = [&](const Tensor& all) { return all.slice(0, i * size, (i + 1) * size); };
    Batch batch = make_batch(rows(tokens), rows(labels.reshape_as(tokens)),
                             scores ? DocumentOptions() : passes.documents, context);
    if (scores) batch.token_scores = rows(*scores);
    return batch;
  };
  return passes.pipeline.evaluate(micro_batch, static_cast<int>(ceil_div(tokens.size(0), size)));
}

}  // namespace

Batch make_batch(const Tensor& tokens, const Tensor& labels, const DocumentOptions& documents, const Context& context) {
  Batch batch{.tokens = tokens, .labels = labels, .cp = context.dims.cp};
  if (!documents.separator && !documents.are_marked) return batch;
  const Tensor numbers = documents.number(tokens, labels);
  batch.documents.emplace(numbers != at::cat({numbers.slice(1, 0, 1), numbers.slice(1, 0, -1)}, 1));
  if (!documents.are_marked) return batch;
  batch.labels = labels.clamp_min(kIgnoredLabel);  // A model's loss may know only that one.
  const Tensor ends = (labels == kEndOfDocument).to(at::kInt);
  const Tensor all_ends = ends.sum(1, /*keepdim=*/true);
  batch.padding = (ends.cumsum(1, at::kInt) - ends == all_ends) & (all_ends > 0);
  return batch;
}

Tensor ForwardPasses::loss(const Tensor& tokens, const Tensor& labels) const {
  return run_forward(*this, tokens, labels, std::nullopt);
}

Tensor ForwardPasses::scores(const Tensor& tokens, const Tensor& labels) const {
  const Tensor scores = tokens.new_zeros({tokens.size(0), tokens.size(1), 2}, at::kFloat);
  run_forward(*this, tokens, labels, scores);
  return scores;
}

namespace {

/// What the ranks add up, in one all-reduce, before they can update.
struct Totals {
  float loss, squared_norm, overflows, stop_votes;
};

/// The start of TrainStep::results(). The statistics of the model's step hooks follow it.
struct Results {
  double loss, grad_norm, loss_scale, stop_votes, skipped, consecutive_skips, spikes;
};

using DeviceResults = DeviceStruct<Results, double>;

Context complete(Context context, const Options& options, const Partition& partition, FirstWeights first_weights) {
  context.first_weights = first_weights;
  context.recipe = options.recipe(context.dims);
  context.placements = partition.placements();
  return context;
}

std::unique_ptr<Model> build_to_train(const ModelOptions& options, const Context& context) {
  std::unique_ptr<Model> model = options.build(context);
  context.tuning.check(*model);
  return model;
}

}  // namespace

TrainStep::TrainStep(const Options& options, const ParallelDims& dims, at::Device device, at::ScalarType dtype,
                     FirstWeights first_weights)
    : model_name_(options.model.name),
      max_norm_(options.training.max_norm),
      documents_(options.training.documents),
      plan_(options.batch_plan(dims)),
      partition_(options.model, options.parallelism.pipeline, options.activation_checkpoint,
                 options.training_context(dims, device, dtype), plan_.micro_batches),
      context_(complete(options.training_context(dims, device, dtype), options, partition_, first_weights)),
      model_(build_to_train(options.model, context_)),
      pipeline_(*model_, partition_, options.stage_options()),
      optimizer_(model_->parameters(), options.optimizer, dims, Transfer(options.mup, *model_)),
      metrics_(*model_, optimizer_.metrics()),
      scaler_(options.grad_scaler, dtype, device),
      inputs_(device),
      batch_(at::empty(plan_.shape(), context_.options().dtype(at::kLong))) {
  context_.recipe->allocate(device);
  samples_ = batch_.new_zeros({plan_.micro_batches, plan_.size});
  if (options.training.spikes.factor) spike_guard_.emplace(options.training.spikes, device);
  if (const int64_t vocab_size = model_->head().vocab_size(); documents_.separator >= vocab_size)
    throw InputError("training.document_separator must be below model.vocab_size ", vocab_size);
  int64_t results = DeviceResults::kFields;
  for (const StepHook* hook : modules_of<StepHook>(*model_)) results += hooks_.emplace_back(hook)->statistics_size();
  if (metrics_.statistics_size() > 0) results += hooks_.emplace_back(&metrics_)->statistics_size();
  results_ = batch_.new_empty({results}, at::kDouble);
  if (options.parallelism.keep) pipeline_.keep_between_passes(*options.parallelism.keep);
  options.metrics.norms.mark_tracked(trained_of(model_->parameters()));
  if (options.optimizer.qk_clip.threshold)
    optimizer_.add_constraint(QkClip(*model_, optimizer_, options.optimizer.qk_clip));
  Partition(partition_).set_micro_batches(options.batch_plan_at(1, dims).micro_batches);  // It checks them.
}

void TrainStep::set_micro_batches(int64_t count) {
  partition_.set_micro_batches(plan_.micro_batches = count);
  pipeline_.reschedule();
  batch_ = batch_.new_empty(plan_.shape());
  samples_ = batch_.new_zeros({count, plan_.size});
}

void TrainStep::run() {
  const kernels::BesideCollectives beside(context_.dims.world.size() > 1);
  update(compute_gradients());
}

void TrainStep::set_inputs(const Tensor& batch, const StepInputs& inputs, int64_t first_sample) {
  inputs_.set(inputs);
  batch_.copy_(batch, /*non_blocking=*/true);
  Tensor own = samples_.view(-1);  // Each data-parallel rank reads one run of the samples.
  const int64_t first = first_sample + context_.dims.batch.rank() * own.size(0);
  at::arange_out(own, first, first + own.size(0), /*step=*/1);
}

std::map<std::string, Tensor> TrainStep::scaling_state() const {
  std::map<std::string, Tensor> state = scaler_.state();
  state.merge(context_.recipe->state());
  if (spike_guard_) state["spike_guard"] = spike_guard_->state();
  return state;
}

// The loss is the mean over the valid tokens of all ranks and micro-batches. They are counted first, so the gradient of
// each token's loss is known before the first pass: the loss scale / the count.
Tensor TrainStep::compute_gradients() {
  const Activity activity("the model " + model_name_);
  const Tensor tokens = batch_[0];
  const Tensor labels = batch_[1];
  const Tensor valid = (labels >= 0).sum().view({1});
  context_.dims.batch.all_reduce(valid);
  const Tensor per_token = valid.clamp_min(1).to(at::kFloat).reciprocal();
  const Tensor grad_scale = scaler_.scale() * per_token;

  context_.recipe->start_step(context_.dims.world);
  for (Weight* weight : model_->weights()) weight->forget_gradient();
  for (const StepHook* hook : hooks_) hook->start_step();
  const auto micro_batch = [&](int i) {
    Batch batch = make_batch(tokens[i], labels[i], documents_, context_);
    batch.samples = samples_[i];
    batch.grad_scale = grad_scale;
    return batch;
  };
  return per_token * pipeline_.train(micro_batch, per_token);
}

/// Every copy of a shard is read, so that a non-finite value on any rank is seen, and each counts for its fraction.
Tensor TrainStep::share_of_squared_norm(const Tensor& inverse_scale) {
  std::map<std::pair<int, at::ScalarType>, Tensors> alike;
  for (const Parameter* parameter : model_->parameters()) {
    const Tensor& grad = parameter->grad.local();
    if (parameter->has_grad)
      alike[{parameter->layout().copies(context_.dims.world), grad.scalar_type()}].push_back(grad);
  }
  Tensor share = at::zeros_like(inverse_scale);
  for (const auto& [kind, grads] : alike) {
    share.add_(multi_tensor_l2_norm(grads, inverse_scale, scaler_.found_inf()).total.square(), 1.0 / kind.first);
  }
  return share;
}

void TrainStep::update(const Tensor& loss) {
  constexpr double kClipEps = 1e-6;
  const at::NoGradGuard no_grad;
  const Tensor& skip = scaler_.found_inf();
  const Tensor inverse_scale = scaler_.inverse_scale();
  const DeviceStruct<Totals> totals(context_.device);
  totals.set(&Totals::loss, loss);
  totals.set(&Totals::squared_norm, share_of_squared_norm(inverse_scale));
  context_.recipe->flag_overflow(skip);
  totals.set(&Totals::overflows, skip);
  totals.set(&Totals::stop_votes, inputs_[&StepInputs::stop]);
  context_.dims.world.all_reduce(totals.tensor());
  const Tensor grad_norm = totals[&Totals::squared_norm].sqrt();
  skip.copy_((totals[&Totals::overflows] != 0) | ~(totals[&Totals::loss] + grad_norm).isfinite());
  // A spike leaves the weights alone too, but it is no overflow to the loss scale or to the recipe's scales.
  const Tensor skips_update = spike_guard_ ? skip + spike_guard_->judge(grad_norm, skip) : skip;

  // Clipping compares the unscaled norm; the optimizer applies both factors as it reads the gradient.
  inputs_.set(&StepInputs::grad_factor,
              max_norm_ > 0 ? inverse_scale * (max_norm_ / (grad_norm + kClipEps)).clamp_max(1) : inverse_scale);
  inputs_.set(&StepInputs::skip, skips_update);
  optimizer_.step(DeviceStruct<kernels::UpdateControl>(inputs_.tensor()));
  context_.recipe->end_step(context_.dims.world, skip);
  Tensors statistics;
  for (const StepHook* hook : hooks_) statistics.push_back(hook->end_step(skips_update));
  if (!statistics.empty()) results_.slice(0, DeviceResults::kFields).copy_(at::cat(statistics));

  const DeviceResults results(results_);
  results.set(&Results::loss, totals[&Totals::loss]);
  results.set(&Results::grad_norm, grad_norm);
  results.set(&Results::stop_votes, totals[&Totals::stop_votes]);
  results.set(&Results::loss_scale, scaler_.scale());
  scaler_.update();
  results.set(&Results::skipped, scaler_.skipped());
  results.set(&Results::consecutive_skips, scaler_.consecutive_skips());
  if (spike_guard_) results.set(&Results::spikes, spike_guard_->spikes());
}

void TrainStep::read_results(std::span<const double> results, StepMetrics& metrics) const {
  Results own{};
  std::memcpy(&own, results.data(), sizeof(own));
  metrics.loss = own.loss;
  metrics.grad_norm = own.grad_norm;
  metrics.loss_scale = own.loss_scale;
  metrics.stop_requested = own.stop_votes > 0;
  metrics.skipped = static_cast<int64_t>(own.skipped);
  metrics.consecutive_skips = static_cast<int64_t>(own.consecutive_skips);
  if (spike_guard_) metrics.spikes = static_cast<int64_t>(own.spikes);
  results = results.subspan(DeviceResults::kFields);
  for (const StepHook* hook : hooks_) {
    hook->add_to_metrics(results.first(hook->statistics_size()), metrics);
    results = results.subspan(hook->statistics_size());
  }
}

}  // namespace rhea
