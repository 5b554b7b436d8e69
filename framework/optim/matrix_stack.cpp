#include "rhea/framework/optim/matrix_stack.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/host_memory.h"
#include "rhea/framework/runtime/step_graph.h"

namespace rhea {
namespace {

using Kind = MatrixPlan::State::Kind;
using Reach = MatrixPlan::Reach;

int64_t fitting_in_scratch(int64_t bytes) {
  constexpr int64_t kScratchBytes = int64_t{1200} << 20;
  return std::max<int64_t>(1, kScratchBytes / bytes);
}

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

MatrixStack::MatrixStack(Parameters parameters, const Cohort& cohort, const ParallelDims& dims)
    : parameters_(std::move(parameters)),
      cohort_(cohort),
      dims_(dims),
      rule_(dynamic_cast<const MatrixRule&>(*cohort.rule)),
      plan_(rule_.plan(*parameters_[0])),
      view_(*parameters_[0], plan_.flatten) {
  const auto cuts_columns = [](const Cut& cut) { return cut.axis == 1; };
  is_exchanged_ = plan_.reach == Reach::kMatrix ||
                  (plan_.reach == Reach::kRow && std::ranges::any_of(view_.matrix.cuts(), cuts_columns));
  if (is_exchanged_) exchange_ = {holders(), dims.dp_replicate};
  for (const auto& [name, kind, shape, start, is_only_accumulated] : plan_.states) {
    if (std::ranges::count(plan_.states, name, &MatrixPlan::State::name) > 1 || (plan_.counts_steps && name == "step"))
      throw InputError("its plan names the state ", name, " twice");
    if ((kind == Kind::kPerRow && !is_exchanged_) || (kind == Kind::kWhole && plan_.reach != Reach::kMatrix))
      throw Error("the state ", name, " needs a rule that reaches whole matrices");
    if ((!shape.empty() && kind != Kind::kPerMatrix && kind != Kind::kWhole) ||
        std::ranges::any_of(shape, [](int64_t size) { return size < 1; })) {
      throw InputError("the state ", name, " cannot have the shape ", at::IntArrayRef(shape),
                       ". Only the kinds kPerMatrix and kWhole take one, with sizes of at least 1.");
    }
  }
}

/// Where ranks hold different matrices, such as experts, only those that share a matrix exchange it.
Mesh MatrixStack::holders() const {
  if (view_.leading_cuts.empty()) return dims_.model;
  if (view_.matrix.cuts().size() > 1)
    throw InputError(parameters_[0]->name, " is cut along three meshes, which matrix rules do not support");
  return view_.matrix.cuts().empty() ? Mesh() : view_.matrix.cuts()[0].mesh;
}

int64_t MatrixStack::whole_elements() const {
  int64_t elements = 0;
  for (const MatrixPlan::State& state : plan_.states)
    elements += state.kind == Kind::kWhole ? c10::multiply_integers(joined(view_.leading_shape, state.shape)) : 0;
  return elements;
}

void MatrixStack::allocate(std::map<std::string, int64_t>& turns) {
  if (whole_elements() > 0)
    deal_out(turns[str(holders().name(), at::ArrayRef<int>(parameters_[0]->layout().placement().ranks))]);
  if (plan_.counts_steps) counts_.emplace(parameters_);
  const int64_t count = std::ssize(parameters_) * view_.local_count;
  const Shape& part = view_.matrix.box().sizes;
  for (const auto& [name, kind, own_shape, start, is_only_accumulated] : plan_.states) {
    Shape shape = joined({kind == Kind::kWhole ? owned_before(count) : count}, own_shape);
    if (kind == Kind::kPerLocalRow) shape = {count, part[0]};
    if (kind == Kind::kPerRow) shape = {count, view_.matrix.global_shape()[0]};
    const Tensor& like = parameters_[0]->compute.local();
    if (kind != Kind::kPerWeight) {
      states_.push_back({like.new_full(shape, start, at::kFloat)});
      continue;
    }
    const auto& state = states_.emplace_back(cohort_.new_state(*parameters_[0], {count, part[0], part[1]}, count));
    for (int64_t i = 0; start != 0 && i < count; ++i)
      state.narrow(i, 1).store(like.new_full({1, part[0], part[1]}, start, at::kFloat));
  }
}

/// The replicas take turns first, since all of them wait for the longest run among them.
void MatrixStack::deal_out(int64_t& turn) {
  const int replicas = exchange_.replicas.size();
  const int64_t each = std::min(most_for_an_owner(), most_in_parts() / exchange_.size());
  round_ = exchange_.size() * std::max<int64_t>(1, each / std::max<int64_t>(1, view_.local_count));
  std::vector<std::tuple<int64_t, int, int64_t, Parameter*>> order;  // Round, owner and place.
  for (int64_t p = 0; p < std::ssize(parameters_); ++p, ++turn) {
    const int64_t owner = turn % replicas * exchange_.holders.size() + turn / replicas % exchange_.holders.size();
    order.emplace_back(p / round_, static_cast<int>(owner), p, parameters_[p]);
  }
  std::ranges::sort(order);
  parameters_.clear();
  for (const auto& [round, owner, place, parameter] : order) {
    owners_.push_back(owner);
    parameters_.push_back(parameter);
  }
}

/// Where a matrix, or the next that this rank owns, lies in the kWhole states.
int64_t MatrixStack::owned_before(int64_t matrix) const { return runs_of_owners({0, matrix})[exchange_.rank()]; }

Shape MatrixStack::runs_of_owners(Run run) const {
  if (owners_.empty()) return exchange_.even_runs(run.count);
  Shape runs(exchange_.size());
  for (int64_t i = run.first; i < run.first + run.count; ++i) ++runs[owners_[i / view_.local_count]];
  return runs;
}

int64_t MatrixStack::workspace_elements() const {
  const int64_t side = std::ranges::min(view_.matrix.global_shape());
  return std::max(view_.matrix.global_numel() + side * side, 5 * side * side);
}

// Both limits are the same on all ranks that exchange, since only global sizes enter. A rule with kWhole state is taken
// to need as much again, in fp32.
int64_t MatrixStack::most_for_an_owner() const {
  const int copies = exchange_.size() > 1 ? 2 : 1;
  const auto size = static_cast<int64_t>(at::elementSize(plan_.dtype));
  return fitting_in_scratch(size * (copies * view_.matrix.global_numel() + workspace_elements()) +
                            4 * whole_elements() / c10::multiply_integers(view_.leading_shape));
}

int64_t MatrixStack::most_in_parts() const {
  return fitting_in_scratch(static_cast<int64_t>(at::elementSize(plan_.dtype)) * 2 * view_.matrix.box_of(0).numel());
}

std::vector<MatrixStack::Run> MatrixStack::batches(const std::function<bool(int64_t)>& is_wanted) const {
  // One owner may have more of a round than fits, if a parameter has many experts.
  const bool is_even = owners_.empty() || view_.local_count <= most_for_an_owner();
  const int owners = is_even ? exchange_.size() : 1;
  const int64_t capacity = std::min(owners * most_for_an_owner(), most_in_parts());
  std::vector<Run> runs;
  for (int64_t p = 0; p < std::ssize(parameters_); ++p) {
    if (!is_wanted(p)) continue;
    int64_t first = p * view_.local_count;
    while (p + 1 < std::ssize(parameters_) && (p + 1) % round_ != 0 && is_wanted(p + 1)) ++p;
    for (const int64_t end = (p + 1) * view_.local_count; first < end; first += runs.back().count)
      runs.push_back({first, ceil_div(end - first, ceil_div(end - first, capacity))});  // Of nearly equal size.
  }
  return runs;
}

kernels::CompactTensor MatrixStack::part_of_state(size_t state, Run run) const {
  if (plan_.states[state].kind != Kind::kWhole) return states_[state].narrow(run.first, run.count);
  return {states_[state].data.slice(0, owned_before(run.first), owned_before(run.first + run.count))};
}

MatrixBatch MatrixStack::batch(Run run, const GroupStep& group) const {
  const auto [first, count] = run;
  const Box& part = view_.matrix.box();
  MatrixBatch batch{*parameters_[0], plan_, view_.matrix, {}, group.control};
  batch.group = &group;
  batch.cohort = &cohort_;
  batch.element_share = 1.0 / parameters_[0]->layout().copies(dims_.world);
  batch.matrix_share = batch.element_share / view_.matrix.shards();
  for (int64_t i = first; i < first + count; ++i) {
    const Parameter* parameter = batch.parameters.emplace_back(parameters_[i / view_.local_count]);
    const int64_t offset = batch.offsets.emplace_back(i % view_.local_count * part.numel());
    batch.grads.push_back(parameter->grad.local().flatten().narrow(0, offset, part.numel()).view(part.sizes));
  }
  for (size_t s = 0; s < states_.size(); ++s) {
    const kernels::CompactTensor& stored = batch.stored.emplace_back(part_of_state(s, run));
    if (plan_.states[s].is_only_accumulated) {
      batch.state.push_back(stored.data.scalar_type() == at::kFloat ? stored.data : Tensor());
      continue;
    }
    const Tensor state = stored.float32();
    batch.state.push_back(is_offloaded(state) ? state.clone() : state);  // A rule may read it many times.
  }
  if (counts_) {
    const Tensor of_each = counts_->tensor().view({-1, 1}).expand({-1, view_.local_count}).to(at::kFloat);
    batch.steps = of_each.reshape({-1, 1, 1}).narrow(0, first, count);
  }
  return batch;
}

void MatrixStack::store(const MatrixBatch& batch) const {
  const Tensor step = DeviceStruct<kernels::UpdateControl>(batch.control)[&kernels::UpdateControl::step];
  for (size_t s = 0; s < states_.size(); ++s) {
    if (batch.state[s].defined() && !batch.state[s].is_alias_of(states_[s].data))
      batch.stored[s].store(batch.state[s], step);
  }
}

MatrixBatch MatrixStack::owned(Run run, const MatrixBatch& batch) const {
  MatrixBatch own = batch;
  if (!is_exchanged_) return own;
  const Shape runs = runs_of_owners(run);
  const int rank = exchange_.rank();
  const auto first = batch.parameters.begin() + c10::sum_integers(runs.begin(), runs.begin() + rank);
  own.parameters.assign(first, first + runs[rank]);
  own.grads.clear();
  own.offsets.clear();
  own.element_share = own.matrix_share = batch.matrix_share * exchange_.size();
  for (size_t s = 0; s < states_.size(); ++s) {
    if (plan_.states[s].kind != Kind::kWhole && own.state[s].defined())
      own.state[s] = run_of(batch.state[s], runs, rank);
  }
  if (counts_) own.steps = run_of(batch.steps, runs, rank);
  return own;
}

Layout MatrixStack::state_layout(const MatrixPlan::State& state, int64_t parameter) const {
  const Layout& layout = parameters_[0]->layout();
  if (state.kind == Kind::kPerWeight) return layout;
  const int64_t leading = std::ssize(view_.leading_shape);
  const bool is_by_row = state.kind == Kind::kPerLocalRow || state.kind == Kind::kPerRow;
  Shape shape = joined(view_.leading_shape, is_by_row ? Shape{layout.global_shape()[leading]} : state.shape);
  if (shape.empty()) shape = {1};
  std::vector<Cut> cuts = layout.cuts();
  std::erase_if(cuts, [&](const Cut& cut) { return cut.axis >= leading + (state.kind == Kind::kPerLocalRow ? 1 : 0); });
  if (state.kind != Kind::kWhole) return {shape, cuts, layout.placement()};

  Placement owners{dims_.world, {}};  // More than one if the ranks hold different experts, or copies in a pipeline.
  for (int rank = 0; rank < dims_.world.size(); ++rank) {
    const int number = exchange_.replicas.rank_of(rank) * exchange_.holders.size() + exchange_.holders.rank_of(rank);
    if (layout.placement().includes(rank) && number == owners_[parameter]) owners.ranks.push_back(rank);
  }
  return {shape, cuts, owners};
}

void MatrixStack::list_state(std::vector<StateTensor>& all) const {
  for (int64_t p = 0; p < std::ssize(parameters_); ++p) {
    if (counts_) all.push_back(counts_->state(p));
    for (size_t s = 0; s < states_.size(); ++s) {
      const Layout layout = state_layout(plan_.states[s], p);
      const auto [data, scales] = part_of_state(s, {p * view_.local_count, view_.local_count});
      all.push_back(
          {parameters_[p]->name + "/" + plan_.states[s].name, {data.view(layout.box().sizes), layout, scales}});
    }
  }
}

}  // namespace rhea
