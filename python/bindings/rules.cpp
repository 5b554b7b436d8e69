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
};

class PythonRule final : public MatrixRule {
 public:
  explicit PythonRule(py::object rule) : rule_(std::move(rule)) {}

  void describe(Schema& s) override {
    const py::gil_scoped_acquire gil;
    for (const auto& name : py::list(rule_.get().attr("options")()).cast<Strings>()) {
      const py::object value = rule_.get().attr(name.c_str());
      const auto declare = [&](auto typed) {
        s.field(name, typed, "An option of the rule in Python");
        rule_.get().attr(name.c_str()) = typed;
      };
      if (py::isinstance<py::bool_>(value)) {
        declare(value.cast<bool>());
      } else if (py::isinstance<py::int_>(value)) {
        declare(value.cast<int64_t>());
      } else if (py::isinstance<py::float_>(value)) {
        declare(value.cast<double>());
      } else {
        declare(value.cast<std::string>());
      }
    }
    refresh_every_ = attribute<int64_t>("refresh_every");
  }

  StepOptions defaults() const override {
    return {.lr = attribute<double>("default_lr"), .weight_decay = attribute<double>("default_weight_decay")};
  }

  std::vector<Companion> companions() const override {
    return {{"companion", {Role::kEmbedding, Role::kHead, Role::kRouter, Role::kVector}, "{name: adamw}"}};
  }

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
    return {result_of("prepare", batch).to(batch.plan.dtype).contiguous(), batch.layout};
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
    const auto handle = std::make_shared<BatchHandle>(&batch);
    const auto end = c10::make_scope_exit([&] { handle->batch = nullptr; });
    const auto [result, waits] = py::module_::import("rhea.rules")
                                     .attr("run_stage")(rule_.get().attr(method), inputs..., handle)
                                     .template cast<std::pair<py::object, Strings>>();
    for (const std::string& wait : waits) TORCH_WARN(wait);  // StepGraph listens for these.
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
    const py::gil_scoped_acquire gil;
    return std::make_unique<PythonRule>(py::module_::import("rhea.rules").attr("make_rule")(name));
  });
}

std::map<std::string, Tensor> states_of(const BatchHandle& handle) {
  const MatrixBatch& batch = handle.get();
  std::map<std::string, Tensor> states;
  for (size_t i = 0; i < batch.state.size(); ++i) {
    if (batch.state[i].defined()) states[batch.plan.states[i].name] = batch.state[i];
  }
  return states;
}

}  // namespace

void bind_rules(py::module_& module) {
  using Handle = const BatchHandle&;
  module.def("register_rule", register_rule);
  py::class_<BatchHandle, std::shared_ptr<BatchHandle>>(module, "MatrixBatch")
      .def_property_readonly("state", states_of)
      .def_property_readonly("steps", [](Handle h) { return h.get().steps; })
      .def_property_readonly("names", [](Handle h) { return names_of(h.get().parameters); })
      .def("gradients", [](Handle h) { return h.get().gradients(); })
      .def("weights", [](Handle h) { return h.get().weights(); })
      .def("lr", [](Handle h) { return h.get().lr(); })
      .def("commit", [](Handle h, const Tensor& state, const Tensor& value) { h.get().commit(state, value); })
      .def(
          "sum_over_shards", [](Handle h, const Tensor& partial) { return h.get().sum_over_shards(partial); },
          WithoutGil());
}

}  // namespace rhea::python
