#pragma once

#include <map>
#include <memory>

#include "rhea/framework/runtime/side_stream.h"
#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// Keeps the inputs of a stage's recomputed blocks in host memory until the backward pass needs them. Each is copied
/// out while its block runs, and copied back while the block after it is recomputed.
///
/// The host memory is made in the first step and then used again, since none can be pinned while a graph is captured.
class InputOffload {
 public:
  explicit InputOffload(at::Device device) : stream_(device) {}

  /// One input, from its block's forward pass to its backward pass.
  class Parked {
   public:
    Parked(InputOffload& owner, const Tensor& input);
    ~Parked();
    Parked(const Parked&) = delete;
    Parked& operator=(const Parked&) = delete;

    /// After the block's forward pass: lets go of the device's memory.
    void leave_device();

    /// Returns the input, and starts to fetch the one that was parked before it.
    Tensor fetch();

   private:
    void start_fetch();
    void finish_copy();

    InputOffload& owner_;
    std::weak_ptr<Parked> previous_;
    Tensor on_device_, on_host_;
    std::function<void()> wait_for_copy_;
  };

  void start_pass() { last_.reset(); }

  /// Starts to copy `input` to the host.
  std::shared_ptr<Parked> park(const Tensor& input);

 private:
  using Kind = std::pair<Shape, at::ScalarType>;

  SideStream stream_;  // All copies take turns on it, so none overwrites host memory that an earlier one still reads.
  std::multimap<Kind, Tensor> unused_;
  std::weak_ptr<Parked> last_;
};

}  // namespace rhea
