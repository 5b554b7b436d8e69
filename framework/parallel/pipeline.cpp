#include "rhea/framework/parallel/pipeline.h"

#include <ATen/ATen.h>

namespace rhea {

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
  reschedule();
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

void Pipeline::reschedule() {
  schedule_ = partition_.training_schedules().at(model_.context().dims.pp.rank());
  if (fsdp_.keeps() != ParallelismOptions::Keep::kWeightsAndGradients) return;
  std::erase_if(schedule_, [&](const Action& action) {
    return action.kind == Action::kReduce && action.micro_batch + 1 < partition_.micro_batches();
  });
}

Tensor Pipeline::train(const MicroBatches& micro_batches, const Tensor& token_weight) {
  const at::AutoGradMode recording(true);
  const bool is_cut = partition_.stages() > 1;
  const bool is_checked =
      std::exchange(is_first_step_, false) && (is_cut || options_.recompute.mode != RecomputeOptions::Mode::kNone);
  const auto check = is_checked ? std::make_unique<HandoverCheck>(model_) : nullptr;
  Tensor loss =
      ScheduleRun(*this, links_, micro_batches, partition_.micro_batches(), {.token_weight = token_weight}, check.get())
          .run(schedule_);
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
