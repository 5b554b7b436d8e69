// A MatrixRule whose stages are the methods of a Python object. See rules.py.
#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bindings.h"
#include "rhea/framework/optim/matrix_rule.h"

namespace rhea::python {
namespace {

/// Python may keep this, but the batch ends with its stage.
struct BatchHandle {
  const MatrixBatch& get() const {
    if (batch == nullptr) throw Error("a batch can be used only during the call that it was given to");
    return *batch;
  }
  const MatrixBatch* batch;
  std::string stage;
};

class PythonRule final : public MatrixRule {
 public:
  explicit PythonRule(py::object rule) : rule_(std::move(rule)) {}

  void describe(Schema& s) override {
    const py::gil_scoped_acquire gil;
    const py::dict options = py::module_::import("rhea.plugins").attr("options_of")(rule_.get());
    describe_options(s, options, "An option of the rule in Python");
    rule_.get().attr("__dict__").attr("update")(options);
    refresh_every_ = attribute<int64_t>("refresh_every");
  }

  StepOptions defaults() const override {
    return {.lr = attribute<double>("default_lr"), .weight_decay = attribute<double>("default_weight_decay")};
  }

  std::vector<Companion> companions() const override { return {adamw_companion()}; }

  std::optional<double> direction_norm(int64_t rows, int64_t columns) const override {
    const py::gil_scoped_acquire gil;
    return rule_.get().attr("direction_norm")(rows, columns).cast<std::optional<double>>();
  }

  MatrixPlan plan(const Parameter& parameter) const override {
    const py::gil_scoped_acquire gil;
    const Shape& shape = parameter.layout().global_shape();
    if (shape.size() < 2) throw InputError(parameter.name, " is a vector, and a rule in Python takes matrices");
    MatrixPlan plan{.dtype = attribute<at::ScalarType>("dtype"), .counts_steps = true};
    for (const auto& name : attribute<Strings>("states")) plan.states.push_back({name});
    const py::object whole = rule_.get().attr("whole_states")(shape[shape.size() - 2], shape.back());
    for (const auto& [name, sizes] : whole.cast<std::map<std::string, Shape>>())
      plan.states.push_back({name, MatrixPlan::State::Kind::kWhole, sizes});
    return plan;
  }

  Matrices prepare(MatrixBatch& batch) const override {
    // transform() may change its input in place, which must not reach a state.
    const Tensor x = result_of("prepare", batch);
    const bool is_state = std::ranges::any_of(batch.state, [&](const Tensor& state) { return state.is_alias_of(x); });
    return {x.to(batch.plan.dtype, /*non_blocking=*/false, /*copy=*/is_state).contiguous(), batch.layout};
  }

  Tensor transform(Matrices x, const MatrixBatch& batch) const override {
    return result_of("transform", batch, x.values).to(x.values.scalar_type());
  }

  Tensor finish(Tensor u, MatrixBatch& batch) const override { return result_of("finish", batch, u); }
  void start_state(const MatrixBatch& batch) const override { call("start_state", batch); }
  void refresh(const MatrixBatch& batch, int64_t /*updates*/) const override { call("refresh", batch); }
  bool refreshes_after(int64_t updates) const override {
    return refresh_every_ > 0 && (updates - 1) % refresh_every_ == 0;
  }

 private:
  template <class T>
  T attribute(const char* name) const {
    const py::gil_scoped_acquire gil;
    return rule_.get().attr(name).cast<T>();
  }

  /// What the method returns, if that is a tensor.
  template <class... Inputs>
  OptionalTensor call(const char* method, const MatrixBatch& batch, const Inputs&... inputs) const {
    const py::gil_scoped_acquire gil;
    const auto handle = std::make_shared<BatchHandle>(BatchHandle{&batch, method});
    const auto end = c10::make_scope_exit([&] { handle->batch = nullptr; });
    const py::object result = call_watched(rule_.get().attr(method), py::make_tuple(inputs..., handle));
    return THPVariable_Check(result.ptr()) ? OptionalTensor(py::cast<Tensor>(result)) : std::nullopt;
  }

  template <class... Inputs>
  Tensor result_of(const char* method, const MatrixBatch& batch, const Inputs&... inputs) const {
    if (const OptionalTensor result = call(method, batch, inputs...)) return *result;
    throw InputError("the rule's ", method, "() must return a tensor");
  }

  Shared rule_;
  int64_t refresh_every_ = 0;
};

void register_rule(const std::string& name) {
  optimizer_registry().add(name, [name] {
    return with_python(
        [&] { return std::make_unique<PythonRule>(py::module_::import("rhea.rules").attr("make_rule")(name)); });
  });
}

/// What Python sees as `batch.state`. On one rank a stage could use any state, so this refuses what would fail on
/// several.
struct States {
  Tensor at(const std::string& name) const {
    const MatrixBatch& batch = handle->get();
    const auto found = std::ranges::find(batch.plan.states, name, &MatrixPlan::State::name);
    if (found == batch.plan.states.end()) throw py::key_error(name);
    const bool is_whole = found->kind == MatrixPlan::State::Kind::kWhole;
    const bool wants_whole = handle->stage == "transform" || handle->stage == "refresh";
    if (is_whole != wants_whole && handle->stage != "start_state") {
      throw InputError(handle->stage, "() cannot use the state ", name,
                       ". `states` are sharded, for prepare() and finish(). ",
                       "`whole_states` are for transform() and refresh().");
    }
    return batch.state[found - batch.plan.states.begin()];
  }

  std::shared_ptr<BatchHandle> handle;
};

void commit(const BatchHandle& handle, const py::object& state, const Tensor& value) {
  if (!THPVariable_Check(state.ptr()))
    throw InputError("commit() takes a state's tensor, as in batch.commit(batch.state[\"name\"], value)");
  const auto target = state.cast<Tensor>();
  if (target.sizes() != value.sizes())
    throw InputError("commit() got a value of the shape ", value.sizes(), " for a state of the shape ", target.sizes());
  handle.get().commit(target, value);
}

}  // namespace

void bind_rules(py::module_& module) {
  using Handle = const BatchHandle&;
  module.def("register_rule", register_rule);
  py::class_<States>(module, "States").def("__getitem__", &States::at);
  py::class_<BatchHandle, std::shared_ptr<BatchHandle>>(module, "MatrixBatch")
      .def_property_readonly("state", [](const std::shared_ptr<BatchHandle>& h) { return States{h}; })
      .def_property_readonly("steps", [](Handle h) { return h.get().steps; })
      .def_property_readonly("names", [](Handle h) { return names_of(h.get().parameters); })
      .def("gradients", [](Handle h) { return h.get().gradients(); })
      .def("weights", [](Handle h) { return h.get().weights(); })
      .def("lr", [](Handle h) { return h.get().lr(); })
      .def("commit", commit)
      .def(
          "sum_over_shards", [](Handle h, const Tensor& partial) { return h.get().sum_over_shards(partial); },
          WithoutGil());
}

}  // namespace rhea::python
