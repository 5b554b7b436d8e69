#include "rhea/framework/distributed/modelled_links.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/text.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/link/link.h"

namespace rhea {

class ModelledLinks::Link final : public Communicator {
 public:
  Link(ModelledLinks& links, Mesh mesh, const SideStream& stream)
      : links_(links), mesh_(std::move(mesh)), stream_(stream) {}

  Pending all_gather(Tensors wholes, Tensors pieces) override {
    return start("all-gather", wholes, pieces, ring_seconds(wholes, 1), /*varies=*/true);
  }
  Pending reduce_scatter(Tensors pieces, Tensors wholes) override {
    return start("reduce-scatter", pieces, wholes, ring_seconds(wholes, 1));
  }
  Pending all_reduce(Tensors tensors) override {
    return start("all-reduce", tensors, tensors, ring_seconds(tensors, 2));
  }

  /// Every other member is taken to send what this one sends to itself.
  Pending all_to_all(Tensor received, Tensor sent, Shape receive_counts, Shape send_counts) override {
    const Tensors outgoing = sent.split_with_sizes(send_counts);
    const Tensors incoming = received.split_with_sizes(receive_counts);
    Tensors sources;
    for (const Tensor& part : incoming) sources.push_back(outgoing[mesh_.rank()].slice(0, 0, part.size(0)));
    std::array<double, 2> bytes{};  // Inside the node, and out of it.
    for (int member = 0; member < mesh_.size(); ++member)
      bytes[is_remote(member) ? 1 : 0] += member == mesh_.rank() ? 0 : bytes_of({outgoing[member]});
    return start("all-to-all", incoming, sources, links_.speeds_.direct_seconds(bytes[0], bytes[1]));
  }

  Pending send(const Tensors& tensors, int member) override {
    return start("message", tensors, tensors, message_seconds(tensors, member));
  }

  Pending receive(const Tensors& tensors, int member) override {
    std::deque<Tensor>& queue = links_.messages_[member];
    const Tensor known = queue.empty() ? Tensor() : queue.front();
    if (!queue.empty()) queue.pop_front();
    Tensors sources;
    for (const Tensor& tensor : tensors)
      sources.push_back(known.defined() ? copy_to_device(known, links_.device_) : noise_for(tensor));
    return start("message", tensors, sources, message_seconds(tensors, member));
  }

 private:
  static double bytes_of(const Tensors& tensors) {
    double bytes = 0;
    for (const Tensor& tensor : tensors) bytes += static_cast<double>(tensor.nbytes());
    return bytes;
  }

  bool is_remote(int member) const {
    return mesh_.world_rank_of(member) / links_.speeds_.gpus_per_node !=
           mesh_.world_rank() / links_.speeds_.gpus_per_node;
  }

  double ring_seconds(const Tensors& wholes, int rounds) const {
    const int size = mesh_.size();
    return links_.speeds_.ring_seconds(rounds * bytes_of(wholes) * (size - 1) / size, size, mesh_.stride());
  }

  double message_seconds(const Tensors& tensors, int member) const {
    const double bytes = bytes_of(tensors);
    return is_remote(member) ? links_.speeds_.direct_seconds(0, bytes) : links_.speeds_.direct_seconds(bytes, 0);
  }

  /// Products of zeros draw less power, and so would run too fast.
  Tensor noise_for(const Tensor& tensor) {
    constexpr int64_t kElements = 1 << 20;
    Tensor& noise = links_.noise_[tensor.scalar_type()];
    if (!noise.defined()) {
      noise = at::zeros({kElements}, tensor.options());
      if (noise.is_floating_point()) noise.normal_();
    }
    return noise.slice(0, 0, tensor.numel());
  }

  Pending start(const std::string& collective, const Tensors& to, const Tensors& from, double seconds,
                bool varies = false) {
    const std::string kind = str(collective, " on ", mesh_.name());
    Use& use = links_.uses[kind];
    use = {use.launches + 1, use.seconds + seconds, std::max(use.longest, seconds)};
    std::vector<kernels::LinkCopy> copies;
    copies.reserve(to.size());
    // Weights and activations may be shifted. A table of fp32 statistics must keep its order.
    for (size_t i = 0; i < to.size(); ++i)
      copies.push_back(kernels::link_copy(to[i], from[i], varies && to[i].element_size() <= 2));
    const auto occupy = [&] { kernels::occupy_link(links_.device_, copies, links_.is_free(kind) ? 0 : seconds); };
    return Pending([wait = stream_.run(occupy), kept = std::pair(to, from)] { wait(); });
  }

  ModelledLinks& links_;
  Mesh mesh_;
  const SideStream& stream_;
};

std::shared_ptr<Communicator> ModelledLinks::communicator(const Mesh& mesh) {
  return std::make_shared<Link>(*this, mesh, streams_.try_emplace(mesh.communicator_name(), device_).first->second);
}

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
