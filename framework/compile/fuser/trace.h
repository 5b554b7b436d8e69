#pragma once

#include <ATen/ThreadLocalState.h>
#include <c10/core/TensorImpl.h>

#include "rhea/framework/compile/fuser/group.h"

namespace rhea::fuser {

/// The dispatch key under which the fuser sees ops. It lies above autograd, and LibTorch itself does not use it.
constexpr c10::DispatchKey kKey = c10::DispatchKey::DeferredInit;

/// One call of a compiled function. Fusible ops give deferred tensors, which have a shape and an expression but no
/// memory. They are computed, together, when a library call or the caller needs them. In-place ops are put off
/// likewise.
class Trace {
 public:
  using View = std::function<Tensor(const Tensor&)>;

  explicit Trace(std::string dump_dir) : dump_dir_(std::move(dump_dir)) {}

  static bool is_deferred(const Tensor& tensor);

  /// The tensor itself, or what a deferred one has become once it was computed.
  static Tensor resolved(const Tensor& tensor);

  /// Its value now.
  Expr read(const Tensor& tensor);

  Tensor defer(const Expr& value, at::ScalarType dtype, at::Device device);

  /// Of a deferred tensor. Where it can, it takes the view of the expression's inputs and so computes nothing.
  Tensor view(const Tensor& tensor, const View& view);

  /// Gives a tensor a new value. Returns false, having done nothing, if autograd or a view must see the change.
  bool assign(const Tensor& tensor, const Expr& value);

  /// Computes these tensors, and carries out the assignments that were put off. Returns real tensors.
  Tensors compute(const Tensors& tensors);

  /// Before memory is overwritten: gives the expressions that read it a copy.
  void preserve(const Tensor& target);

 private:
  struct Deferred;
  struct Assignment {
    Tensor target;
    Expr value;
  };

  static Deferred* state_of(const Tensor& tensor);
  Tensor wrap(const Expr& value, const Tensor& layout, at::Device device);
  Expr remember(const Expr& load);
  std::vector<Deferred*> live() const;
  void protect_readers(const std::vector<Assignment>& writes, std::vector<Deferred*>& wanted);
  void settle(Deferred& tensor, const Tensor& real);

  std::string dump_dir_;
  at::ThreadLocalState at_start_;  // Work may fall due inside a kernel's call, where autograd is switched off.
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> deferred_;
  std::vector<std::weak_ptr<Node>> loads_;
  std::vector<Assignment> assignments_;
  bool has_gradients_ = false;
};

}  // namespace rhea::fuser
