#include "rhea/framework/parallel/pipeline.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/runtime/step_graph.h"

namespace rhea {
namespace {

Json describe(const Boundary& message) {
  Json description = Json::object();
  for (const auto& [name, tensor] : message) {
    description[name] = {{"shape", tensor.sizes().vec()},
                         {"dtype", static_cast<int>(tensor.scalar_type())},
                         {"requires_grad", tensor.requires_grad()}};
  }
  return description;
}

/// Those with no element need not travel.
Tensors payload_of(const Boundary& message) {
  Tensors tensors;
  for (const auto& [name, tensor] : message) {
    if (tensor.numel() > 0) tensors.push_back(tensor.detach().contiguous());
  }
  return tensors;
}

std::string first_difference(const Json& a, const Json& b) {
  for (const Json* side : {&a, &b}) {
    for (const auto& item : side->items()) {
      if (a.value(item.key(), Json()) != b.value(item.key(), Json()))
        return item.key() == kStream ? "the residual stream" : "the side tensor " + quote(item.key());
    }
  }
  return "";
}

}  // namespace

void Links::send(const std::string& route, int rank, const Boundary& message) {
  for (const auto& [name, tensor] : message) {
    if (tensor.device() != device_)
      throw InputError("the side tensor ", quote(name), " is on ", tensor.device(), ", but the model on ", device_);
  }
  const Json description = describe(message);
  if (const auto [known, is_new] = descriptions_.emplace(route, description); is_new) {
    send_description(description, rank);
  } else if (known->second != description) {
    throw InputError(route, " differ from those of the first micro-batch, in ",
                     first_difference(known->second, description),
                     ". A pipeline needs the same names, shapes and dtypes every time.");
  }
  start(pp_.start_send(payload_of(message), rank));
}

Links::Incoming Links::receive(const std::string& route, int rank) {
  if (!descriptions_.contains(route)) descriptions_[route] = receive_description(rank);
  Boundary message;
  for (const auto& item : descriptions_[route].items()) {
    const Json& tensor = item.value();
    const auto options = at::device(device_).dtype(static_cast<at::ScalarType>(tensor["dtype"].get<int>()));
    message[item.key()] = at::empty(tensor["shape"].get<Shape>(), options).requires_grad_(tensor["requires_grad"]);
  }
  return {message, start(pp_.start_receive(payload_of(message), rank))};
}

/// First its length, and then its bytes.
void Links::send_description(const Json& description, int rank) {
  const std::vector<uint8_t> bytes = Json::to_cbor(description);
  for (const Tensor& part : {at::tensor(static_cast<int64_t>(bytes.size())), at::tensor(bytes)})
    start(pp_.start_send({copy_to_device(part, device_)}, rank));
}

Json Links::receive_description(int rank) const {
  const auto receive = [&](int64_t count, at::ScalarType dtype) {
    const Tensor buffer = copy_to_device(at::zeros({count}, dtype), device_);
    pp_.start_receive({buffer}, rank).wait();
    return copy_to_host(buffer);
  };
  const Tensor bytes = receive(receive(1, at::kLong).item<int64_t>(), at::kByte);
  return Json::from_cbor(bytes.const_data_ptr<uint8_t>(), bytes.const_data_ptr<uint8_t>() + bytes.numel());
}

int64_t Links::start(Pending transfer) {
  in_flight_.push_back(std::move(transfer));
  return started_++;
}

// On a GPU all transfers share one stream, so waiting for the earlier ones costs nothing.
void Links::wait_for(int64_t ticket) {
  while (!in_flight_.empty() && started_ - std::ssize(in_flight_) <= ticket) {
    in_flight_.front().wait();
    in_flight_.pop_front();
  }
}

SharedWeights::SharedWeights(const Module& model) : context_(model.context()) {
  for (Parameter* parameter : model.parameters()) {
    if (parameter->layout().placement().ranks.size() > 1) shared_.push_back({parameter});
  }
}

/// The optimizer leaves a parameter without a gradient alone, so all its copies must know whether any of them has one.
void SharedWeights::agree_on_gradients() {
  std::vector<int32_t> here;
  for (Shared& shared : shared_) {
    shared.has_grad_here = shared.parameter->has_grad;
    here.push_back(shared.has_grad_here ? 1 : 0);
  }
  Tensor counts = copy_to_device(at::tensor(here), context_.device);
  context_.dims.pp.all_reduce(counts);
  counts = copy_to_host(counts);
  for (size_t i = 0; i < shared_.size(); ++i) shared_[i].has_grad_anywhere = counts.const_data_ptr<int32_t>()[i] > 0;
}

void SharedWeights::sum_gradients() {
  if (shared_.empty()) return;
  if (!std::exchange(has_agreed_, true)) agree_on_gradients();
  Tensors on_all_ranks;
  Tensors on_both_ends;
  for (const auto& [parameter, has_grad_here, has_grad_anywhere] : shared_) {
    if (parameter->has_grad != has_grad_here) {
      throw InputError(parameter->name,
                       " is shared by the stages of a pipeline, so each must use it in every step or in ",
                       "none. Pipeline rank ", context_.dims.pp.rank(), " has changed its mind since the first step.");
    }
    const Placement& placement = parameter->layout().placement();
    if (!has_grad_anywhere || !placement.is_here()) continue;
    if (!std::exchange(parameter->has_grad, true)) parameter->grad.padded().zero_();
    if (parameter->grad.padded().numel() > 0)
      (placement.is_everywhere() ? on_all_ranks : on_both_ends).push_back(parameter->grad.padded());
  }
  context_.dims.pp.start_all_reduce(on_all_ranks).wait();
  context_.dims.pp_ends.start_all_reduce(on_both_ends).wait();
}

/// One run through a schedule: the passes in flight, and the messages that wait for their action.
class Pipeline::ScheduleRun {
 public:
  /// `check` may be null.
  ScheduleRun(Pipeline& pipeline, Links& links, const MicroBatches& micro_batches, int count, PassState start,
              HandoverCheck* check)
      : pipeline_(pipeline),
        links_(links),
        micro_batches_(micro_batches),
        count_(count),
        start_(std::move(start)),
        check_(check),
        loss_(at::zeros({}, pipeline.model_.context().options().dtype(at::kFloat))) {}

  Tensor run(const Schedule& schedule) {
    for (auto action = schedule.begin(); action != schedule.end(); ++action) {
      announce(action - schedule.begin());
      if (action->computes() && action->kind != Action::kForward) {
        const auto next = std::find_if_not(action + 1, schedule.end(), std::mem_fn(&Action::is_message));
        if (next != schedule.end() && next->kind == Action::kReduce)
          stage_of(*action).reduce_during(pass_of(*action), is_last(*action));
      }
      take(*action);
    }
    announce(std::ssize(schedule));
    links_.wait_for_all();
    return loss_;
  }

 private:
  void announce(int64_t place) const {
    if (pipeline_.on_action && at::GradMode::is_enabled()) pipeline_.on_action(place);
  }

  void take(const Action& action) {
    switch (action.kind) {
      case Action::kForward:
        return forward(action);
      case Action::kBackward:
      case Action::kBackwardInput:
        return backward(action);
      case Action::kBackwardWeights:
        stage_of(action).backward_weights(pass_of(action));
        return forget_pass(action);
      case Action::kReduce:
        return stage_of(action).reduce(is_last(action));
      case Action::kSendActivations:
      case Action::kSendGradients:
        return links_.send(route_of(action), peer_of(action), collect(receive_for(action)));
      case Action::kReceiveActivations:
      case Action::kReceiveGradients:
        mailbox_[action] = links_.receive(route_of(action), peer_of(action));
    }
  }

  void forward(const Action& action) {
    // The second micro-batch shows what a model reads of the one before, and the last what it keeps.
    HandoverCheck* check = action.micro_batch < 2 || is_last(action) ? check_ : nullptr;
    const auto [kind, stage, index] = action;
    std::unique_ptr<Pass> pass = stage_of(action).forward(
        micro_batches_(index), collect({Action::kReceiveActivations, stage, index}), start_, check);
    if (pass->loss.defined()) {
      loss_ += pass->loss;
    } else {
      mailbox_[receive_for({Action::kSendActivations, stage, index})] = {std::exchange(pass->outputs, {})};
    }
    if (at::GradMode::is_enabled()) passes_[{stage, index}] = std::move(pass);
  }

  void backward(const Action& action) {
    const auto [kind, stage, index] = action;
    Boundary grads = collect({Action::kReceiveGradients, stage, index});
    if (kind == Action::kBackward) {
      grads = stage_of(action).backward(pass_of(action), std::move(grads));
      forget_pass(action);
    } else {
      grads = stage_of(action).backward_input(pass_of(action), std::move(grads));
    }
    if (stage > 0) mailbox_[receive_for({Action::kSendGradients, stage, index})] = {std::move(grads)};
  }

  static Action receive_for(const Action& send) {
    return {send.kind == Action::kSendActivations ? Action::kReceiveActivations : Action::kReceiveGradients,
            send.peer_stage(), send.micro_batch};
  }

  /// Takes a message out of the mailbox, once it has arrived. The stages at the ends have none to take.
  Boundary collect(const Action& receive) {
    auto entry = mailbox_.extract(receive);
    if (entry.empty()) return {};
    links_.wait_for(entry.mapped().ticket);
    return std::move(entry.mapped().message);
  }

  std::string route_of(const Action& message) const {
    const bool is_forward = message.kind == Action::kSendActivations || message.kind == Action::kReceiveActivations;
    const int earlier = std::min(message.stage, message.peer_stage());
    // Evaluation's last micro-batch may be smaller than the others.
    const bool may_differ = !at::GradMode::is_enabled() && is_last(message);
    return str(is_forward ? "the activations" : "the gradients", " between the stages ", earlier, " and ", earlier + 1,
               may_differ ? " of the last micro-batch" : "");
  }

  Stage& stage_of(const Action& action) const { return pipeline_.stages_.at(action.stage); }
  Pass& pass_of(const Action& action) const { return *passes_.at({action.stage, action.micro_batch}); }
  void forget_pass(const Action& action) { passes_.erase({action.stage, action.micro_batch}); }
  int peer_of(const Action& message) const { return pipeline_.partition_.rank_of(message.peer_stage()); }
  bool is_last(const Action& action) const { return action.micro_batch == count_ - 1; }

  Pipeline& pipeline_;
  Links& links_;
  const MicroBatches& micro_batches_;
  int count_;
  PassState start_;  // Of each pass.
  HandoverCheck* check_;
  Tensor loss_;
  std::map<std::pair<int, int>, std::unique_ptr<Pass>> passes_;  // By stage and micro-batch.

  // Under the action that would receive it: a message that has been received, or that a stage of this rank has made. If
  // that one is for another stage of this rank, it is simply collected there.
  std::map<Action, Links::Incoming> mailbox_;
};

Pipeline::Pipeline(Model& model, const Partition& partition, StageOptions options)
    : model_(model),
      partition_(partition),
      options_(std::move(options)),
      fsdp_(model, options_),
      links_(model.context().dims.pp, model.context().device),
      shared_(model) {
  for (int stage = 0; stage < partition.stages(); ++stage) {
    if (partition.rank_of(stage) == model.context().dims.pp.rank())
      stages_.try_emplace(stage, model, fsdp_, options_, partition, stage);
  }
}

double Pipeline::bytes_to_keep(ParallelismOptions::Keep keep) {
  using enum ParallelismOptions::Keep;
  if (keep == kNothing || fsdp_.keeps() != kNothing || partition_.stages() > 1 || partition_.micro_batches() == 1)
    return 0;
  double bytes = 0;
  for (const Bucket* bucket : fsdp_.buckets())
    bytes += bucket->gathered_bytes() + (keep == kWeightsAndGradients ? bucket->whole_gradient_bytes() : 0);
  return bytes;
}

void Pipeline::keep_between_passes(ParallelismOptions::Keep keep) {
  if (bytes_to_keep(keep) == 0) return;
  fsdp_.keep_between_passes(keep);
  reschedule();
}

const Schedule& Pipeline::schedule() {
  if (schedule_) return *schedule_;
  Schedule schedule = partition_.training_schedules().at(model_.context().dims.pp.rank());
  if (fsdp_.keeps() == ParallelismOptions::Keep::kWeightsAndGradients) {
    std::erase_if(schedule, [&](const Action& action) {
      return action.kind == Action::kReduce && action.micro_batch + 1 < partition_.micro_batches();
    });
  }
  return schedule_.emplace(std::move(schedule));
}

Tensor Pipeline::train(const MicroBatches& micro_batches, const Tensor& token_weight) {
  const at::AutoGradMode recording(true);
  const bool is_cut = partition_.stages() > 1;
  const bool is_checked =
      std::exchange(is_first_step_, false) && (is_cut || options_.recompute.mode != RecomputeOptions::Mode::kNone);
  const auto check = is_checked ? std::make_unique<HandoverCheck>(model_) : nullptr;
  Tensor loss =
      ScheduleRun(*this, links_, micro_batches, partition_.micro_batches(), {.token_weight = token_weight}, check.get())
          .run(schedule());
  fsdp_.finish_step();
  if (check) check->require_nothing_kept();
  shared_.sum_gradients();
  return loss;
}

Tensor Pipeline::evaluate(const MicroBatches& micro_batches, int count) {
  const at::NoGradGuard no_grad;
  const Context& context = model_.context();
  Links links(context.dims.pp, context.device);  // The batch may have another shape each time.
  Tensor loss = ScheduleRun(*this, links, micro_batches, count, {.is_training = false}, nullptr)
                    .run(partition_.evaluation_schedules(count).at(context.dims.pp.rank()));
  fsdp_.release_all();
  return loss;
}

}  // namespace rhea
