// Imports and exports for model.name: transformers, whose tensors have transformers' own names.
#include <ATen/ATen.h>

#include "adopted.h"
#include "rhea/framework/hugging_face/converter.h"

namespace rhea::python {
namespace {

py::object from_python(const char* function) { return py::module_::import("rhea.hf_model").attr(function); }

class AnyFamily final : public HfConverter {
 public:
  Strings model_types() const override { return {}; }

  Json read_config(const Json& config) const override {
    return with_python([&] { return Json{{"config", from_python("settings_of")(config.dump()).cast<std::string>()}}; });
  }

  Json write_config(const Value& model) const override {
    return with_python([&] { return Json::parse(blueprint_of(model).attr("exported_config")().cast<std::string>()); });
  }

  std::vector<Counterpart> counterparts(const std::string& name, int64_t /*rows*/) const override { return {{name}}; }

  std::function<Tensor(const std::string&)> open(const fs::path& folder, const Module& model,
                                                 Strings& notes) const override {
    return with_python([&] {
      const py::object adoption = modules_of<Adopted>(model).at(0)->adoption();
      const auto [function, note] =
          from_python("load")(folder.string(), adoption).cast<std::pair<py::object, std::string>>();
      if (!note.empty()) notes.push_back(note);
      return [values_of = Shared(function)](const std::string& name) {
        return with_python([&] { return values_of.get()(name).cast<Tensor>().detach(); });
      };
    });
  }

  Strings ignored_keys(const Json& config) const override {
    return with_python([&] { return from_python("ignored_keys")(config.dump()).cast<Strings>(); });
  }

  /// rhea keeps a parameter without axes as one of [1].
  Storage storage(const std::string& name, const Json& config) const override {
    const auto [is_scalar, stays_fp32] =
        with_python([&] { return from_python("storage_of")(name, config.dump()).cast<std::pair<bool, bool>>(); });
    Storage storage{.stays_fp32 = stays_fp32};
    if (is_scalar) storage.to_theirs = [](const Tensor& x) { return x.view(Shape()); };
    return storage;
  }
};

}  // namespace

void register_any_family() {
  hf_converters().add(kAnyFamily, [] { return std::make_unique<AnyFamily>(); }, Registrant::kBuiltIn);
}

}  // namespace rhea::python
