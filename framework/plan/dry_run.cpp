#include "rhea/framework/plan/dry_run.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <condition_variable>
#include <deque>
#include <future>

#include "rhea/framework/plan/meta_kernels.h"

namespace rhea {

/// The host tensors that the ranks send each other. Whichever rank is running holds `turn`.
class Mailboxes {
 public:
  void post(int sender, int receiver, const Tensor& tensor) {
    queues_[{sender, receiver}].push_back(tensor.clone());
    changed_.notify_all();
  }

  /// Lets the other ranks run until there is one.
  Tensor take(int sender, int receiver) {
    std::deque<Tensor>& queue = queues_[{sender, receiver}];
    changed_.wait(turn, [&] { return !queue.empty() || ended_.contains(sender); });
    if (queue.empty()) throw NoMessage();
    Tensor tensor = std::move(queue.front());
    queue.pop_front();
    return tensor;
  }

  void end(int rank) {
    ended_.insert(rank);
    changed_.notify_all();
  }

  std::mutex turn;
  std::map<int, ModelledLinks::Messages> received;  // By their receiver.

 private:
  std::condition_variable_any changed_;
  std::map<std::pair<int, int>, std::deque<Tensor>> queues_;
  std::set<int> ended_;
};

namespace {

thread_local int64_t live_bytes = 0, most_bytes = 0;

/// Stands in for the meta device's allocator, and counts the bytes that each thread asks for.
struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    constexpr int kUnit = 512;  // Of LibTorch's CUDA allocator.
    auto size = std::make_unique<int64_t>(round_up(static_cast<int64_t>(bytes), kUnit));
    most_bytes = std::max(most_bytes, live_bytes += *size);
    return {nullptr, size.release(),
            [](void* context) { live_bytes -= *std::unique_ptr<int64_t>(static_cast<int64_t*>(context)); }, at::kMeta};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*count*/) const override {}
};

}  // namespace

class DryRank::TrafficCounter final : public Communicator {
 public:
  TrafficCounter(Mesh mesh, DryRank& rank, Mailboxes& mailboxes)
      : mesh_(std::move(mesh)), rank_(rank), mailboxes_(mailboxes) {}

  Pending all_gather(Tensors wholes, Tensors /*pieces*/) override { return count("all-gather", wholes, ring()); }
  Pending reduce_scatter(Tensors /*pieces*/, Tensors wholes) override {
    return count("reduce-scatter", wholes, ring());
  }
  Pending all_reduce(Tensors tensors) override { return count("all-reduce", tensors, 2 * ring()); }
  Pending all_to_all(Tensor /*received*/, Tensor sent, Shape /*receive_counts*/, Shape /*send_counts*/) override {
    return count("all-to-all", {sent}, ring());
  }

  Pending send(const Tensors& tensors, int member) override {
    if (!tensors[0].is_meta()) mailboxes_.post(mesh_.rank(), member, tensors[0]);
    return count("send", tensors, 1);
  }
  Pending receive(const Tensors& tensors, int member) override {
    rank_.communicators_.insert(mesh_.communicator_name());
    const Tensor message = tensors[0].is_meta() ? Tensor() : mailboxes_.take(member, mesh_.rank());
    if (message.defined()) tensors[0].copy_(message);
    mailboxes_.received[mesh_.rank()][member].push_back(message);
    return Pending([tensors] {});
  }

 private:
  /// The share of a whole tensor that a rank sends in one round of the ring algorithm.
  double ring() const { return (mesh_.size() - 1.0) / mesh_.size(); }

  Pending count(const std::string& collective, const Tensors& wholes, double share) {
    rank_.communicators_.insert(mesh_.communicator_name());
    if (!wholes[0].is_meta()) return {};  // What the ranks settle once, in the first step.
    std::vector<Plan::Traffic>& traffic = rank_.traffic_;
    auto entry = std::ranges::find_if(
        traffic, [&](const auto& other) { return other.mesh == mesh_.name() && other.collective == collective; });
    if (rank_.repeats_ > 0) {
      if (entry == traffic.end()) entry = traffic.insert(entry, {mesh_.name(), collective, mesh_.size()});
      entry->launches += rank_.repeats_;
      for (const Tensor& whole : wholes) entry->bytes += static_cast<double>(rank_.repeats_ * whole.nbytes()) * share;
    }
    return Pending([wholes] {});  // As on a real link, the tensors keep their memory until the wait.
  }

  Mesh mesh_;
  DryRank& rank_;
  Mailboxes& mailboxes_;
};

DryRank::DryRank(ParallelDims dims, Mailboxes& mailboxes) : dims_(std::move(dims)) {
  dims_.connect([&](const Mesh& mesh) { return std::make_shared<TrafficCounter>(mesh, *this, mailboxes); });
  if (dims_.world.size() > 1) communicators_.insert(dims_.world.communicator_name());
  live_bytes = most_bytes = 0;
}

double DryRank::peak_bytes() const { return static_cast<double>(most_bytes); }
void DryRank::reset_peak() { most_bytes = live_bytes; }

DryMessages dry_run(const ParallelismOptions& options, int world_size, const std::function<void(DryRank&)>& run) {
  const Mesh pp = ParallelDims(options, world_size, 0).pp;
  static CountingAllocator allocator;
  const auto restore = c10::make_scope_exit(
      [before = c10::GetAllocator(at::kMeta)] { c10::SetAllocator(at::kMeta, before, UINT8_MAX); });
  c10::SetAllocator(at::kMeta, &allocator, UINT8_MAX);

  const auto kernels = lend_meta_kernels();
  Mailboxes mailboxes;
  const auto run_rank = [&](int member) {
    const std::scoped_lock turn(mailboxes.turn);
    const auto end = c10::make_scope_exit([&] { mailboxes.end(member); });
    DryRank rank(ParallelDims(options, world_size, pp.world_rank_of(member)), mailboxes);
    run(rank);
  };
  std::vector<std::future<void>> ranks(pp.size());
  for (int member = 0; member < pp.size(); ++member)
    ranks[member] = std::async(pp.size() > 1 ? std::launch::async : std::launch::deferred, run_rank, member);
  for (std::future<void>& rank : ranks) rank.get();
  return mailboxes.received;
}

}  // namespace rhea
