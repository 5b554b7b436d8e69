#include "rhea/framework/train/trainer.h"

#include <ATen/ATen.h>

#include "../../cli/failure.h"
#include "../../cli/stop_signals.h"
#include "bindings.h"
#include "rhea/framework/metrics/step_metrics.h"

namespace rhea::python {
namespace {

/// For an object with after_step(), on_metrics(json) and on_failure().
class PythonCallback final : public Callback {
 public:
  explicit PythonCallback(py::object callback) : callback_(std::move(callback)) {}

  void after_step(Trainer& /*trainer*/) override {
    const py::gil_scoped_acquire gil;
    callback_.get().attr("after_step")();
  }

  void on_metrics(const StepMetrics& metrics) override {
    const py::gil_scoped_acquire gil;
    callback_.get().attr("on_metrics")(json_line_of(metrics));
  }

  void on_failure() override {
    const py::gil_scoped_acquire gil;
    callback_.get().attr("on_failure")();
  }

 private:
  Shared callback_;
};

/// Python runs its own signal handlers, such as a second Ctrl-C's, only when it is asked to.
struct PythonSignals final : Callback {
  void after_step(Trainer& /*trainer*/) override {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
};

/// For quiet=True: it drops the progress, and makes each warning one of Python's.
struct QuietLogger final : Logger {
  void write(Level level, std::string_view message) override {
    if (level != Level::kWarning) return;
    const py::gil_scoped_acquire gil;
    py::module_::import("warnings").attr("warn")(py::bytes(message).attr("decode")("utf-8", "replace"));
  }
};

/// For a function from a sample's number and its length to its tokens and labels, as int64 [2, length].
class PythonSource final : public DataSource {
 public:
  explicit PythonSource(py::object read) : read_(std::move(read)) {}

  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    const py::gil_scoped_acquire gil;
    const auto both = read_.get()(sample, tokens.size()).cast<Tensor>();
    std::copy_n(both.const_data_ptr<int64_t>(), tokens.size(), tokens.begin());
    std::copy_n(both.const_data_ptr<int64_t>() + tokens.size(), labels.size(), labels.begin());
  }

  std::string summary() const override { return "a source in Python"; }

 private:
  Shared read_;
};

/// Its destructor joins threads that may need the GIL.
template <class T>
std::shared_ptr<T> owned_by_python(T* object) {
  return std::shared_ptr<T>(object, [](T* owned) {
    std::optional<py::gil_scoped_release> waiting;
    if (PyGILState_Check() != 0) waiting.emplace();
    delete owned;
  });
}

std::shared_ptr<Trainer> make_trainer(const Config& config, const std::shared_ptr<World>& world, const py::object& read,
                                      bool is_quiet) {
  TrainerParts parts{.world = world, .on_hang = [](const std::string& message) { cli::fail(message, 1); }};
  if (is_quiet) parts.logger = world->launch().rank == 0 ? std::make_shared<QuietLogger>() : std::make_shared<Logger>();
  if (!read.is_none()) parts.data = std::make_shared<PythonSource>(read);
  const py::gil_scoped_release waiting;
  const std::shared_ptr<Trainer> trainer = owned_by_python(new Trainer(config, std::move(parts)));
  trainer->add(std::make_shared<PythonSignals>());
  return trainer;
}

/// Calls Trainer::request_stop() at a signal, until end() returns the signal that has come, or 0.
class StoppingOnSignals {
 public:
  explicit StoppingOnSignals(std::shared_ptr<Trainer> trainer)
      : trainer_(std::move(trainer)), signals_(std::in_place, *trainer_) {}

  int end() {
    const int received = signals_ ? signals_->received() : 0;
    signals_.reset();
    trainer_.reset();
    return received;
  }

 private:
  std::shared_ptr<Trainer> trainer_;
  std::optional<cli::StopSignals> signals_;
};

/// Gathers what is stored: the gradient times the step's loss scale.
Tensor scaled_gradient(const Trainer& trainer, const std::string& name) {
  const c10::DeviceGuard guard(trainer.model().context().device);
  const Parameter& parameter = trainer.parameter(name);
  const ShardedTensor& grad = parameter.grad;  // Without a gradient in this step, it may still hold an earlier one.
  return (parameter.has_grad ? grad : ShardedTensor::zeros(grad.layout(), grad.local().options()))
      .gather()
      .to(at::kFloat);
}

std::map<std::string, Tensor> optimizer_state(const Trainer& trainer, const std::string& name) {
  const c10::DeviceGuard guard(trainer.model().context().device);
  const std::string prefix = trainer.parameter(name).name + "/";
  std::map<std::string, Tensor> states;
  for (const StateTensor& state : trainer.optimizer().state()) {
    if (state.name.starts_with(prefix)) states[state.name.substr(prefix.size())] = state.value.gather();
  }
  return states;
}

}  // namespace

std::shared_ptr<Callback> make_wandb_log(const std::string& folder, const std::string& config, bool resumes) {
  return with_python([&] {
    return std::make_shared<PythonCallback>(
        py::module_::import("rhea.wandb_log").attr("WandbLog")(folder, config, resumes));
  });
}

void bind_trainer(py::module_& module) {
  py::class_<Config>(module, "Config")
      .def_static("from_file", [](const std::string& path) { return Config::from_file(path); })
      .def_static("from_yaml", [](const std::string& text) { return Config::from_yaml(text); })
      .def("drop", [](Config& config, const std::string& key) { config.take(key); })
      .def("set", [](Config& config, const std::string& key, const std::string& yaml) { config.set_yaml(key, yaml); });
  py::class_<StoppingOnSignals>(module, "StoppingOnSignals")
      .def(py::init<const std::shared_ptr<Trainer>&>())
      .def("end", &StoppingOnSignals::end, WithoutGil());
  py::class_<World, std::shared_ptr<World>>(module, "World").def(py::init([] { return owned_by_python(new World()); }));
  py::class_<Trainer, std::shared_ptr<Trainer>>(module, "Trainer")
      .def(py::init(&make_trainer))
      .def("add", [](Trainer& trainer,
                     py::object callback) { trainer.add(std::make_shared<PythonCallback>(std::move(callback))); })
      .def("train", &Trainer::train, WithoutGil())
      .def("step", &Trainer::step, WithoutGil())
      .def("flush", &Trainer::flush, WithoutGil())
      .def("save", &Trainer::save, WithoutGil())
      .def("finish", &Trainer::finish, WithoutGil())
      .def("request_stop", &Trainer::request_stop, WithoutGil())
      .def("weight", &Trainer::weight, WithoutGil())
      .def("scaled_gradient", scaled_gradient, WithoutGil())
      .def("optimizer_state", optimizer_state, WithoutGil())
      .def("report", &Trainer::report)
      .def("is_done", &Trainer::is_done)
      .def("is_captured", &Trainer::is_captured)
      .def("steps_taken", &Trainer::steps_taken)
      .def("rank", [](const Trainer& trainer) { return trainer.dims().world.rank(); })
      .def("saves", [](const Trainer& trainer) { return trainer.options().checkpoint.saves(); })
      .def("config", [](const Trainer& trainer) { return trainer.options().resolved; })
      .def("metrics", [](const Trainer& trainer) { return json_line_of(trainer.metrics()); })
      .def("parameter_names", [](const Trainer& trainer) { return names_of(trainer.model().parameters()); });
}

}  // namespace rhea::python
