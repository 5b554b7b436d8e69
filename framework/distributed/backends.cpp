// A Communicator on one of LibTorch's back ends.
#include "rhea/framework/distributed/backends.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

/// Aliases outside autograd: Gloo's copies would otherwise count as changes to tensors saved for the backward pass.
Tensors& flat(Tensors& tensors) {
  for (Tensor& tensor : tensors) tensor = tensor.variable_data().view(-1);
  return tensors;
}

/// The tensor's bytes, in a tensor that does not own them. NCCL's back end asks the allocator to hold back the memory
/// of a message until its stream is done, and during a capture that means until the capture ends: every micro-batch
/// would get new memory. The allocator ignores this alias, and the Pending keeps the owner until the message has
/// arrived.
Tensor borrowed_bytes(const Tensor& tensor) {
  return at::from_blob(tensor.data_ptr(), {static_cast<int64_t>(tensor.nbytes())}, tensor.options().dtype(at::kByte));
}

/// `kept` stays alive until the wait.
Pending pending(std::vector<Work> works, Tensors kept = {}) {
  return Pending([works = std::move(works), kept = std::move(kept)] {
    try {
      for (const Work& work : works) work->wait();
    } catch (const std::exception& error) {
      throw Error("a collective failed, most likely because a rank has died or stalled: ",
                  split(error.what(), '\n')[0]);
    }
  });
}

class BackendCommunicator final : public Communicator {
 public:
  explicit BackendCommunicator(c10::intrusive_ptr<c10d::Backend> backend) : backend_(std::move(backend)) {}

  Pending all_gather(Tensors wholes, Tensors pieces) override {
    return pending({backend_->allgather_into_tensor_coalesced(flat(wholes), flat(pieces))});
  }
  Pending reduce_scatter(Tensors pieces, Tensors wholes) override {
    return pending({backend_->reduce_scatter_tensor_coalesced(flat(pieces), flat(wholes))});
  }
  Pending all_reduce(Tensors tensors) override {
    return pending({tensors.size() == 1 ? backend_->allreduce(tensors) : backend_->allreduce_coalesced(tensors)});
  }
  Pending all_to_all(Tensor received, Tensor sent, Shape receive_counts, Shape send_counts) override {
    return pending({backend_->alltoall_base(received, sent, receive_counts, send_counts)}, {received, sent});
  }
  Pending send(const Tensors& tensors, int member) override { return transfer(&c10d::Backend::send, tensors, member); }
  Pending receive(const Tensors& tensors, int member) override {
    return transfer(&c10d::Backend::recv, tensors, member);
  }

 private:
  /// NCCL moves all the tensors in one launch, and Gloo one after another.
  Pending transfer(Work (c10d::Backend::*start)(Tensors&, int, int), const Tensors& tensors, int member) {
    const bool is_one_launch = backend_->supportsCoalescing();
    std::vector<Work> works;
    try {
      if (is_one_launch) backend_->startCoalescing();
      for (const Tensor& tensor : tensors) {
        Tensors bytes{borrowed_bytes(tensor)};
        works.push_back((backend_.get()->*start)(bytes, member, /*tag=*/0));
      }
      if (is_one_launch) works = {backend_->endCoalescing()};
    } catch (const std::exception& error) {  // Gloo notices a closed connection at once.
      throw Error("a message to or from pipeline rank ", member,
                  " failed, most likely because a rank has died or stalled: ", split(error.what(), '\n')[0]);
    }
    return pending(std::move(works), tensors);
  }

  c10::intrusive_ptr<c10d::Backend> backend_;
};

}  // namespace

// Gloo has no abort. But when a receive times out, it fails all other work and closes its connections.
void interrupt(c10d::Backend& backend) {
  constexpr int kUnusedTag = 1;
  const auto attempt = [](const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception&) {
      return;  // The job is already failing, for a better reason.
    }
  };
  if (backend.getBackendName() != "gloo") return attempt([&] { backend.abort(); });
  Tensors never_sent{at::empty({1})};
  for (int peer = 0; peer < backend.getSize(); ++peer) {
    if (peer != backend.getRank())
      attempt([&] { backend.recv(never_sent, peer, kUnusedTag)->wait(std::chrono::milliseconds(1)); });
  }
}

std::shared_ptr<Communicator> communicator_on(c10::intrusive_ptr<c10d::Backend> backend) {
  return std::make_shared<BackendCommunicator>(std::move(backend));
}

}  // namespace rhea
