// rhea::compile(fn): plain ATen code, run by the back end that compile.backend names.
#pragma once

#include <ATen/core/ivalue.h>

#include "rhea/framework/base/log.h"
#include "rhea/framework/base/registry.h"
#include "rhea/framework/config/schema.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// A function that was handed to compile(). It stays at one address for as long as it can be called.
struct Region {
  using Arguments = std::vector<c10::IValue>;

  std::string name;
  std::function<Tensors(const Arguments&)> function;
};

struct CompileSettings {
  std::string backend = default_backend();
  bool strict = false;
  std::string dump_dir;  ///< If empty, the variable RHEA_COMPILE_DUMP is used.
  std::shared_ptr<Logger> logger;

  /// `fuse` if rhea was built with it, and otherwise `eager`.
  static std::string default_backend();
};

class CompileBackend {
 public:
  virtual ~CompileBackend() = default;

  /// Gives what region.function(arguments) would: its results, their gradients, and its changes to its inputs.
  virtual Tensors run(const Region& region, const Region::Arguments& arguments) = 0;

  CompileSettings settings;
};

Registry<CompileBackend>& compile_backends();
std::shared_ptr<CompileBackend> make_backend(const CompileSettings& settings);

/// While it lives, this thread's compiled functions use `backend`. A Trainer holds one while it works; without any,
/// they use the default settings.
class CompileScope {
 public:
  explicit CompileScope(std::shared_ptr<CompileBackend> backend);
  ~CompileScope();
  CompileScope(const CompileScope&) = delete;
  CompileScope& operator=(const CompileScope&) = delete;

 private:
  std::shared_ptr<CompileBackend> outer_;
};

namespace detail {

Tensors run_region(const Region& region, const Region::Arguments& arguments);

template <class Result, class... Params>
std::function<Result(Params...)> compile(std::function<Result(Params...)> function, std::string name) {
  const auto unboxed = [function]<size_t... I>(const Region::Arguments& arguments, std::index_sequence<I...>) {
    const auto call = [&] { return function(arguments[I].to<std::decay_t<Params>>()...); };
    if constexpr (std::is_void_v<Result>) {
      call();
      return Tensors{};
    } else {
      return Tensors{call()};
    }
  };
  const auto region = std::make_shared<Region>(Region{std::move(name), [unboxed](const Region::Arguments& arguments) {
                                                        return unboxed(arguments, std::index_sequence_for<Params...>());
                                                      }});
  return [region](Params... arguments) -> Result {
    Tensors results = run_region(*region, {c10::IValue(std::forward<Params>(arguments))...});
    if constexpr (std::is_same_v<Result, Tensor>) return results.at(0);
    if constexpr (std::is_same_v<Result, Tensors>) return results;
  };
}

}  // namespace detail

/// Returns a std::function that gives the same results and gradients as `function`.
///
/// `function` takes tensors, optional tensors, lists of them, and numbers, and returns Tensor, Tensors or nothing.
/// `name` is for warnings and dumps.
template <class Function>
auto compile(Function function, std::string name = "function") {
  return detail::compile(std::function(std::move(function)), std::move(name));
}

struct CompileOptions {
  Toggle cuda_graph = Toggle::kAuto, blocks = Toggle::kAuto;
  Strings passes{"transformer_block_bucketing"};
  CompileSettings functions;

  void describe(Schema& s);
  bool buckets_blocks() const { return !passes.empty(); }

  /// The back end for rhea::compile. Throws InputError if this build lacks it.
  std::shared_ptr<CompileBackend> backend(std::shared_ptr<Logger> logger) const;
};

}  // namespace rhea

#define RHEA_REGISTER_COMPILE_BACKEND(name, Type) RHEA_REGISTER(::rhea::compile_backends(), name, Type)
