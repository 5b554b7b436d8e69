#include "rhea/framework/train/step.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/metrics/readback.h"
#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/kernels/attention/attention.h"
#include "rhea/kernels/multi_tensor/multi_tensor.h"

namespace rhea {
namespace {

ExpertDispatchOptions dispatch_for(const Options& options) {
  using Mode = ExpertDispatchOptions::Mode;
  ExpertDispatchOptions dispatch = options.parallelism.dispatch;
  if (dispatch.mode == Mode::kAuto && options.compile.cuda_graph == Toggle::kOn) dispatch.mode = Mode::kFixed;
  return dispatch;
}

}  // namespace

TrainStep::TrainStep(const Options& options, const ParallelDims& dims, at::Device device, at::ScalarType dtype)
    : model_name_(options.model.name),
      max_norm_(options.training.max_norm),
      documents_(options.training.documents),
      plan_(options.training.batch_plan(dims)),
      context_{dims,
               device,
               dtype,
               static_cast<uint64_t>(options.debug.seed),
               std::max(options.training.seq_len, options.validation.seq_len.value_or(0)),
               dispatch_for(options)},
      model_(options.model.factory->build(context_)),
      executor_(*model_, {options.activation_checkpoint, options.parallelism.reshard_after_forward,
                          options.compile.buckets_blocks(), options.training.loss_chunk_tokens}),
      optimizer_(model_->parameters(), options.optimizer, dims),
      scaler_(options.grad_scaler, dtype, device),
      batch_(at::empty(plan_.shape(), context_.options().dtype(at::kLong))),
      schedule_(batch_.new_empty({4}, at::kFloat)) {
  if (const int64_t vocab_size = model_->head().vocab_size(); documents_.separator >= vocab_size)
    throw InputError("training.document_separator must be below model.vocab_size ", vocab_size);
  int64_t results = kStepResults;
  for (const MixtureOfExperts* layer : sparse_layers(*model_)) results += layer->statistics_size();
  results_ = batch_.new_empty({results}, at::kDouble);
  options.metrics.norms.mark_tracked(model_->parameters());
}

void TrainStep::set_inputs(const Tensor& batch, const ScheduleFactors& factors, Flags flags) {
  const Tensor schedule =
      at::empty(schedule_.sizes(), at::TensorOptions(at::kFloat).pinned_memory(schedule_.is_cuda()));
  std::ranges::copy(
      std::array{factors.lr, factors.weight_decay, flags.keep_updates ? 1.0 : 0.0, flags.stop ? 1.0 : 0.0},
      schedule.data_ptr<float>());
  schedule_.copy_(schedule, /*non_blocking=*/true);
  batch_.copy_(batch, /*non_blocking=*/true);
}

Batch TrainStep::batch_of(const Tensor& tokens, const Tensor& grad_scale) const {
  Batch batch{tokens, grad_scale};
  if (documents_.separator) batch.attention_mask = kernels::document_mask(documents_.number(tokens), context_.dtype);
  return batch;
}

Tensor TrainStep::evaluate(const Tensor& tokens, const Tensor& labels) {
  const auto capacity = std::exchange(context_.expert_dispatch.capacity_factor, std::nullopt);
  Tensor loss = executor_.evaluate(batch_of(tokens, {}), labels);
  context_.expert_dispatch.capacity_factor = capacity;
  return loss;
}

Tensor TrainStep::compute_gradients() {
  const Activity activity("the model " + model_name_);
  const Tensor tokens = batch_[0];
  const Tensor labels = batch_[1];
  const Tensor valid = (labels >= 0).sum().view({1});
  context_.dims.batch.all_reduce(valid);
  const Tensor per_token = valid.clamp_min(1).to(at::kFloat).reciprocal();
  const Tensor grad_scale = scaler_.scale() * per_token;

  for (Weight* weight : model_->weights()) weight->forget_gradient();
  Tensor loss = per_token.new_zeros({1});
  for (int64_t i = 0; i < plan_.micro_batches; ++i) {
    loss +=
        executor_.forward_backward(batch_of(tokens[i], grad_scale), labels[i], /*last=*/i + 1 == plan_.micro_batches);
  }
  return loss * per_token;
}

/// Every copy of a shard is read, so that a non-finite value on any rank is seen, and each counts for its fraction.
Tensor TrainStep::share_of_squared_norm(const Tensor& inverse_scale) {
  std::map<int, Tensors> by_copies;
  for (const Parameter* parameter : model_->parameters()) {
    if (parameter->has_grad)
      by_copies[context_.dims.world.size() / parameter->layout().shards()].push_back(parameter->grad.local());
  }
  Tensor share = at::zeros_like(inverse_scale);
  for (const auto& [copies, grads] : by_copies) {
    share.add_(multi_tensor_l2_norm(grads, inverse_scale, scaler_.found_inf()).total.square(), 1.0 / copies);
  }
  return share;
}

void TrainStep::update(const Tensor& loss) {
  constexpr double kClipEps = 1e-6;
  const at::NoGradGuard no_grad;
  const Tensor inverse_scale = scaler_.inverse_scale();
  const Tensor squares = share_of_squared_norm(inverse_scale);
  const Tensors schedule = schedule_.split(1);
  const Tensor totals = at::cat({loss, squares, scaler_.found_inf().to(at::kFloat), schedule[3]});
  context_.dims.world.all_reduce(totals);
  const Tensors total = totals.split(1);
  const Tensor grad_norm = total[1].sqrt();
  scaler_.found_inf().copy_((total[2] != 0) | ~(total[0] + grad_norm).isfinite());

  // Clipping compares the unscaled norm; the optimizer applies both factors as it reads the gradient.
  const Tensor grad_factor =
      max_norm_ > 0 ? inverse_scale * (max_norm_ / (grad_norm + kClipEps)).clamp_max(1) : inverse_scale;
  optimizer_.step({grad_factor, scaler_.found_inf(), schedule[0], schedule[1], schedule[2]});

  results_.slice(0, kLoss, kSkipped).copy_(at::cat({total[0], grad_norm, scaler_.scale(), total[3]}));
  Tensors statistics;
  for (const MixtureOfExperts* layer : sparse_layers(*model_))
    statistics.push_back(layer->end_step(scaler_.found_inf()));
  if (!statistics.empty()) results_.slice(0, kStepResults).copy_(at::cat(statistics));
  scaler_.update();
  results_.slice(0, kSkipped, kStepResults).copy_(at::cat({scaler_.skipped(), scaler_.consecutive_skips()}));
}

}  // namespace rhea
