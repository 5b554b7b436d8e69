#pragma once

#include <deque>
#include <string>
#include <unordered_map>

#include "rhea/framework/nn/module.h"

namespace rhea {

/// Finds the tensors that a model hands from block to block past the Residual, such as in a member of the model.
///
/// In a plain run that is harmless. But a recomputed block's gradient flows only to the inputs that rhea knows of, and
/// a pipeline sends only those to the next stage. So in the first step of such a run, this watches every op: it notes
/// which part of the model made each tensor, and throws an InputError that names both parts if another one reads it.
class HandoverCheck {
 public:
  /// One run of a block, or of the model's code around its blocks.
  struct Part {
    std::string name;  ///< Such as "the block layers.3".
    bool is_recomputed;
  };

  explicit HandoverCheck(const Module& model);

  const Part* add_part(Part part) { return &parts_.emplace_back(std::move(part)); }

  /// Tensors that reach `part` as they should.
  void give(const Part* part, const Tensors& tensors);

  /// While it lives, this thread's ops count as those of `part`. With a null check or part, they are not watched.
  class Scope {
   public:
    Scope(HandoverCheck* check, const Part* part);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

    /// Shows an op's inputs or outputs to the innermost scope.
    static void on_read(const Tensor& tensor, bool is_detach);
    static void on_made(const Tensor& tensor);
    static void on_written(const Tensor& tensor);

   private:
    static thread_local const Scope* current;

    HandoverCheck* check_;
    const Part* part_;
    const Scope* outer_;
    bool was_watching_;
  };

  /// After the step. In a pipeline, a tensor that the model still holds, or lasting memory that it has written to, was
  /// perhaps meant for a block on another rank. Only buffers that live on this rank alone may change.
  void require_nothing_kept() const;

 private:
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Origin {
    WeakTensor tensor;  // It also keeps the address from being used again.
    const Part* maker;
  };

  void check_read(const Tensor& tensor, const Part& reader, bool is_detach) const;
  void set_maker(const Tensor& tensor, const Part* part);

  const Module& model_;
  bool is_pipeline_;
  std::deque<Part> parts_;
  std::unordered_map<const c10::TensorImpl*, Origin> origins_;

  // Only in a pipeline: the memory that parts have changed in place, and the buffers that other ranks keep up to date.
  std::map<c10::weak_intrusive_ptr<c10::StorageImpl>, const Part*> writers_;
  std::map<const c10::StorageImpl*, std::string> remote_buffers_;
};

}  // namespace rhea
