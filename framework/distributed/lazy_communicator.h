#pragma once

#include <memory>

#include "rhea/framework/distributed/mesh.h"

namespace rhea {

/// Connects at its first collective, so a mesh that a job never uses costs neither time nor NCCL's buffers.
class LazyCommunicator final : public Communicator {
 public:
  using Connect = std::function<std::shared_ptr<Communicator>()>;

  explicit LazyCommunicator(Connect connect) : connect_(std::move(connect)) {}

  /// The next collective connects anew. Every member must call it at the same point.
  void disconnect() { connected_.reset(); }

  Pending all_gather(Tensors wholes, Tensors pieces) override { return connected().all_gather(wholes, pieces); }
  Pending reduce_scatter(Tensors pieces, Tensors wholes) override { return connected().reduce_scatter(pieces, wholes); }
  Pending all_reduce(Tensors tensors) override { return connected().all_reduce(tensors); }
  Pending all_to_all(Tensor received, Tensor sent, Shape receive_counts, Shape send_counts) override {
    return connected().all_to_all(received, sent, receive_counts, send_counts);
  }
  Pending send(const Tensors& tensors, int member) override { return connected().send(tensors, member); }
  Pending receive(const Tensors& tensors, int member) override { return connected().receive(tensors, member); }

 private:
  Communicator& connected() {
    if (!connected_) connected_ = connect_();
    return *connected_;
  }

  Connect connect_;
  std::shared_ptr<Communicator> connected_;
};

}  // namespace rhea
