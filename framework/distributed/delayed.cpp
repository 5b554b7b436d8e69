#include "rhea/framework/distributed/delayed.h"

#include <ATen/ATen.h>

#include "rhea/framework/runtime/side_stream.h"
#include "rhea/kernels/link/link.h"

namespace rhea {
namespace {

class DelayedCommunicator final : public Communicator {
 public:
  DelayedCommunicator(std::shared_ptr<Communicator> inner, at::Device device, double most_seconds)
      : inner_(std::move(inner)), device_(device), most_seconds_(most_seconds), stream_(device) {}

  Pending all_gather(Tensors wholes, Tensors pieces) override {
    return late(wholes, [&](const Tensors& results) { return inner_->all_gather(results, pieces); });
  }
  Pending reduce_scatter(Tensors pieces, Tensors wholes) override {
    return late(pieces, [&](const Tensors& results) { return inner_->reduce_scatter(results, wholes); });
  }
  Pending all_reduce(Tensors tensors) override {
    return late(tensors, [&](const Tensors& results) { return inner_->all_reduce(results); });
  }
  Pending all_to_all(Tensor received, Tensor sent, Shape receive_counts, Shape send_counts) override {
    return late({received}, [&](const Tensors& results) {
      return inner_->all_to_all(results[0], sent, receive_counts, send_counts);
    });
  }
  Pending send(const Tensors& tensors, int member) override {
    return late({}, [&](const Tensors& /*results*/) { return inner_->send(tensors, member); });
  }
  Pending receive(const Tensors& tensors, int member) override {
    return late(tensors, [&](const Tensors& results) { return inner_->receive(results, member); });
  }

 private:
  Pending late(const Tensors& results, const std::function<Pending(const Tensors&)>& start) const {
    const auto pending = std::make_shared<Pending>();
    if (device_.is_cuda()) {
      const auto paused = stream_.run([&] {
        kernels::pause_at_random(device_, most_seconds_);
        *pending = start(results);
      });
      return Pending([pending, paused] {
        paused();
        pending->wait();
      });
    }
    Tensors hidden;
    for (const Tensor& result : results) hidden.push_back(result.variable_data().clone());
    *pending = start(hidden);
    for (const Tensor& result : results) {
      if (result.is_floating_point()) result.variable_data().fill_(NAN);
    }
    return Pending([pending, results, hidden] {
      pending->wait();
      for (size_t i = 0; i < results.size(); ++i) results[i].variable_data().copy_(hidden[i]);
    });
  }

  std::shared_ptr<Communicator> inner_;
  at::Device device_;
  double most_seconds_;
  SideStream stream_;
};

}  // namespace

std::shared_ptr<Communicator> delayed(std::shared_ptr<Communicator> communicator, at::Device device,
                                      double most_seconds) {
  return most_seconds > 0 ? std::make_shared<DelayedCommunicator>(std::move(communicator), device, most_seconds)
                          : communicator;
}

}  // namespace rhea
