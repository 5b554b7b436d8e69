#include "rhea/framework/optim/matrix_updater.h"

#include <ATen/ATen.h>

#include "rhea/framework/optim/matrix_rule.h"
#include "rhea/kernels/matrix_step/matrix_step.h"

namespace rhea {
namespace {

using Kind = MatrixPlan::State::Kind;
using Reach = MatrixPlan::Reach;

constexpr int64_t kScratchBytes = int64_t{1200} << 20;

/// A parameter's layout as a number of matrices, and the layout of one.
struct MatrixView {
  MatrixView(const Parameter& parameter, bool flatten) : matrix({0, 0}, {}) {
    const Shape& shape = parameter.layout().global_shape();
    flatten = flatten || shape.size() == 1;
    leading_axes = flatten ? 0 : std::ssize(shape) - 2;
    std::vector<Cut> cuts;
    for (const Cut& cut : parameter.layout().cuts()) {
      if (cut.mesh.size() == 1) continue;
      if (cut.axis > leading_axes && std::ssize(shape) > leading_axes + 2) {
        throw InputError(parameter.name, " cannot be flattened, because ", cut.mesh.name(), " cuts its axis ",
                         cut.axis);
      }
      if (cut.axis < leading_axes) leading_cuts.push_back(cut);
      if (cut.axis >= leading_axes) cuts.push_back({cut.axis - leading_axes, cut.mesh});
    }
    matrix = Layout({shape[leading_axes], c10::multiply_integers(shape.begin() + leading_axes + 1, shape.end())}, cuts);
    const Shape& local = parameter.layout().box().sizes;
    local_count = c10::multiply_integers(local.begin(), local.begin() + leading_axes);
    if (!parameter.layout().placement().is_here()) local_count = 0;
  }

  Layout matrix;
  int64_t leading_axes, local_count;
  std::vector<Cut> leading_cuts;
};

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

/// The parameters with one role, shape and layout, placement included.
class Stack {
 public:
  Stack(Parameters parameters, const MatrixRule& rule, at::ScalarType state_type, const ParallelDims& dims)
      : parameters_(std::move(parameters)),
        rule_(rule),
        plan_(rule.plan(*parameters_[0])),
        view_(*parameters_[0], plan_.flatten) {
    const auto cuts_columns = [](const Cut& cut) { return cut.axis == 1; };
    exchanged_ = plan_.reach == Reach::kMatrix ||
                 (plan_.reach == Reach::kRow && std::ranges::any_of(view_.matrix.cuts(), cuts_columns));
    if (exchanged_) group_ = {holders(dims), dims.dp_replicate};
    for (const MatrixPlan::State& state : plan_.states) {
      if (std::ranges::count(plan_.states, state.name, &MatrixPlan::State::name) > 1)
        throw InputError("its plan names the state ", state.name, " twice");
      const Shape& part = view_.matrix.box().sizes;
      Shape shape{std::ssize(parameters_) * view_.local_count,
                  state.kind == Kind::kPerRow ? view_.matrix.global_shape()[0] : part[0]};
      if (state.kind == Kind::kPerWeight) shape.push_back(part[1]);
      if (state.kind == Kind::kPerRow && !exchanged_)
        throw Error("the state ", state.name, " needs a rule that reaches whole matrices");
      states_.push_back(
          parameters_[0]->master.local().new_zeros(shape, state.kind == Kind::kPerWeight ? state_type : at::kFloat));
    }
  }

  void step(const StepOptions& options, const Tensor& control, Conveyor& conveyor) {
    for_each_batch([&](int64_t first, int64_t count) {
      const auto batch = std::make_shared<MatrixBatch>(MatrixBatch{*parameters_[0], plan_, view_.matrix, {}, control});
      std::vector<kernels::UpdateTarget> targets;
      const Box& part = view_.matrix.box();
      for (int64_t i = first; i < first + count; ++i) {
        const Parameter& parameter = *parameters_[i / view_.local_count];
        const int64_t offset = i % view_.local_count * part.numel();
        batch->grads.push_back(parameter.grad.local().flatten().narrow(0, offset, part.numel()).view(part.sizes));
        targets.push_back(update_target(parameter, offset));
      }
      for (const Tensor& state : states_) batch->state.push_back(state.narrow(0, first, count).to(at::kFloat));
      const auto apply = [this, batch, targets, first, count, &options](Tensor u) {
        const Matrices direction(rule_.finish(std::move(u), *batch).contiguous(), view_.matrix);
        for (size_t s = 0; s < states_.size(); ++s) {
          if (states_[s].scalar_type() != at::kFloat)
            kernels::round_stochastically_into(states_[s].narrow(0, first, count), batch->state[s], batch->control);
        }
        kernels::apply_directions(targets, direction.values, static_cast<float>(plan_.scale),
                                  update_args(options, *parameters_[0], batch->control));
      };
      Matrices x = rule_.prepare(*batch);
      if (!exchanged_) return apply(x.values.numel() == 0 ? x.values : rule_.transform(std::move(x), *batch));
      const Box owned = group_.ownership(x.values.size(0)).box();
      MatrixBatch own{batch->example, plan_, view_.matrix, {}, control};
      for (const Tensor& state : batch->state) own.state.push_back(state.narrow(0, owned.offsets[0], owned.sizes[0]));
      const auto transform = [this, own](Matrices wholes) { return rule_.transform(std::move(wholes), own); };
      exchange(std::move(x), batch->state, transform, apply, conveyor);
    });
  }

  void rehearse(Conveyor& conveyor) const {
    for_each_batch([&](int64_t /*first*/, int64_t count) {
      const Shape& part = view_.matrix.box().sizes;
      const at::TensorOptions options = at::TensorOptions(at::kMeta).dtype(plan_.dtype);
      const auto transform = [this, options](const Matrices& x) {
        const Tensor workspace = at::empty({x.values.size(0), workspace_elements()}, options);
        return x.values;
      };
      Tensors widened;
      for (const Tensor& state : states_) widened.push_back(state.narrow(0, 0, count).to(at::kFloat));
      Matrices x(at::empty({count, part[0], part[1]}, options), view_.matrix);
      if (exchanged_) exchange(std::move(x), widened, transform, [](const Tensor& /*u*/) {}, conveyor);
    });
  }

  void list_state(std::vector<StateTensor>& all) const {
    for (size_t s = 0; s < states_.size(); ++s) {
      for (int64_t p = 0; p < std::ssize(parameters_); ++p) {
        const Layout layout = state_layout(plan_.states[s].kind);
        const Tensor values = states_[s].narrow(0, p * view_.local_count, view_.local_count).view(layout.box().sizes);
        all.push_back({parameters_[p]->name + "/" + plan_.states[s].name, {values, layout}});
      }
    }
  }

 private:
  /// Where ranks hold different matrices, such as experts, only those that share a matrix exchange it.
  Mesh holders(const ParallelDims& dims) const {
    if (view_.leading_cuts.empty()) return dims.model;
    if (view_.matrix.cuts().size() > 1)
      throw InputError(parameters_[0]->name, " is cut along three meshes, which matrix rules do not support");
    return view_.matrix.cuts().empty() ? Mesh() : view_.matrix.cuts()[0].mesh;
  }

  Layout state_layout(Kind kind) const {
    const Layout& layout = parameters_[0]->layout();
    if (kind == Kind::kPerWeight) return layout;
    std::vector<Cut> cuts = layout.cuts();
    std::erase_if(cuts,
                  [&](const Cut& cut) { return cut.axis >= view_.leading_axes + (kind == Kind::kPerRow ? 0 : 1); });
    return {{layout.global_shape().begin(), layout.global_shape().begin() + view_.leading_axes + 1},
            cuts,
            layout.placement()};
  }

  /// Starts the exchange of a batch, and leaves the rest to the conveyor. `apply` gets this rank's parts of the
  /// results.
  void exchange(Matrices x, const Tensors& state, const std::function<Tensor(Matrices)>& transform,
                const std::function<void(Tensor)>& apply, Conveyor& conveyor) const {
    const auto under_way = std::make_shared<MatrixExchange>(std::move(x), group_);
    const auto finish = [this, under_way, state, apply] {
      Tensor u = under_way->finish();
      for (size_t s = 0; s < state.size(); ++s) {
        if (plan_.states[s].kind == Kind::kPerRow) share_from_owners(state[s], group_);
      }
      apply(std::move(u));
    };
    conveyor.add({[under_way, transform] { under_way->transform(transform); }, finish}, group_.holders.size() > 1);
  }

  /// What an orthogonalizer needs beside one matrix: a second one and a small square, or five small squares.
  int64_t workspace_elements() const {
    const int64_t side = std::ranges::min(view_.matrix.global_shape());
    return std::max(view_.matrix.global_numel() + side * side, 5 * side * side);
  }

  /// The same on all ranks that exchange, since only global sizes enter.
  int64_t batch_capacity() const {
    const auto fitting = [&](int64_t elements) {
      return std::max<int64_t>(1, kScratchBytes / static_cast<int64_t>(elements * at::elementSize(plan_.dtype)));
    };
    const int64_t owners = int64_t{group_.holders.size()} * group_.replicas.size();
    const int64_t by_wholes =
        owners * fitting(view_.matrix.global_numel() * (owners > 1 ? 2 : 1) + workspace_elements());
    return std::min(by_wholes, fitting(2 * view_.matrix.box_of(0).numel()));
  }

  /// Cuts each run of parameters with a gradient into batches of nearly equal size.
  void for_each_batch(const std::function<void(int64_t first, int64_t count)>& function) const {
    for (int64_t p = 0, run = 0; p <= std::ssize(parameters_); ++p) {
      if (p < std::ssize(parameters_) && parameters_[p]->has_grad) continue;
      int64_t first = std::exchange(run, p + 1) * view_.local_count;
      const int64_t end = p * view_.local_count;
      while (first < end) {
        const int64_t count = ceil_div(end - first, ceil_div(end - first, batch_capacity()));
        function(first, count);
        first += count;
      }
    }
  }

  Parameters parameters_;
  const MatrixRule& rule_;
  MatrixPlan plan_;
  MatrixView view_;
  bool exchanged_;
  ExchangeGroup group_;
  Tensors states_;
};

std::string stack_key(const Parameter& parameter) {
  std::string key = str(name_of(parameter.role), at::IntArrayRef(parameter.layout().global_shape()));
  for (const Cut& cut : parameter.layout().cuts()) key += cut.mesh.size() > 1 ? str(cut.axis, cut.mesh.name()) : "";
  for (const int rank : parameter.layout().placement().ranks) key += str(" ", rank);
  return key;
}

class MatrixUpdater final : public Updater {
 public:
  MatrixUpdater(const Parameters& parameters, GroupOptions group, const ParallelDims& dims) : group_(std::move(group)) {
    std::map<std::string, Parameters> alike;
    for (Parameter* parameter : parameters) alike[stack_key(*parameter)].push_back(parameter);
    try {
      for (auto& entry : alike)
        stacks_.emplace_back(std::move(entry.second), dynamic_cast<const MatrixRule&>(*group_.rule),
                             state_dtype(group_.step), dims);
    } catch (const InputError& error) {
      throw InputError(group_.label, " (", group_.name, "): ", error.what());
    }
  }

  void step(const Tensor& control) override {
    Conveyor conveyor;
    for (Stack& stack : stacks_) stack.step(group_.step, control, conveyor);
    conveyor.drain();
  }

  void rehearse() override {
    Conveyor conveyor;
    for (const Stack& stack : stacks_) stack.rehearse(conveyor);
    conveyor.drain();
  }

  std::vector<StateTensor> state() const override {
    std::vector<StateTensor> all;
    for (const Stack& stack : stacks_) stack.list_state(all);
    return all;
  }

 private:
  GroupOptions group_;
  std::vector<Stack> stacks_;
};

}  // namespace

std::unique_ptr<Updater> make_matrix_updater(const Parameters& parameters, const GroupOptions& group,
                                             const ParallelDims& dims) {
  return std::make_unique<MatrixUpdater>(parameters, group, dims);
}

}  // namespace rhea
