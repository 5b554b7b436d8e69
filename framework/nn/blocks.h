// A model's blocks, and the Residual that passes between them.
#pragma once

#include <span>

#include "rhea/framework/base/text.h"
#include "rhea/framework/nn/module.h"

namespace rhea {

/// All that passes from one block to the next: the residual stream, [tokens, dim], and any named side tensors.
///
/// `x += branch` puts the addition off, so that the next norm does it in the same pass over memory.
///
/// A side tensor is for what a later block needs beside the stream: the first embedding, a U-net's skip, a value
/// residual. Recomputation and pipelines see it here, and would not see it in a member of the model.
class Residual {
 public:
  using Sides = std::map<std::string, Tensor>;

  explicit Residual(Tensor x) : terms_{std::move(x)} {}
  explicit Residual(Tensors terms) : terms_(std::move(terms)) {}
  Residual(Tensors terms, Sides sides) : terms_(std::move(terms)), sides_(std::move(sides)) {}

  /// Replaces the stream and keeps the side tensors, which assigning a new Residual would drop.
  Residual& operator=(const Tensor& x) {
    terms_ = {x};
    return *this;
  }

  Residual& operator+=(const Tensor& branch) {
    terms_ = {value(), branch};
    return *this;
  }

  const Tensor& value() {
    if (terms_.size() > 1) terms_ = {terms_[0].add(terms_[1])};
    return terms_[0];
  }

  /// One tensor, or two whose sum is the value.
  const Tensors& terms() const { return terms_; }

  /// Adds a side tensor of any shape and dtype, or replaces the one of that name.
  void set_side(const std::string& name, Tensor tensor);

  /// Both throw if there is none of that name. take_side() also removes it, so that it travels no further.
  Tensor side(const std::string& name) const;
  Tensor take_side(const std::string& name);

  bool has_side(const std::string& name) const { return sides_.contains(name); }
  const Sides& sides() const { return sides_; }

 private:
  Tensors terms_;
  Sides sides_;
};

// What crosses the edge of a block or a stage, as a flat map: the residual stream under the empty name, and each side
// tensor under its own. Gradients travel the other way under the same names.

using Boundary = std::map<std::string, Tensor>;

inline const std::string kStream;

/// Completes the stream's pending addition.
Boundary boundary_of(Residual x);
Residual residual_of(Boundary boundary);

/// The stream, and the side tensors that need a gradient.
Strings differentiable_names(const Boundary& boundary);

/// In the order of `names`; undefined where the boundary has none.
Tensors tensors_of(const Boundary& boundary, const Strings& names);

/// `boundary`, with each defined one of `tensors` under its name.
Boundary with_tensors(Boundary boundary, const Strings& names, const Tensors& tensors);

/// The same values without their history. Those that needed a gradient become leaves that do.
Boundary detached(Boundary boundary);

/// The stream's terms, and then the side tensors.
Tensors all_tensors(const Residual& x);

/// The unit of sharding, recomputation and pipelining. A block is only mathematics: it knows no rank, stream or
/// collective. Whatever it hands to a later block goes through `x`.
class Block : public Module {
 public:
  using Module::Module;
  virtual void forward(Residual& x, const Batch& batch) = 0;

  /// For muP in depth: a regular expression that finds, in their names, the parameters which end the block's branches.
  /// Multiplying all of them by a number must multiply each branch by it. Without one, the block cannot change depth.
  virtual std::string branch_outputs() const { return ""; }

  /// With metrics.activation_rms, the pass calls this on the block's output.
  void report_activation_rms(const Residual& x) const {
    if (output_rms_ != nullptr && output_rms_->is_wanted()) output_rms_->report(Residual(x.terms()).value());
  }

  const Linear* last_layer() const { return last_layer_; }

 protected:
  /// Declares that forward() ends with `x += ` this Linear's result, and that nothing else in the block reads that
  /// result or the sum. A block is recomputed only to restore what its layers saved, so that run can leave out the
  /// last matmul, and TP's collective behind it. A block that does read them is refused.
  void ends_with(const Linear& linear) { last_layer_ = &linear; }

 private:
  const Linear* last_layer_ = nullptr;
  const ModelMetric* output_rms_ =
      context().layers.logs_activation_rms
          ? &add_metric("activation_rms/" + path(), ModelMetric::Reduction::kRootMeanSquare)
          : nullptr;
};

class BlockRunner {
 public:
  virtual ~BlockRunner() = default;
  virtual void run(std::span<Block* const> blocks, Residual& x, const Batch& batch) = 0;

  /// For a model whose own code calls its blocks one by one: runs `body` as blocks[index]. It may be called again
  /// later, to recompute the block.
  using Body = std::function<void(Residual&)>;
  virtual void run_one(std::span<Block* const> blocks, size_t index, Residual& x, const Body& body) = 0;

  /// Calls `use` with the head's weights gathered.
  virtual void with_head(const std::function<void()>& use) { use(); }
};

/// Blocks that run one after another, named by their number.
class Blocks : public Module {
 public:
  explicit Blocks(Scope scope, size_t first_number = 0) : Module(std::move(scope)), first_number_(first_number) {}

  template <class B, class... Args>
  void append(Args&&... args) {
    append_as<B>(std::to_string(first_number_ + blocks_.size()), std::forward<Args>(args)...);
  }

  template <class B, class... Args>
  void append_as(std::string_view name, Args&&... args) {
    blocks_.push_back(&add<B>(name, std::forward<Args>(args)...));
  }

  void operator()(Residual& x, const Batch& batch) {
    if (BlockRunner* runner = PassState::current().block_runner) return runner->run(blocks_, x, batch);
    for (Block* block : blocks_) block->forward(x, batch);
  }

  std::span<Block* const> all() const { return blocks_; }

 private:
  size_t first_number_;
  std::vector<Block*> blocks_;
};

}  // namespace rhea
