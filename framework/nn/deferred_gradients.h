#pragma once

#include <functional>
#include <string>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// Weight gradients whose products are put off.
///
/// A layer's backward pass has two halves. The gradient of its input is urgent, since all earlier layers wait for it.
/// The gradient of its weight is needed only by the optimizer, so a schedule can use it to fill idle time.
class DeferredGradients {
 public:
  using Work = std::function<void(const Tensors& operands)>;

  /// `operands` are the tensors that `work` reads. `name` is for errors.
  void add(std::string name, Tensors operands, Work work);

  /// Runs the work in the order in which it was added, and lets go of each one's operands before the next.
  void run();

 private:
  struct Entry {
    std::string name;
    Tensors operands;
    Shape versions;
    Work work;
  };
  std::vector<Entry> entries_;
};

}  // namespace rhea
