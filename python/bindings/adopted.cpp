#include "adopted.h"

#include <ATen/ATen.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "rhea/framework/nn/matmul/lora.h"
#include "rhea/framework/nn/mlp.h"
#include "rhea/framework/nn/routed_experts.h"
#include "rhea/framework/parallel/handover_check.h"
#include "rhea/framework/runtime/set_for_now.h"
#include "rhea/framework/runtime/step_graph.h"

namespace rhea::python {
namespace {

std::string place_name(size_t i) { return str("tensor ", i); }

/// Owns the weights of one of the module's blocks. Only a pipeline calls it: otherwise the module's own code does.
class PythonBlock final : public Open<Block> {
 public:
  PythonBlock(const Scope& scope, Adopted& model, int index) : Open(scope), model_(model), index_(index) {}

  void forward(Residual& x, const Batch& batch) override {
    x = as_residual(model_.run("block", batch, as_tensors(x), index_));
  }

 private:
  Adopted& model_;
  int index_;
};

/// A gated MLP under the names that the module has for its gate, up and down matrices.
class NamedMlp final : public Mlp {
 public:
  NamedMlp(const Scope& scope, const Strings& names, int64_t dim, Form form)
      : Mlp(scope, dim, form, {{names.at(0), form.hidden}, {names.at(1), form.hidden}}, Init(), names.at(2)) {}

  using Mlp::up;
};

}  // namespace

Residual as_residual(const Tensors& tensors) {
  Residual x(tensors.at(0));
  for (size_t i = 1; i < tensors.size(); ++i) x.set_side(place_name(i), tensors[i]);
  return x;
}

Tensors as_tensors(Residual x) {
  Tensors tensors{x.value()};
  while (x.has_side(place_name(tensors.size()))) tensors.push_back(x.side(place_name(tensors.size())));
  for (Tensor& tensor : tensors) {
    if (!tensor.requires_grad()) continue;
    tensor = differentiable(
        {tensor}, [&] { return Forward{{tensor.detach()}}; },
        [](const Tensors& grads, const Tensors& /*saved*/) { return grads; })[0];
  }
  return tensors;
}

Adopted::Adopted(const Scope& scope, const py::object& blueprint)
    : Open(scope), embeddings_(add<Open<Module>>("")), blocks_(add<Blocks>("")) {
  adoption_.emplace(blueprint.attr("adopt")(py::cast(this, py::return_value_policy::reference)));
}

template <class Add>
decltype(auto) Adopted::in(int home, const Add& add) {
  if (home >= 0) return add(dynamic_cast<PythonBlock&>(*blocks_.all()[home]));
  return add(home == kRoot ? *this : embeddings_);
}

Weight& Adopted::add_plain(int home, const std::string& name, const Shape& shape, const std::string& role,
                           bool in_float32, bool is_frozen) {
  const ParameterSpec spec{.name = name,
                           .shape = shape,
                           .role = static_cast<Role>(std::ranges::find(kRoleNames, role) - kRoleNames.begin()),
                           .in_float32 = in_float32,
                           .is_frozen = is_frozen};
  return in(home, [&](auto& owner) -> Weight& { return owner.add_weight({spec}); });
}

Head& Adopted::add_head(const std::string& name, int64_t inputs, int64_t outputs, bool bias, Weight* tied_to) {
  const Head::Form form{.bias = bias};
  head_ = tied_to != nullptr ? &add<Head>(name, *tied_to, form) : &add<Head>(name, outputs, inputs, Init(), form);
  return *head_;
}

Shared Adopted::method(const char* name) const {
  const py::gil_scoped_acquire gil;
  return Shared(adoption().attr(name));
}

/// On meta tensors, a failure only means that the passes cannot be planned.
template <class... Arguments>
Tensors Adopted::call(const Shared& function, const Arguments&... arguments) const {
  return with_python([&] {
    try {
      return call_watched(function.get(), py::make_tuple(arguments...)).template cast<Tensors>();
    } catch (const py::error_already_set& error) {
      if (!context().device.is_meta() || error.matches(py::module_::import("rhea._C").attr("InputError"))) throw;
      TORCH_CHECK(false, py::str(error.value()).cast<std::string>());
    }
  });
}

Tensors Adopted::run(const char* method, const Batch& batch, const Tensors& inputs, int block) {
  used_.clear();
  Tensors results = call(this->method(method), batch, inputs, block);
  if (at::GradMode::is_enabled() && PassState::current().block_run != PassState::BlockRun::kRecomputation)
    agree_on_used_weights(block == kRoot ? weights() : blocks_.all()[block]->weights());
  return results;
}

/// `body` takes and returns a list of tensors.
Tensors Adopted::run_block(size_t index, const Tensors& inputs, const py::object& body) {
  const auto run = [this, body = Shared(body)](Residual& x) { x = as_residual(call(body, as_tensors(x))); };
  const py::gil_scoped_release waiting;
  Residual x = as_residual(inputs);
  BlockRunner* runner = PassState::current().block_runner;
  runner != nullptr ? runner->run_one(blocks_.all(), index, x, run) : run(x);
  return as_tensors(x);
}

Tensor Adopted::read(Weight& weight) {
  BlockRunner* runner = PassState::current().block_runner;
  if (runner != nullptr && std::ranges::count(head_->weights(), &weight) > 0) runner->with_head([] {});
  used_.insert(&weight);
  if (Adapter* adapter = weight.adapter()) std::ranges::copy(adapter->weights(), std::inserter(used_, used_.end()));
  return weight.tensor();
}

/// rhea's layers take [tokens, width] in the compute dtype, and a module may have any axes before the last.
Tensor Adopted::apply(const Module& layer, const Tensor& x, const std::function<Tensor(const Tensor&)>& function) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  std::ranges::copy(layer.weights(), std::inserter(used_, used_.end()));
  const Tensor y = function(x.to(context().dtype).reshape({-1, x.size(-1)}).contiguous());
  Shape shape = x.sizes().vec();
  shape.back() = y.size(1);
  return y.view(shape);
}

/// A module may use a weight on only some ranks, as one does that skips an expert without tokens. All ranks must
/// reduce the same gradients, so the others add zeros. Such a module reads values on the host, and is never captured.
void Adopted::agree_on_used_weights(const Weights& weights) {
  const ParallelDims& dims = context().dims;
  if (dims.batch.size() * dims.cp.size() == 1 || context().device.is_meta()) return;
  if (with_python([&] { return method("is_capturing").get()().cast<bool>(); })) return;
  std::vector<int32_t> here;
  for (Weight* weight : weights) here.push_back(used_.contains(weight) ? 1 : 0);
  Tensor users = copy_to_device(at::tensor(here), context().device);
  for (const Mesh* ranks : {&dims.batch, &dims.cp}) ranks->all_reduce(users);
  users = copy_to_host(users);
  for (size_t i = 0; i < weights.size(); ++i) {
    if (here[i] > 0 || weights[i]->is_frozen() || users.const_data_ptr<int32_t>()[i] == 0) continue;
    if (const auto [buffer, accumulate] = weights[i]->claim_gradient(); !accumulate) buffer.zero_();
  }
}

namespace {

constexpr auto kOwnedByTheModel = py::return_value_policy::reference;

void bind_layers(py::module_& module) {
  py::enum_<Nonlinearity>(module, "Nonlinearity")
      .value("silu", Nonlinearity::kSilu)
      .value("gelu", Nonlinearity::kGelu)
      .value("gelu_tanh", Nonlinearity::kGeluTanh)
      .value("relu", Nonlinearity::kRelu)
      .value("relu_squared", Nonlinearity::kReluSquared);
  py::class_<Weight>(module, "Weight")
      .def("requires_grad", [](const Weight& weight) { return !weight.is_frozen() || weight.adapter() != nullptr; })
      .def("assign", [](Weight& weight, size_t index, const py::object& make_whole) {
        const Parameter& parameter = weight.parameters().at(index);
        if (parameter.master.local().numel() > 0)
          parameter.master.assign(at::atleast_1d(make_whole().cast<Tensor>().detach()));
        parameter.refresh();
      });
  py::class_<Linear>(module, "Linear")
      .def("weight", &Linear::weight, kOwnedByTheModel)
      .def("bias", &Linear::bias, kOwnedByTheModel);
  py::class_<NamedMlp>(module, "Mlp")
      .def(
          "up", [](const NamedMlp& mlp) { return &mlp.up().weight(); }, kOwnedByTheModel)
      .def("down", [](const NamedMlp& mlp) { return &mlp.down().weight(); }, kOwnedByTheModel);
  py::class_<RoutedExperts>(module, "Experts")
      .def("up", &RoutedExperts::gate_up, kOwnedByTheModel)
      .def("down", &RoutedExperts::down, kOwnedByTheModel);
  py::class_<Head>(module, "Head")
      .def("weight", &Head::weight, kOwnedByTheModel)
      .def("bias", &Head::bias, kOwnedByTheModel)
      .def("set_cap", [](Head& head, double limit) { head.set_cap({limit}); })
      .def("logits", &Head::logits, WithoutGil());
}

}  // namespace

void Adopted::bind_building(py::class_<Adopted>& adopted) {
  const auto add_linear = [](Adopted& model, int home, const std::string& name, int64_t inputs, int64_t outputs,
                             bool bias) {
    return model.in(home, [&](auto& owner) {
      return &owner.template add<Linear>(name, inputs, outputs, Init(), Linear::Split::kNone, bias);
    });
  };
  const auto add_mlp = [](Adopted& model, int home, const std::string& name, const Strings& names, int64_t dim,
                          int64_t hidden, Nonlinearity f) {
    return model.in(home, [&](auto& owner) {
      return &owner.template add<NamedMlp>(name, names, dim, Mlp::Form{hidden, false, f});
    });
  };
  const auto add_experts = [](Adopted& model, int home, const std::string& name, const Shape& down, int64_t top_k,
                              Nonlinearity f) {
    return model.in(home, [&](auto& owner) {
      return &owner.template add<RoutedExperts>(
          name, top_k, ParameterSpec{"gate_up_proj", {down[0], 2 * down[2], down[1]}, Role::kExpert},
          ParameterSpec{"down_proj", down, Role::kExpert}, f);
    });
  };
  adopted
      .def("add_block",
           [](Adopted& model, const std::string& name) {
             model.blocks_.append_as<PythonBlock>(name, model, static_cast<int>(model.blocks_.all().size()));
           })
      .def("add_plain", &Adopted::add_plain, kOwnedByTheModel)
      .def("add_linear", add_linear, kOwnedByTheModel)
      .def("add_mlp", add_mlp, kOwnedByTheModel)
      .def("add_experts", add_experts, kOwnedByTheModel)
      .def("add_head", &Adopted::add_head, kOwnedByTheModel)
      .def("add_buffer", [](Adopted& model, int home, const std::string& name, const Tensor& x) {
        model.in(home, [&](auto& owner) { owner.add_buffer(name, x); });
      });
}

void Adopted::bind(py::module_& module) {
  const auto run_experts = [](Adopted& model, RoutedExperts& experts, const Tensor& x, const Tensor& ids,
                              const Tensor& weights) {
    const auto rows = [](const Tensor& all, at::ScalarType dtype) {
      return all.to(dtype).reshape({-1, all.size(-1)}).contiguous();
    };
    return model.apply(experts, x, [&](const Tensor& tokens) {
      return experts.route(tokens, {rows(ids, at::kLong), rows(weights, at::kFloat)});
    });
  };
  const auto settings = [](const Adopted& model) {
    using py::literals::operator""_a;
    const Context& context = model.context();
    return py::dict(
        "device"_a = context.device, "dtype"_a = context.dtype, "seed"_a = context.seed,
        "max_length"_a = context.max_length, "draws_weights"_a = context.first_weights == FirstWeights::kDrawn,
        "is_rehearsal"_a = context.first_weights == FirstWeights::kAny,
        "compiles_blocks"_a = context.layers.compiles_blocks, "cp"_a = context.dims.cp.size(),
        "dp"_a = context.dims.batch.size(), "ep"_a = context.dims.ep.size(), "pp"_a = context.dims.pp.size());
  };
  module.def("run_unwatched", [](const py::object& function) {
    py::object result;
    run_unwatched([&] { result = function(); });
    return result;
  });
  bind_layers(module);
  py::class_<Adopted> adopted(module, "Adopted");
  bind_building(adopted);
  adopted.def("settings", settings)
      .def("is_training", [](const Adopted& /*model*/) -> bool { return Context::is_training; })
      .def("is_recomputed",
           [](const Adopted& /*model*/) { return PassState::current().block_run != PassState::BlockRun::kOnly; })
      .def("evaluating",
           [](Adopted& model, const py::object& function) {
             const at::NoGradGuard no_grad;
             const HandoverCheck::Scope unwatched(nullptr, nullptr);
             const auto evaluating = set_for_now(PassState::current().is_training, false);
             run_unwatched(function);
             model.used_.clear();
           })
      .def("run_block", &Adopted::run_block)
      .def("read", &Adopted::read, WithoutGil())
      .def(
          "run_linear",
          [](Adopted& model, Linear& linear, const Tensor& x) {
            return model.apply(linear, x, [&](const Tensor& rows) { return linear(rows); });
          },
          WithoutGil())
      .def(
          "run_mlp",
          [](Adopted& model, NamedMlp& mlp, const Tensor& x) {
            return model.apply(mlp, x, [&](const Tensor& rows) { return mlp(rows); });
          },
          WithoutGil())
      .def("run_experts", run_experts, WithoutGil());
}

}  // namespace rhea::python
