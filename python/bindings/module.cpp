#include <ATen/ATen.h>

#include "../../cli/program.h"
#include "bindings.h"
#include "rhea/framework/base/plugin.h"
#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/checkpoint/safetensors.h"
#include "rhea/version.h"

namespace rhea::python {
namespace {

void bind_checkpoint(py::module_& module) {
  const auto read = [](CheckpointReader& reader, const std::string& name) {
    const TensorType& type = reader.manifest().tensors.at(name).type;
    const Tensor whole = at::empty(type.shape, dtype_of(type));
    reader.read(name, Box::whole(type.shape), whole);
    return whole;
  };
  py::class_<CheckpointReader>(module, "CheckpointReader")
      .def(py::init([](const std::string& path) {
        const py::gil_scoped_release waiting;
        return std::make_unique<CheckpointReader>(open_checkpoint_at(path, "the path"));
      }))
      .def("folder", [](const CheckpointReader& reader) { return reader.folder().string(); })
      .def("manifest", [](const CheckpointReader& reader) { return reader.manifest().to_json(); })
      .def("read", read, WithoutGil());
}

/// Calls a function of one of the package's modules. It holds no Python object, so a static variable may keep it.
template <class Result, class... Arguments>
std::function<Result(const Arguments&...)> in_python(const char* module, const char* function) {
  return [=](const Arguments&... arguments) {
    return with_python(
        [&] { return py::module_::import(module).attr(function)(arguments...).template cast<Result>(); });
  };
}

void bind(py::module_& module) {
  const auto error = py::register_exception<Error>(module, "Error", PyExc_RuntimeError);
  py::register_exception<InputError>(module, "InputError", error);
  module.attr("version") = RHEA_VERSION;
  module.def("run_program", cli::run_program, WithoutGil());
  python_hooks() = {.command = {py::module_::import("sys").attr("executable").cast<std::string>(), "-m", "rhea"},
                    .load_plugin = in_python<void, std::string>("rhea.plugins", "load_plugin"),
                    .download = in_python<std::string, std::string, bool>("rhea.hub", "download"),
                    .encode = in_python<Shape, std::string, std::string>("rhea.text", "encode"),
                    .decode = in_python<std::string, std::string, Shape>("rhea.text", "decode"),
                    .wandb = make_wandb_log};
  register_any_family();
  bind_checkpoint(module);
  bind_model(module);
  bind_experts_op(module);
  bind_trainer(module);
  bind_rules(module);
}

}  // namespace

void describe_options(Schema& s, const py::dict& options, std::string_view help) {
  for (const auto& name : py::list(options).cast<Strings>()) {
    const py::object value = options[name.c_str()];
    const auto declare = [&](auto typed) {
      s.field(name, typed, help);
      options[name.c_str()] = typed;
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
}

py::object call_watched(const py::object& function, const py::tuple& arguments) {
  const auto [result, lines] = py::module_::import("rhea.plugins")
                                   .attr("call_watched")(function, *arguments)
                                   .cast<std::pair<py::object, Strings>>();
  for (const std::string& line : lines) {
    const Activity activity(line);
    TORCH_WARN("called a synchronizing CUDA operation");
  }
  return result;
}

}  // namespace rhea::python

PYBIND11_MODULE(_C, module) { rhea::python::bind(module); }  // NOLINT: the macro is pybind11's.
