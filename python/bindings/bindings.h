// The module rhea._C. The package's Python files give it its types, its documents and its conveniences.
//
// Whatever may wait, for a device, a rank or a file, runs without the GIL. Code that calls into Python takes it.
#pragma once

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "rhea/framework/base/error.h"
#include "rhea/framework/job/callback.h"

namespace rhea::python {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

/// A Python object that C++ may copy and drop on any thread, without the GIL.
class Shared {
 public:
  explicit Shared(py::object object)
      : object_(new py::object(std::move(object)), [](py::object* owned) {
          const py::gil_scoped_acquire gil;
          delete owned;
        }) {}

  /// Only with the GIL.
  const py::object& get() const { return *object_; }

 private:
  std::shared_ptr<py::object> object_;
};

/// Runs `call` with the GIL. A rhea.InputError that it raises stays an InputError on its way through C++.
template <class Call>
auto with_python(const Call& call) {
  const py::gil_scoped_acquire gil;
  try {
    return call();
  } catch (const py::error_already_set& error) {
    if (!error.matches(py::module_::import("rhea._C").attr("InputError"))) throw;
    throw InputError(py::str(error.value()).cast<std::string>());
  }
}

std::shared_ptr<Callback> make_wandb_log(const std::string& folder, const std::string& config, bool resumes);

/// Declares each of a dict's bools, numbers and strings as an option, and sets it to the config's value.
void describe_options(Schema& s, const py::dict& options, std::string_view help);

/// Calls a user's function, and tells StepGraph of each line in it that has made the host wait for the device.
py::object call_watched(const py::object& function, const py::tuple& arguments);

void register_any_family();
void bind_experts_op(py::module_& module);
void bind_model(py::module_& module);
void bind_trainer(py::module_& module);
void bind_rules(py::module_& module);

}  // namespace rhea::python
