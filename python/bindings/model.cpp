// A Model whose forward pass is a torch.nn.Module's. adoption.py says which parts it has, and calls them.
#include <ATen/ATen.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <set>

#include "bindings.h"
#include "rhea/framework/nn/linear.h"
#include "rhea/framework/runtime/set_for_now.h"
#include "rhea/framework/runtime/step_graph.h"

namespace rhea::python {
namespace {

/// Owns the weights of one of the module's blocks, whose code is Python's.
class PythonBlock final : public Block {
 public:
  using Block::add;
  using Block::add_weight;
  using Block::Block;

  void forward(Residual& /*x*/, const Batch& /*batch*/) override { throw Error(path(), " runs only from its module"); }
};

std::string place_name(size_t i) { return str("tensor ", i); }

/// A block's tensors, of which the first stands for the residual stream.
Residual as_residual(const Tensors& tensors) {
  Residual x(tensors.at(0));
  for (size_t i = 1; i < tensors.size(); ++i) x.set_side(place_name(i), tensors[i]);
  return x;
}

/// Each result is a new alias, so that the module may change it in place: autograd forbids that for what rhea's hooks
/// pass through.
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

class PythonModel final : public Model {
 public:
  /// In place of a block's number, for what lies outside all blocks.
  static constexpr int kRoot = -1;

  PythonModel(const Context& context, const py::object& blueprint) : Model({&context, ""}) {
    const ParallelDims& dims = context.dims;
    for (const auto& [mesh, kind] :
         {std::pair{&dims.tp, "tensor"}, {&dims.cp, "context"}, {&dims.ep, "expert"}, {&dims.pp, "pipeline"}}) {
      if (mesh->size() > 1)
        throw InputError("a PyTorch module cannot run under parallelism.", kind, "_parallel_degree ", mesh->size(),
                         ". Shard or replicate it with the data-parallel degrees.");
    }
    adoption_.emplace(blueprint.attr("adopt")(py::cast(this, py::return_value_policy::reference)));
  }

  Head& head() override { return *head_; }
  bool declares_init() const override { return false; }

  Tensor forward(const Batch& batch) override {
    const int64_t length = batch.length();
    const auto check_once = [&](const char* name) {
      if (context().device.is_meta() || checked_.contains(name)) return;
      const at::NoGradGuard no_grad;
      const auto evaluating = set_for_now(PassState::current().is_training, false);
      call(method(name), length);
      checked_.insert(name);
    };
    check_once("check_logits");
    if (batch.documents) check_once("check_documents");
    used_.clear();
    const OptionalTensor starts = batch.documents ? OptionalTensor(batch.documents->starts()) : std::nullopt;
    Tensor hidden = call(method("forward"), batch.tokens, starts).at(0);
    if (at::GradMode::is_enabled()) agree_on_used_weights();
    return hidden;
  }

  // For building. Names are relative to the block.

  void add_block(const std::string& name) { blocks_.push_back(&add<PythonBlock>(name)); }

  Weight& add_plain(int block, const std::string& name, const Shape& shape, const std::string& role, bool in_float32) {
    const ParameterSpec spec{.name = name,
                             .shape = shape,
                             .role = static_cast<Role>(std::ranges::find(kRoleNames, role) - kRoleNames.begin()),
                             .in_float32 = in_float32};
    return block == kRoot ? add_weight({spec}) : block_at(block).add_weight({spec});
  }

  Linear& add_linear(int block, const std::string& name, int64_t inputs, int64_t outputs, bool bias) {
    return block == kRoot ? add<Linear>(name, inputs, outputs, Init(), Linear::Split::kNone, bias)
                          : block_at(block).add<Linear>(name, inputs, outputs, Init(), Linear::Split::kNone, bias);
  }

  Head& add_head(const std::string& name, int64_t inputs, int64_t outputs, bool bias, Weight* tied_to) {
    const Head::Form form{.bias = bias};
    head_ = tied_to != nullptr ? &add<Head>(name, *tied_to, form) : &add<Head>(name, outputs, inputs, Init(), form);
    return *head_;
  }

  using Model::add_buffer;

  // For running.

  /// `body` takes and returns a list of tensors.
  Tensors run_block(size_t index, const Tensors& inputs, const py::object& body) {
    const auto run = [this, body = Shared(body)](Residual& x) { x = as_residual(call(body, as_tensors(x))); };
    const py::gil_scoped_release waiting;
    Residual x = as_residual(inputs);
    BlockRunner* runner = PassState::current().block_runner;
    runner != nullptr ? runner->run_one(blocks_, index, x, run) : run(x);
    return as_tensors(x);
  }

  Tensor read(Weight& weight, bool is_trained) {
    BlockRunner* runner = PassState::current().block_runner;
    if (runner != nullptr && std::ranges::count(head_->weights(), &weight) > 0) runner->with_head([] {});
    if (!is_trained) return weight.value().variable_data();
    used_.insert(&weight);
    return weight.tensor();
  }

  Tensor multiply(Linear& linear, const Tensor& x) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    used_.insert({&linear.weight(), linear.bias()});
    Shape shape = x.sizes().vec();
    shape.back() = linear.weight().memory().size(0);
    return linear(x.to(context().dtype).reshape({-1, x.size(-1)}).contiguous()).view(shape);
  }

  Tensor logits(const Tensor& hidden) const { return head_->logits(hidden); }

 private:
  PythonBlock& block_at(int index) const { return dynamic_cast<PythonBlock&>(*blocks_.at(index)); }

  Shared method(const char* name) const {
    const py::gil_scoped_acquire gil;
    return Shared(adoption_.value().get().attr(name));  // NOLINT(bugprone-unchecked-optional-access)
  }

  /// On meta tensors, a failure only means that the passes cannot be planned.
  template <class... Arguments>
  Tensors call(const Shared& function, const Arguments&... arguments) const {
    return with_python([&] {
      try {
        return call_watched(function.get(), py::make_tuple(arguments...)).template cast<Tensors>();
      } catch (const py::error_already_set& error) {
        if (!context().device.is_meta() || error.matches(py::module_::import("rhea._C").attr("InputError"))) throw;
        TORCH_CHECK(false, py::str(error.value()).cast<std::string>());
      }
    });
  }

  /// A module may use a weight on only some ranks, as one does that skips an expert without tokens. All ranks must
  /// reduce the same gradients, so the others add zeros. Such a module reads values on the host, and is never captured.
  void agree_on_used_weights() {
    const Mesh& ranks = context().dims.batch;
    if (ranks.size() == 1 || context().device.is_meta()) return;
    if (with_python([&] { return method("is_capturing").get()().cast<bool>(); })) return;
    const Weights all = weights();
    std::vector<int32_t> here;
    for (Weight* weight : all) here.push_back(used_.contains(weight) ? 1 : 0);
    Tensor users = copy_to_device(at::tensor(here), context().device);
    ranks.all_reduce(users);
    users = copy_to_host(users);
    for (size_t i = 0; i < all.size(); ++i) {
      if (here[i] > 0 || users.const_data_ptr<int32_t>()[i] == 0) continue;
      if (const auto [buffer, accumulate] = all[i]->claim_gradient(); !accumulate) buffer.zero_();
    }
  }

  std::optional<Shared> adoption_;
  std::vector<Block*> blocks_;
  Head* head_ = nullptr;
  std::set<Weight*> used_;  // In this forward pass.
  std::set<std::string> checked_;
};

class PythonFactory final : public ModelFactory {
 public:
  explicit PythonFactory(py::object blueprint) : blueprint_(std::move(blueprint)) {}

  void describe(Schema& s) override {
    with_python([&] { describe_options(s, blueprint_.get().attr("options"), "An option of the model in Python"); });
  }

  std::unique_ptr<Model> build(const Context& context) const override {
    return with_python([&] { return std::make_unique<PythonModel>(context, blueprint_.get()); });
  }

 private:
  Shared blueprint_;
};

void register_model(const std::string& name) {
  model_registry().add(name, [name] {
    return with_python(
        [&] { return std::make_unique<PythonFactory>(py::module_::import("rhea.model").attr("blueprint_of")(name)); });
  });
}

void assign(Weight& weight, const Tensor& whole) {
  const Parameter& parameter = weight.parameters()[0];
  parameter.master.assign(whole);
  parameter.refresh();
}

}  // namespace

void bind_model(py::module_& module) {
  constexpr auto kOwnedByTheModel = py::return_value_policy::reference;
  module.def("register_model", register_model);
  py::class_<Weight>(module, "Weight").def("assign", assign);
  py::class_<Linear>(module, "Linear")
      .def("weight", &Linear::weight, kOwnedByTheModel)
      .def("bias", &Linear::bias, kOwnedByTheModel);
  py::class_<Head>(module, "Head")
      .def("weight", &Head::weight, kOwnedByTheModel)
      .def("bias", &Head::bias, kOwnedByTheModel)
      .def("set_cap", [](Head& head, double limit) { head.set_cap({limit}); });
  py::class_<PythonModel>(module, "Model")
      .def("device", [](const PythonModel& model) { return model.context().device; })
      .def("dtype", [](const PythonModel& model) { return model.context().dtype; })
      .def("seed", [](const PythonModel& model) { return model.context().seed; })
      .def("draws_weights", [](const PythonModel& model) { return model.context().draws_weights; })
      .def("is_training", [](const PythonModel& /*model*/) -> bool { return Context::is_training; })
      .def("add_block", &PythonModel::add_block)
      .def("add_plain", &PythonModel::add_plain, kOwnedByTheModel)
      .def("add_linear", &PythonModel::add_linear, kOwnedByTheModel)
      .def("add_head", &PythonModel::add_head, kOwnedByTheModel)
      .def("add_buffer",
           [](PythonModel& model, const std::string& name, const Tensor& x) { model.add_buffer(name, x); })
      .def("run_block", &PythonModel::run_block)
      .def("read", &PythonModel::read, WithoutGil())
      .def("multiply", &PythonModel::multiply, WithoutGil())
      .def("logits", &PythonModel::logits, WithoutGil());
}

}  // namespace rhea::python
