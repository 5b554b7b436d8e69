// Models whose forward pass is a torch.nn.Module's.
#include <ATen/ATen.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "adopted.h"
#include "rhea/framework/nn/attention/function.h"

namespace rhea::python {
namespace {

/// The module's own forward() calls its blocks.
class WholeModel final : public Model {
 public:
  WholeModel(const Context& context, const py::object& blueprint)
      : Model({&context, ""}), module_(add<Adopted>("", blueprint)) {}

  Head& head() override { return module_.head(); }
  bool declares_init() const override { return false; }
  Tensor forward(const Batch& batch) override { return module_.run("forward", batch).at(0); }

 private:
  Adopted& module_;
};

/// A pipeline calls the module's parts.
class CutModel final : public SequentialModel {
 public:
  CutModel(const Context& context, const py::object& blueprint)
      : SequentialModel({&context, ""}), module_(add<Adopted>("", blueprint)) {}

  Head& head() override { return module_.head(); }
  bool declares_init() const override { return false; }
  Parts parts() override { return module_.parts(); }
  Residual before_blocks(const Batch& batch) override { return as_residual(module_.run("before_blocks", batch)); }
  Tensor after_blocks(Residual& x, const Batch& batch) override {
    return module_.run("after_blocks", batch, as_tensors(x)).at(0);
  }

 private:
  Adopted& module_;
};

void refuse_unsupported(const Context& context) {
  const ParallelDims& dims = context.dims;
  if (dims.tp.size() > 1) {
    throw InputError("a PyTorch module cannot run under parallelism.tensor_parallel_degree ", dims.tp.size(),
                     ". Shard or replicate it with the data-parallel degrees.");
  }
  if (dims.cp.size() > 1 && dims.pp.size() > 1) {
    throw InputError("a PyTorch module cannot run under both parallelism.context_parallel_degree ", dims.cp.size(),
                     " and pipeline_parallel_degree ", dims.pp.size());
  }
  if (context.layers.expert_dispatch.capacity_factor)
    throw InputError("a PyTorch module's experts drop no tokens, so they take no parallelism.expert_capacity_factor");
}

class PythonFactory final : public ModelFactory {
 public:
  explicit PythonFactory(py::object blueprint) : blueprint_(std::move(blueprint)) {}

  /// An option's value may bring further options.
  void describe(Schema& s) override {
    with_python([&] {
      for (const py::handle options : blueprint_.get().attr("option_groups")())
        describe_options(s, options.cast<py::dict>(), "An option of the model in Python");
    });
  }

  std::unique_ptr<Model> build(const Context& context) const override {
    refuse_unsupported(context);
    return with_python([&]() -> std::unique_ptr<Model> {
      if (context.dims.pp.size() > 1) return std::make_unique<CutModel>(context, blueprint_.get());
      return std::make_unique<WholeModel>(context, blueprint_.get());
    });
  }

  const py::object& blueprint() const { return blueprint_.get(); }

 private:
  Shared blueprint_;
};

void register_model(const std::string& name, bool is_built_in) {
  const auto make = [name] {
    return with_python(
        [&] { return std::make_unique<PythonFactory>(py::module_::import("rhea.model").attr("blueprint_of")(name)); });
  };
  model_registry().add(name, make, is_built_in ? Registrant::kBuiltIn : Registrant::kUser);
}

Tensor attend(const Batch& batch, const Tensors& heads, bool causal, std::optional<int64_t> window, double scale,
              std::optional<double> softcap) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  AttentionSpec spec = AttentionSpec::of(batch);
  std::tie(spec.causal, spec.window, spec.scale, spec.softcap) = std::tuple(causal, window, scale, softcap);
  if (heads.size() > 3) spec.sinks = heads[3];
  return attention(heads.at(0), heads.at(1), heads.at(2), spec).out;
}

void bind_batch(py::module_& module) {
  const auto of_whole_sequences = [](const Tensor& tokens, const OptionalTensor& is_first) {
    Batch batch{.tokens = tokens};
    if (is_first) batch.documents.emplace(*is_first);
    return batch;
  };
  const auto starts = [](const Batch& batch) {
    return batch.documents ? OptionalTensor(batch.local_part(batch.documents->starts())) : std::nullopt;
  };
  py::class_<Batch>(module, "Batch")
      .def(py::init(of_whole_sequences))
      .def("tokens", [](const Batch& batch) { return batch.local_part(batch.tokens); })
      .def("positions", &Batch::positions)
      .def("starts", starts)
      .def("is_whole", [](const Batch& batch) { return batch.cp.size() == 1 && batch.cache == nullptr; })
      .def("attend", attend, WithoutGil());
}

}  // namespace

py::object blueprint_of(const Value& model) {
  return dynamic_cast<const PythonFactory&>(*Schema::read_known<ModelOptions>(model).factory).blueprint();
}

void bind_model(py::module_& module) {
  module.def("register_model", register_model);
  bind_batch(module);
  Adopted::bind(module);
}

}  // namespace rhea::python
