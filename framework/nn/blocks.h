#pragma once

#include <span>

#include "rhea/framework/nn/module.h"
#include "rhea/framework/nn/residual.h"

namespace rhea {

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
    blocks_.push_back(&add<B>(std::to_string(first_number_ + blocks_.size()), std::forward<Args>(args)...));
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
