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
};

class BlockRunner {
 public:
  virtual ~BlockRunner() = default;
  virtual void run(std::span<Block* const> blocks, Residual& x, const Batch& batch) = 0;
};

/// Blocks that run one after another, named by their number.
class Blocks : public Module {
 public:
  using Module::Module;

  template <class B, class... Args>
  void append(Args&&... args) {
    blocks_.push_back(&add<B>(std::to_string(blocks_.size()), std::forward<Args>(args)...));
  }

  void operator()(Residual& x, const Batch& batch) {
    if (context().block_runner != nullptr) return context().block_runner->run(blocks_, x, batch);
    for (Block* block : blocks_) block->forward(x, batch);
  }

  std::span<Block* const> all() const { return blocks_; }

 private:
  std::vector<Block*> blocks_;
};

}  // namespace rhea
