#include "rhea/framework/distributed/world.h"

#include <future>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "rhea/framework/base/error.h"
#include "rhea/framework/distributed/backends.h"
#include "rhea/framework/distributed/rendezvous.h"
#include "rhea/framework/runtime/device.h"
#include "rhea/kernels/random/counter.h"

namespace rhea {
namespace {

using Backend = c10::intrusive_ptr<c10d::Backend>;

std::chrono::milliseconds as_timeout(double seconds) { return std::chrono::milliseconds(std::llround(seconds * 1000)); }

// An outcome is a result or an error as text, so that it can travel. Its first letter says which.
constexpr char kAnswer = '0', kFailure = '1', kBadInput = '2';

std::string outcome_of(const std::function<std::string()>& action) {
  try {
    return kAnswer + action();
  } catch (const InputError& error) {
    return str(kBadInput, error.what());
  } catch (const c10::Error& error) {
    return str(kFailure, error.what_without_backtrace());
  } catch (const std::exception& error) {
    return str(kFailure, error.what());
  }
}

std::string answer_in(const std::string& outcome) {
  if (outcome[0] == kBadInput) throw InputError(outcome.substr(1));
  if (outcome[0] == kFailure) throw Error(outcome.substr(1));
  return outcome.substr(1);
}

/// A barrier that serves once.
void meet(c10d::Store& store, int rank, int size, const std::function<bool()>& is_cancelled) {
  decide(store, "meet", rank, size, "", [](const Strings& /*texts*/) { return ""; }, is_cancelled);
}

constexpr const char* kGivenUp = "given up";  // The key by which a rank says that it has gone on to the next join().

}  // namespace

struct World::Connections {
  StorePtr whole_store, store;  // The second is the part that belongs to the latest join().
  std::chrono::milliseconds timeout{}, farewell_timeout{};
  bool one_host = false;
  int decisions = 0, generation = 0, ranks_per_gpu = 1;
  std::map<std::string, std::weak_ptr<LazyCommunicator>> communicators;
  std::map<std::string, int> times_connected;
  std::mutex mutex;  // Guards the rest.
  std::map<std::string, Backend> backends;
  std::atomic<bool> abandoned = false;
};

void CommOptions::describe(Schema& s) {
  constexpr double kYear = 365 * 86400;
  s.field("init_timeout_seconds", init_timeout_seconds,
          "How long ranks may take to meet, and for each of the first two steps")
      .above(0)
      .at_most(kYear);
  s.field("train_timeout_seconds", train_timeout_seconds,
          "How long a later step may go without finishing a pass before a multi-rank job is ended")
      .above(0)
      .at_most(kYear);
}

World::World(Launch launch) : launch_(std::move(launch)), connections_(std::make_shared<Connections>()) {}

World::World(const StorePtr& store, int rank, int world_size, int local_rank)
    : World(Launch{rank, world_size, local_rank}) {
  connections_->whole_store = store;
}

World::World(const c10d::ProcessGroup& group, int local_rank)
    : World(group.getStore(), group.getRank(), group.getSize(), local_rank) {}

World::~World() {
  if (std::uncaught_exceptions() > 0) abandon();
  if (!connections_->store || connections_->abandoned) return;
  // On a thread of its own, because the store's client waits without limit for a server that has stalled.
  std::packaged_task<void()> leave([connections = connections_, launch = launch_] {
    for (const auto& entry : connections->backends) entry.second->shutdown();
    meet(*connections->store, launch.rank, launch.world_size, [&] { return connections->abandoned.load(); });
  });
  const std::future<void> left = leave.get_future();
  std::thread thread(std::move(leave));
  if (left.wait_for(connections_->farewell_timeout) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
    abandon();
  }
}

void World::join(const CommOptions& options, at::Device device, Logger& logger) {
  if (launch_.world_size == 1) return;
  Connections& connections = *connections_;
  // The trainer's watchdog speaks first; the back ends' own limit only catches what it cannot interrupt.
  constexpr double kGrace = 10;
  connections.timeout = as_timeout(std::max(options.init_timeout_seconds, options.train_timeout_seconds) + kGrace);
  // A shutdown takes seconds after a large graph, and aborting one that is still at work corrupts NCCL's memory.
  connections.farewell_timeout = as_timeout(std::max(options.train_timeout_seconds, kGrace));
  if (!connections.whole_store) connections.whole_store = open_store(launch_, as_timeout(options.init_timeout_seconds));

  // After a failure, the ranks may have come to different points. So each join starts with keys that none has used.
  if (connections.abandoned && connections.store) connections.store->add(kGivenUp, 1);
  if (const std::scoped_lock lock(connections.mutex); connections.abandoned.exchange(false))
    connections.backends.clear();
  connections.store = isolate_attempt(connections.whole_store, launch_.rank, launch_.world_size);
  connections.decisions = 0;
  connections.communicators.clear();
  ++connections.generation;
  retire_communicators();

  const auto count_hosts = [](const Strings& hosts) { return str(std::set(hosts.begin(), hosts.end()).size()); };
  connections.one_host = decide(host_name(), count_hosts) == "1";
  require_same("devices", device.is_cuda() ? "cuda" : "cpu");
  if (!device.is_cuda()) return;
  if (launch_.is_one_node) setenv("NCCL_SOCKET_IFNAME", "lo", 0);  // Its bootstrap would listen on the network.
  if (!connections.one_host) agree(require_nccl_for_hosts);
  share_gpus_if_needed(device, logger);
}

int World::communicators() const {
  const std::scoped_lock lock(connections_->mutex);
  return static_cast<int>(connections_->backends.size());
}

void World::retire_communicators() {
  std::vector<Backend> unused;
  {
    const std::scoped_lock lock(connections_->mutex);
    std::erase_if(connections_->backends, [&](const auto& entry) {
      const bool is_unused = entry.second.use_count() == 1;
      if (is_unused) unused.push_back(entry.second);
      return is_unused;
    });
  }
  for (const Backend& backend : unused) backend->shutdown();
}

void World::share_gpus_if_needed(at::Device device, Logger& logger) {
  const int gpus = std::stoi(decide(host_name() + '\n' + device_info(device).identity,
                                    [](const Strings& places) { return str(count_gpus(places)); }));
  if (gpus == launch_.world_size) return;
  connections_->ranks_per_gpu = static_cast<int>(ceil_div(launch_.world_size, gpus));
  logger.warn(launch_.world_size, " ranks share ", gpus, gpus == 1 ? " GPU" : " GPUs",
              ". This is for debugging: results hold, but speed does not.");
  // NCCL refuses two ranks of one host on one GPU, so each poses as a host of its own.
  setenv("NCCL_HOSTID", str("rhea-rank-", launch_.rank).c_str(), 1);
  setenv("NCCL_IB_DISABLE", "1", 0);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

int World::ranks_per_gpu() const { return connections_->ranks_per_gpu; }

std::string World::decide(const std::string& text, const std::function<std::string(const Strings&)>& judge) {
  const auto judge_safely = [&](const Strings& texts) { return outcome_of([&] { return judge(texts); }); };
  if (launch_.world_size == 1) return answer_in(judge_safely({text}));
  return answer_in(rhea::decide(*connections_->store, str("decision", connections_->decisions++), launch_.rank,
                                launch_.world_size, text, judge_safely,
                                [&] { return connections_->abandoned.load(); }));
}

void World::agree(const std::function<void()>& action) {
  const std::string own = outcome_of([&] {
    action();
    return "";
  });
  decide(own, [](const Strings& outcomes) {
    std::ranges::for_each(outcomes, answer_in);
    return "";
  });
}

void World::on_rank_0(const std::function<void()>& action) {
  agree([&] {
    if (launch_.rank == 0) action();
  });
}

void World::require_same(std::string_view what, const std::string& text) {
  if (launch_.world_size == 1) return;
  const int odd = std::stoi(decide(std::to_string(random_key(0, text)), [](const Strings& digests) {
    return str(std::ranges::find_if(digests, [&](const std::string& own) { return own != digests[0]; }) -
               digests.begin());
  }));
  if (odd == launch_.world_size) return;

  decide(launch_.rank == 0 || launch_.rank == odd ? text : "", [&](const Strings& texts) -> std::string {
    const Strings first = split(texts[0] + '\n', '\n');
    const Strings other = split(texts[odd] + '\n', '\n');
    const auto [a, b] = std::ranges::mismatch(first, other);
    const auto shown = [](const std::string& line) {
      return quote(line.substr(std::min(line.find_first_not_of(' '), line.size())));
    };
    throw InputError("the ranks were started with different ", what, ": rank 0 has ", shown(a == first.end() ? "" : *a),
                     " where rank ", odd, " has ", shown(b == other.end() ? "" : *b));
  });
}

std::shared_ptr<LazyCommunicator> World::communicator(const Mesh& mesh, at::Device device) {
  const std::string kind = str(device.type(), "/", mesh.communicator_name());
  if (auto known = connections_->communicators[kind].lock()) return known;
  const auto connect = [connections = connections_, store = connections_->store, generation = connections_->generation,
                        rank = mesh.rank(), size = mesh.size(), kind, device] {
    const std::string name = str(kind, "/", connections->times_connected[str(generation, kind)]++);
    const GroupSpec group{c10::make_intrusive<c10d::PrefixStore>(name, store), rank, size, connections->timeout,
                          str(generation, "/", name)};
    // The back ends wait for a missing member in a way that nothing can interrupt.
    meet(*group.store, rank, size, [&] { return connections->abandoned || store->check({kGivenUp}); });
    const Backend backend = device.is_cuda() ? connect_nccl(group, device) : connect_gloo(group, connections->one_host);
    const std::scoped_lock lock(connections->mutex);
    return communicator_on(connections->backends[group.name] = backend);
  };
  const auto made = std::make_shared<LazyCommunicator>(connect);
  connections_->communicators[kind] = made;
  return made;
}

void World::abandon() {
  const std::scoped_lock lock(connections_->mutex);
  if (connections_->abandoned.exchange(true)) return;
  // Aborting blocks while a graph holds the communicator, and so does destroying a group with work in flight.
  for (auto& entry : connections_->backends) {
    std::thread([backend = entry.second] { interrupt(*backend); }).detach();
    c10::raw::intrusive_ptr::incref(entry.second.get());
  }
}

}  // namespace rhea
