#include "rhea/framework/optim/matrix_updater.h"

#include <ATen/ATen.h>

#include <list>
#include <set>

#include "rhea/framework/optim/matrix_stack.h"
#include "rhea/kernels/matrix_step/matrix_step.h"

namespace rhea {
namespace {

using Run = MatrixStack::Run;

/// Overlaps the exchanges of consecutive batches of matrices with their transforms. While one batch is transformed, the
/// next is on its way to the owners, and the one before on its way back.
class Conveyor {
 public:
  /// What is left to do for a batch whose exchange has started.
  struct Batch {
    std::function<void()> transform, finish;
  };

  /// A batch that does not travel is finished at once, which takes less memory.
  void add(Batch batch, bool travels) {
    if (travels) return advance(std::move(batch));
    batch.transform();
    batch.finish();
  }

  void drain() {
    advance({});
    advance({});
  }

 private:
  void advance(Batch next) {
    if (arriving_.transform) arriving_.transform();
    if (leaving_.finish) leaving_.finish();
    leaving_ = std::exchange(arriving_, std::move(next));
  }

  Batch arriving_, leaving_;
};

std::vector<Run> batches_with_gradients(const MatrixStack& stack) {
  return stack.batches([&](int64_t p) { return stack.parameters()[p]->has_grad; });
}

/// Starts the exchange of a batch, and leaves the rest to the conveyor. `apply` gets this rank's parts of the results.
void exchange(const MatrixStack& stack, Run run, Matrices x, const Tensors& state,
              const std::function<Tensor(Matrices)>& transform, const std::function<void(Tensor)>& apply,
              Conveyor& conveyor) {
  const ExchangeGroup& group = stack.exchange();
  const Shape runs = stack.runs_of_owners(run);
  const auto under_way = std::make_shared<MatrixExchange>(std::move(x), group, runs);
  const auto finish = [&stack, &group, runs, under_way, state, apply] {
    Tensor u = under_way->finish();
    for (size_t s = 0; s < state.size(); ++s) {
      if (stack.plan().states[s].kind == MatrixPlan::State::Kind::kPerRow) share_from_owners(state[s], group, runs);
    }
    apply(std::move(u));
  };
  conveyor.add({[under_way, transform] { under_way->transform(transform); }, finish}, group.holders.size() > 1);
}

void step_batch(const MatrixStack& stack, Run run, const GroupStep& group, Conveyor& conveyor) {
  const MatrixRule& rule = stack.rule();
  const auto batch = std::make_shared<MatrixBatch>(stack.batch(run, group));
  const auto apply = [&stack, &rule, batch, run](Tensor u) {
    const Matrices direction(rule.finish(std::move(u), *batch).contiguous(), stack.layout());
    std::vector<kernels::UpdateTarget> targets(run.count);
    for (int64_t i = 0; i < run.count; ++i)
      targets[i] = stack.cohort().target(*batch->parameters[i], batch->offsets[i]);
    kernels::apply_directions(targets, direction.values, static_cast<float>(stack.plan().scale),
                              stack.cohort().args(batch->control));
    rule.after_update(*batch);
    stack.store(*batch);
  };
  Matrices x = rule.prepare(*batch);
  if (!stack.is_exchanged()) return apply(x.values.numel() == 0 ? x.values : rule.transform(std::move(x), *batch));
  const auto transform = [&rule, own = stack.owned(run, *batch)](Matrices wholes) {
    return rule.transform(std::move(wholes), own);
  };
  exchange(stack, run, std::move(x), batch->state, transform, apply, conveyor);
}

/// For a rule that may not run on meta tensors: the exchange, and the scratch memory of an orthogonalizer.
void imitate_batch(const MatrixStack& stack, Run run, const GroupStep& group, Conveyor& conveyor) {
  const Shape& part = stack.layout().box().sizes;
  const at::TensorOptions options = at::TensorOptions(at::kMeta).dtype(stack.plan().dtype);
  const auto transform = [&stack, options](const Matrices& x) {
    const Tensor workspace = at::empty({x.values.size(0), stack.workspace_elements()}, options);
    return x.values;
  };
  const Tensors state = stack.batch(run, group).state;
  Matrices x(at::empty({run.count, part[0], part[1]}, options), stack.layout());
  if (stack.is_exchanged()) exchange(stack, run, std::move(x), state, transform, [](const Tensor& /*u*/) {}, conveyor);
}

/// Calls the rule's refresh when a parameter has had a number of updates that it asks for.
///
/// Only the device knows which steps were skipped. The host counts as if none were, so it is never behind, and reads
/// the true counts only when a refresh may be due.
class Refresher {
 public:
  explicit Refresher(const MatrixStack& stack) : stack_(stack) {}

  /// Before the first step of this process, whose state may come from a checkpoint.
  void begin() { known_ = at_most_ = read_counts(); }

  void after_step(const GroupStep& group) {
    const auto is_due = [&](int64_t updates) { return stack_.rule().refreshes_after(updates); };
    bool may_be_due = false;
    for (size_t p = 0; p < at_most_.size(); ++p)
      may_be_due = (stack_.parameters()[p]->has_grad && is_due(++at_most_[p])) || may_be_due;
    if (!may_be_due) return;
    const Shape before = std::exchange(known_, at_most_ = read_counts());
    for (const int64_t updates : std::set(known_.begin(), known_.end())) {
      if (is_due(updates))
        refresh(updates, group, [&](int64_t p) { return known_[p] == updates && before[p] < updates; });
    }
  }

  void refresh(int64_t updates, const GroupStep& group, const std::function<bool(int64_t)>& is_wanted) const {
    for (const Run run : stack_.batches(is_wanted)) {
      const MatrixBatch batch = stack_.batch(run, group);
      if (const MatrixBatch own = stack_.owned(run, batch); !own.parameters.empty())
        stack_.rule().refresh(own, updates);
      stack_.store(batch);
    }
  }

 private:
  Shape read_counts() const {
    if (!stack_.counts()) return {};
    const Tensor counts = stack_.counts()->tensor().to(at::kCPU, at::kLong);
    return {counts.const_data_ptr<int64_t>(), counts.const_data_ptr<int64_t>() + counts.numel()};
  }

  const MatrixStack& stack_;
  Shape known_, at_most_;
};

/// The first few numbers of updates after which a rule refreshes.
Shape first_refreshes(const MatrixRule& rule) {
  constexpr int64_t kSearched = 100'000;
  Shape found;
  for (int64_t updates = 1; updates <= kSearched && found.size() < 2; ++updates) {
    if (rule.refreshes_after(updates)) found.push_back(updates);
  }
  return found;
}

/// Tries start_state() on a scratch state. One that then differs from weight to weight is taken to come from them.
bool first_state_varies(const MatrixStack& stack, const GroupStep& group) {
  const std::vector<Run> runs = stack.batches([](int64_t /*p*/) { return true; });
  if (runs.empty()) return false;
  MatrixBatch batch = stack.batch(runs[0], group);
  Tensors per_weight;
  for (size_t s = 0; s < batch.state.size(); ++s) {
    if (!batch.state[s].defined()) continue;
    const MatrixPlan::State& state = stack.plan().states[s];
    batch.state[s] = at::full_like(batch.state[s], state.start);
    if (state.kind == MatrixPlan::State::Kind::kPerWeight) per_weight.push_back(batch.state[s]);
  }
  stack.rule().start_state(batch);
  return std::ranges::any_of(per_weight, [](const Tensor& x) { return x.numel() > 0 && !at::equal(x.min(), x.max()); });
}

std::string stack_key(const Parameter& parameter) {
  std::string key = str(name_of(parameter.role), at::IntArrayRef(parameter.layout().global_shape()));
  for (const Cut& cut : parameter.layout().cuts()) key += cut.mesh.size() > 1 ? str(cut.axis, cut.mesh.name()) : "";
  for (const int rank : parameter.layout().placement().ranks) key += str(" ", rank);
  return parameter.compute.local().scalar_type() == at::kFloat ? key : key + " in 16 bits";
}

class MatrixUpdater final : public Updater {
 public:
  MatrixUpdater(const Cohorts& cohorts, const Parameter& first, const ParallelDims& dims)
      : rule_(dynamic_cast<const MatrixRule&>(*cohorts[0].rule)), first_(first), world_(dims.world) {
    for (const Cohort& cohort : cohorts) {
      std::map<std::string, Parameters> alike;
      for (Parameter* parameter : cohort.parameters) alike[stack_key(*parameter)].push_back(parameter);
      for (auto& entry : alike) stacks_.emplace_back(std::move(entry.second), cohort, dims);
    }
    // The largest states get their owners first. That evens out the memory, and the first rank has the most.
    stacks_.sort([](const MatrixStack& a, const MatrixStack& b) { return a.whole_elements() > b.whole_elements(); });
    std::map<std::string, int64_t> turns;
    for (MatrixStack& stack : stacks_) {
      stack.allocate(turns);
      if (stack.plan().counts_steps) refreshers_.emplace_back(stack);
      if (!stack.plan().counts_steps && !refreshes_.empty())
        throw InputError("the rule refreshes, so its plan must set counts_steps");
    }
    const Tensor& like = first.compute.local();
    for (const MatrixPlan::State& state : plan_.states)
      group_.state.push_back(like.new_full(state.shape, state.start, at::kFloat));
    group_.totals = like.new_zeros({plan_.totals}, at::kDouble);
    group_.world_size = world_.size();
    for (const auto& [name, reduction] : plan_.metrics) group_.metrics.try_emplace(name, name, reduction);
  }

  void start(const Tensor& control, bool has_loaded_state) override {
    group_.control = control;
    for (Refresher& refresher : refreshers_) refresher.begin();
    if (has_loaded_state) return;
    for (const MatrixStack& stack : stacks_) {
      for (const Run run : stack.batches([](int64_t /*p*/) { return true; })) {
        const MatrixBatch batch = stack.batch(run, group_);
        stack.rule().start_state(batch);
        stack.store(batch);
      }
    }
  }

  void step(const Tensor& control) override {
    group_.control = control;
    group_.totals.zero_();
    Conveyor conveyor;
    for (const MatrixStack& stack : stacks_) {
      if (stack.counts()) stack.counts()->count(control);
      const auto take = control.is_meta() && !runs_without_data(stack) ? imitate_batch : step_batch;
      for (const Run run : batches_with_gradients(stack)) take(stack, run, group_, conveyor);
    }
    conveyor.drain();
    if (plan_.totals > 0) world_.all_reduce(group_.totals);
    if (!control.is_meta()) rule_.end_step(group_);
  }

  bool refreshes() const override { return !refreshes_.empty(); }

  void refresh(const Tensor& control) override {
    group_.control = control;
    for (Refresher& refresher : refreshers_) refresher.after_step(group_);
  }

  void rehearse(const Tensor& control) override {
    step(control);
    for (const MatrixStack& stack : stacks_) {
      for (const int64_t updates : runs_without_data(stack) ? refreshes_ : Shape())
        Refresher(stack).refresh(updates, group_, [](int64_t /*p*/) { return true; });
    }
  }

  bool starts_from_weights(const Tensor& control) const override {
    if (control.is_meta()) return false;
    GroupStep group = group_;
    group.control = control;
    for (Tensor& state : group.state) state = state.clone();
    return std::ranges::any_of(stacks_, [&](const MatrixStack& stack) { return first_state_varies(stack, group); });
  }

  std::vector<StateTensor> state() const override {
    std::vector<StateTensor> all;
    for (const MatrixStack& stack : stacks_) stack.list_state(all);
    for (size_t s = 0; s < group_.state.size(); ++s) {
      all.push_back({str(first_.name, "/group/", plan_.states[s].name),
                     ShardedTensor::replicated(at::atleast_1d(group_.state[s]))});
    }
    return all;
  }

  std::vector<ModelMetric*> metrics() override {
    std::vector<ModelMetric*> all;
    all.reserve(group_.metrics.size());
    for (auto& entry : group_.metrics) all.push_back(&entry.second);
    return all;
  }

  Parameters offered() const override {
    Parameters all;
    for (const MatrixStack& stack : stacks_) {
      if (stack.plan().offers_weights) all.insert(all.end(), stack.parameters().begin(), stack.parameters().end());
    }
    return all;
  }

  void evaluate(const Parameter& parameter, const Tensor& shard, const Tensor& control) const override {
    GroupStep group = group_;
    group.control = control;
    for (const MatrixStack& stack : stacks_) {
      for (const Run run : stack.batches([&](int64_t p) { return stack.parameters()[p] == &parameter; })) {
        const MatrixBatch batch = stack.batch(run, group);
        const Tensor parts = Matrices(stack.rule().evaluated(batch), stack.layout()).values.flatten();
        shard.flatten().narrow(0, batch.offsets[0], parts.numel()).copy_(parts);
      }
    }
  }

 private:
  static bool runs_without_data(const MatrixStack& stack) {
    return stack.plan().runs_without_data || stack.whole_elements() > 0;
  }

  const MatrixRule& rule_;
  const Parameter& first_;
  Mesh world_;
  GroupPlan plan_ = rule_.group_plan();
  Shape refreshes_ = first_refreshes(rule_);
  GroupStep group_;
  std::list<MatrixStack> stacks_;
  std::vector<Refresher> refreshers_;
};

}  // namespace

std::unique_ptr<Updater> make_matrix_updater(const Cohorts& cohorts, const Parameter& first, const ParallelDims& dims) {
  return std::make_unique<MatrixUpdater>(cohorts, first, dims);
}

}  // namespace rhea
