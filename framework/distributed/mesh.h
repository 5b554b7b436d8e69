#pragma once

#include <functional>
#include <memory>
#include <string>

#include "rhea/kernels/common/tensor.h"

namespace rhea {

/// A collective in flight. Its tensors must not be touched until wait() has been called.
class Pending {
 public:
  Pending() = default;
  explicit Pending(std::function<void()> wait) : wait_(std::move(wait)) {}

  /// On a GPU this makes the current stream wait, not the host.
  void wait() {
    if (wait_) std::exchange(wait_, nullptr)();
  }

 private:
  std::function<void()> wait_;
};

/// Carries a Mesh's collectives. Each call is one launch, whatever the number of tensors. All tensors are contiguous,
/// pieces are joined in rank order along axis 0, and reductions are sums.
class Communicator {
 public:
  virtual ~Communicator() = default;
  virtual Pending all_gather(Tensors wholes, Tensors pieces) = 0;
  virtual Pending reduce_scatter(Tensors pieces, Tensors wholes) = 0;
  virtual Pending all_reduce(Tensors tensors) = 0;
  virtual Pending all_to_all(Tensor received, Tensor sent, Shape receive_counts, Shape send_counts) = 0;

  /// To or from one member. The messages between two members arrive in the order in which they were sent. Only
  /// pipelines need these; by default they throw.
  virtual Pending send(const Tensors& tensors, int member);
  virtual Pending receive(const Tensors& tensors, int member);
};

/// The ranks that differ from this one only along one dimension of the job: `size` ranks, `stride` apart.
/// A dimension that is off has size 1, and its collectives only hand their input on.
class Mesh {
 public:
  /// What a mesh's collectives carry. Each purpose has its own communicator, so that the layer that waits for its
  /// activations does not queue behind a prefetch of weights, nor that behind a reduction of gradients.
  enum class Purpose : uint8_t { kWeights, kGradients, kActivations };

  Mesh() = default;
  Mesh(std::string name, int size, int stride, int world_rank, Purpose purpose = Purpose::kWeights)
      : name_(std::move(name)), size_(size), stride_(stride), world_rank_(world_rank), purpose_(purpose) {}

  void attach(std::shared_ptr<Communicator> communicator) { communicator_ = std::move(communicator); }

  const std::string& name() const { return name_; }
  int size() const { return size_; }
  int stride() const { return stride_; }
  int rank() const { return rank_of(world_rank_); }
  int world_rank() const { return world_rank_; }

  /// Any process's position along this dimension.
  int rank_of(int world_rank) const { return world_rank / stride_ % size_; }
  int world_rank_of(int member) const { return world_rank_ + (member - rank()) * stride_; }

  /// Meshes for which this is equal share a communicator, on which collectives run one after another.
  std::string communicator_name() const;

  Tensor all_gather(const Tensor& piece) const;
  Tensor reduce_scatter(const Tensor& whole) const;
  void all_reduce(const Tensor& tensor) const { start_all_reduce({tensor}).wait(); }

  /// The counts are rows (axis 0) for each member, and must agree between sender and receiver.
  Tensor all_to_all(const Tensor& sent, const Shape& receive_counts, const Shape& send_counts) const;

  [[nodiscard]] Pending start_all_gather(const Tensors& wholes, const Tensors& pieces) const;
  [[nodiscard]] Pending start_reduce_scatter(const Tensors& pieces, const Tensors& wholes) const;
  [[nodiscard]] Pending start_all_reduce(const Tensors& tensors) const;
  [[nodiscard]] Pending start_all_to_all(Tensor& received, const Tensor& sent, const Shape& receive_counts,
                                         const Shape& send_counts) const;  ///< It also allocates `received`.

  /// Contiguous tensors, to or from another member.
  [[nodiscard]] Pending start_send(const Tensors& tensors, int member) const;
  [[nodiscard]] Pending start_receive(const Tensors& tensors, int member) const;

 private:
  Communicator& communicator() const;
  void check_pieces(const Tensors& wholes, const Tensors& pieces) const;

  std::string name_;
  int size_ = 1, stride_ = 1, world_rank_ = 0;
  Purpose purpose_ = Purpose::kWeights;
  std::shared_ptr<Communicator> communicator_;
};

}  // namespace rhea
