#pragma once

#include "rhea/framework/nn/context.h"

namespace rhea {

/// A recomputed block runs again only to restore what its layers saved. Nobody reads the block's output then, so the
/// layer that ends it can leave out its last product, and TP's collective behind that.
///
/// The first run shows which layer that is: one after which the block calls no op at all, as in `x += mlp(...)`.
class LastLayer {
 public:
  /// Computes a layer's result. If the argument is false, the result's values may be anything.
  using Layer = std::function<Tensor(bool wants_values)>;

  /// For layers. Outside a recomputed block, it simply calls layer(true).
  static Tensor run(const Context& context, const Layer& layer);

  /// Each calls `block`, which is one run of the block's forward().
  void first_run(Context& context, const std::function<void()>& block);
  void second_run(Context& context, const std::function<void()>& block);

 private:
  int layers_ = 0;    // So far in this run.
  int last_ = 0;      // The number of the layer whose result is not read, or 0.
  int64_t ops_ = -1;  // The thread's count of ops when the latest layer ended.
};

}  // namespace rhea
