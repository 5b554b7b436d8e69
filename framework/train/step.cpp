#include "rhea/framework/train/step.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include "rhea/framework/base/activity.h"
#include "rhea/framework/metrics/readback.h"
#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/kernels/attention/attention.h"
#include "rhea/kernels/float8/float8.h"
#include "rhea/kernels/multi_tensor/multi_tensor.h"

namespace rhea {
namespace {

ExpertDispatchOptions dispatch_for(const Options& options) {
  using Mode = ExpertDispatchOptions::Mode;
  ExpertDispatchOptions dispatch = options.parallelism.dispatch;
  if (dispatch.mode == Mode::kAuto && options.compile.cuda_graph == Toggle::kOn) dispatch.mode = Mode::kFixed;
  return dispatch;
}

/// What a step reads besides its batch, in this order.
enum Input : uint8_t { kLrFactor, kDecayFactor, kKeepUpdates, kStep, kStop, kInputs };

at::ScalarType matrix_gradient_dtype(const Options& options, const ParallelDims& dims, at::ScalarType dtype) {
  const bool is_summed = dims.world.size() > 1 || options.training.batch_plan(dims).micro_batches > 1;
  return dtype == at::kBFloat16 && !is_summed && !options.training.float32_gradients ? dtype : at::kFloat;
}

std::unique_ptr<Float8Scales> float8_scales(const TrainingOptions& options, const Mesh& tp) {
  if (!options.float8) return nullptr;
  if (options.local_batch_size * options.seq_len / tp.size() % kernels::kFloat8Multiple != 0) {
    throw InputError("training.float8 needs each TP rank's share of a pass to be a multiple of ",
                     kernels::kFloat8Multiple, " tokens, but a pass has ", options.local_batch_size, " x ",
                     options.seq_len);
  }
  return std::make_unique<Float8Scales>();
}

}  // namespace

TrainStep::TrainStep(const Options& options, const ParallelDims& dims, at::Device device, at::ScalarType dtype)
    : model_name_(options.model.name),
      max_norm_(options.training.max_norm),
      documents_(options.training.documents),
      plan_(options.training.batch_plan(dims)),
      float8_(float8_scales(options.training, dims.tp)),
      context_{dims,
               device,
               dtype,
               static_cast<uint64_t>(options.debug.seed),
               std::max(options.training.seq_len, options.validation.seq_len.value_or(0)),
               dispatch_for(options),
               matrix_gradient_dtype(options, dims, dtype),
               float8_.get()},
      model_(options.model.factory->build(context_)),
      executor_(*model_, {options.activation_checkpoint, options.parallelism.reshard_after_forward,
                          options.compile.buckets_blocks(), options.training.loss_chunk_tokens}),
      optimizer_(model_->parameters(), options.optimizer, dims),
      scaler_(options.grad_scaler, dtype, device),
      batch_(at::empty(plan_.shape(), context_.options().dtype(at::kLong))),
      schedule_(batch_.new_empty({kInputs}, at::kFloat)) {
  if (float8_) float8_->allocate(device);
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
  std::ranges::copy(std::array{factors.lr, factors.weight_decay, flags.keep_updates ? 1.0 : 0.0,
                               static_cast<double>(flags.step % (1 << 24)), flags.stop ? 1.0 : 0.0},
                    schedule.data_ptr<float>());
  schedule_.copy_(schedule, /*non_blocking=*/true);
  batch_.copy_(batch, /*non_blocking=*/true);
}

std::map<std::string, Tensor> TrainStep::scaling_state() const {
  std::map<std::string, Tensor> state = scaler_.state();
  if (float8_) state["float8_ranges"] = float8_->table();
  return state;
}

Batch TrainStep::batch_of(const Tensor& tokens, const Tensor& grad_scale) const {
  Batch batch{tokens, grad_scale};
  if (documents_.separator) batch.attention_mask = kernels::document_mask(documents_.number(tokens), context_.dtype);
  return batch;
}

Tensor TrainStep::evaluate(const Tensor& tokens, const Tensor& labels) {
  const auto restore = c10::make_scope_exit([this, before = context_] { context_ = before; });
  context_.is_training = false;
  context_.float8 = nullptr;
  context_.expert_dispatch.capacity_factor.reset();
  return executor_.evaluate(batch_of(tokens, {}), labels);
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
  std::map<std::pair<int, at::ScalarType>, Tensors> alike;
  for (const Parameter* parameter : model_->parameters()) {
    const Tensor& grad = parameter->grad.local();
    if (parameter->has_grad)
      alike[{context_.dims.world.size() / parameter->layout().shards(), grad.scalar_type()}].push_back(grad);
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
  const Tensor inverse_scale = scaler_.inverse_scale();
  const Tensor squares = share_of_squared_norm(inverse_scale);
  if (float8_) scaler_.found_inf().masked_fill_(float8_->overflowed(), 1);
  const Tensors schedule = schedule_.split(1);
  const Tensor totals = at::cat({loss, squares, scaler_.found_inf().to(at::kFloat), schedule[kStop]});
  context_.dims.world.all_reduce(totals);
  const Tensors total = totals.split(1);
  const Tensor grad_norm = total[1].sqrt();
  scaler_.found_inf().copy_((total[2] != 0) | ~(total[0] + grad_norm).isfinite());

  // Clipping compares the unscaled norm; the optimizer applies both factors as it reads the gradient.
  const Tensor grad_factor =
      max_norm_ > 0 ? inverse_scale * (max_norm_ / (grad_norm + kClipEps)).clamp_max(1) : inverse_scale;
  optimizer_.step({grad_factor, scaler_.found_inf(), schedule[kLrFactor], schedule[kDecayFactor],
                   schedule[kKeepUpdates], schedule[kStep]});
  if (float8_) float8_->end_step(context_.dims.world, scaler_.found_inf());

  results_.slice(0, kLoss, kSkipped).copy_(at::cat({total[0], grad_norm, scaler_.scale(), total[3]}));
  Tensors statistics;
  for (const MixtureOfExperts* layer : sparse_layers(*model_))
    statistics.push_back(layer->end_step(scaler_.found_inf()));
  if (!statistics.empty()) results_.slice(0, kStepResults).copy_(at::cat(statistics));
  scaler_.update();
  results_.slice(0, kSkipped, kStepResults).copy_(at::cat({scaler_.skipped(), scaler_.consecutive_skips()}));
}

}  // namespace rhea
