// The weights and layers of a torch.nn.Module, as rhea's. adoption.py says which there are, and calls them.
#pragma once

#include <set>

#include "bindings.h"
#include "rhea/framework/nn/model.h"

namespace rhea::python {

/// A block's tensors, of which the first stands for the residual stream.
Residual as_residual(const Tensors& tensors);

/// Each result is a new alias, so that the module may change it in place: autograd forbids that for what rhea's hooks
/// pass through.
Tensors as_tensors(Residual x);

/// The Blueprint of a Python model, with the options of this resolved section.
py::object blueprint_of(const Value& model);

/// Lets Adopted give weights and layers to a module.
template <class Base>
class Open : public Base {
 public:
  using Base::add;
  using Base::add_buffer;
  using Base::add_weight;
  using Base::Base;
};

class Adopted final : public Open<Module> {
 public:
  /// A weight's home is the number of its block, or one of these. A pipeline keeps the embeddings on its first stage,
  /// and what else lies outside the blocks on all.
  static constexpr int kRoot = -1, kEmbeddings = -2;

  Adopted(const Scope& scope, const py::object& blueprint);

  Head& head() const { return *head_; }
  const py::object& adoption() const { return adoption_.value().get(); }  // NOLINT(bugprone-unchecked-optional-access)
  SequentialModel::Parts parts() const { return {{&embeddings_}, blocks_, {}}; }

  /// Calls a method of the Adoption, which runs the whole module or a part of it.
  Tensors run(const char* method, const Batch& batch, const Tensors& inputs = {}, int block = kRoot);

  static void bind(py::module_& module);

 private:
  static void bind_building(py::class_<Adopted>& adopted);

  template <class Add>
  decltype(auto) in(int home, const Add& add);

  Weight& add_plain(int home, const std::string& name, const Shape& shape, const std::string& role, bool in_float32,
                    bool is_frozen);
  Head& add_head(const std::string& name, int64_t inputs, int64_t outputs, bool bias, Weight* tied_to);

  Tensors run_block(size_t index, const Tensors& inputs, const py::object& body);
  Tensor read(Weight& weight);
  Tensor apply(const Module& layer, const Tensor& x, const std::function<Tensor(const Tensor&)>& function);

  template <class... Arguments>
  Tensors call(const Shared& function, const Arguments&... arguments) const;
  Shared method(const char* name) const;
  void agree_on_used_weights(const Weights& weights);

  Open<Module>& embeddings_;
  Blocks& blocks_;
  Head* head_ = nullptr;
  std::optional<Shared> adoption_;
  std::set<Weight*> used_;  // Since run() began.
};

}  // namespace rhea::python
