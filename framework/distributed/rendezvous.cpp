#include "rhea/framework/distributed/rendezvous.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <random>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

std::string random_name() {
  std::random_device entropy;
  return str(std::hex, entropy(), entropy(), entropy());
}

/// Answers each rank's latest greeting, which may at first be a stale one, until the rank confirms.
std::string welcome_ranks(c10d::Store& store, int world_size) {
  const std::string attempt = random_name();
  const auto deadline = std::chrono::steady_clock::now() + store.getTimeout();
  std::set<int> missing;
  for (int rank = 1; rank < world_size; ++rank) missing.insert(rank);
  while (!missing.empty()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw Error("rank ", *missing.begin(), " did not join within comm.init_timeout_seconds (", missing.size(), " of ",
                  world_size, " ranks are missing)");
    }
    std::erase_if(missing, [&](int rank) {
      const std::string greeting = str("rhea/hello/", rank);
      if (store.check({greeting}))
        store.set("rhea/welcome/" + store.get_to_str(greeting), str(attempt, " ", world_size));
      return store.check({str("rhea/", attempt, "/joined/", rank)});
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return attempt;
}

std::string greet(c10d::Store& store, int rank, int world_size) {
  const std::string name = random_name();
  store.set(str("rhea/hello/", rank), name);
  const Strings welcome = split(store.get_to_str("rhea/welcome/" + name), ' ');
  const std::string& attempt = welcome.at(0);
  if (welcome.at(1) != str(world_size)) {
    throw InputError("this node counts ", world_size, " ranks in the job, and that of rank 0 counts ", welcome[1],
                     ". All nodes need the same number of GPUs (see nvidia-smi), or the same NGPU.");
  }
  store.set(str("rhea/", attempt, "/joined/", rank), name);
  return attempt;
}

/// LibTorch's store would listen on every interface. Nothing if the port is taken: the store then shares the server
/// that the host program may have there, or reports it.
std::optional<int> listen_on_loopback(int port) {
  const int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const int yes = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (bind(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      listen(descriptor, SOMAXCONN) == 0)
    return descriptor;
  if (descriptor >= 0) close(descriptor);
  return std::nullopt;
}

}  // namespace

StorePtr open_store(const Launch& launch, std::chrono::milliseconds timeout) {
  const bool serves = launch.rank == 0 && !launch.launcher_serves_store;
  const c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(launch.port),
      .isServer = serves,
      .waitWorkers = false,
      .timeout = timeout,
      .multiTenant = true,
      .masterListenFd = serves && launch.is_one_node ? listen_on_loopback(launch.port) : std::nullopt};
  try {
    return c10::make_intrusive<c10d::TCPStore>(launch.address, options);
  } catch (const c10::Error& error) {
    throw Error("cannot ", options.isServer ? "serve" : "reach", " the job's store at ", launch.address, ":",
                launch.port, " (MASTER_ADDR and MASTER_PORT): ", error.msg());
  }
}

StorePtr isolate_attempt(const StorePtr& store, int rank, int world_size) {
  return c10::make_intrusive<c10d::PrefixStore>(
      "rhea/" + (rank == 0 ? welcome_ranks(*store, world_size) : greet(*store, rank, world_size)), store);
}

std::string decide(c10d::Store& store, const std::string& topic, int rank, int world_size, const std::string& text,
                   const std::function<std::string(const Strings&)>& judge, const std::function<bool()>& is_cancelled) {
  // A wait in the store itself could not be cancelled, so the ranks poll. The more there are, the more seldom they do,
  // which keeps the requests of all together under 20,000 a second.
  const std::chrono::microseconds fair_pause(rank == 0 ? 0 : 50 * int64_t{world_size});
  const auto await = [&](const std::function<bool()>& is_there) {
    const auto longest = std::max(fair_pause, std::chrono::microseconds(20'000));
    for (auto pause = std::max(fair_pause, std::chrono::microseconds(200)); !is_there();
         pause = std::min(2 * pause, longest)) {
      if (is_cancelled()) throw Error("this rank gave up waiting for the others: one has died or stalled");
      std::this_thread::sleep_for(pause);
    }
  };
  const auto key_of = [&](int member) { return str(topic, "/", member); };
  const std::string answer_key = topic + "/answer";
  const std::string count_key =
      topic + "/count";  // Each other rank adds one when it has written, and one when it has read.
  if (rank > 0) {
    store.set(key_of(rank), text);
    store.add(count_key, 1);
    await([&] { return store.check({answer_key}); });
    std::string answer = store.get_to_str(answer_key);
    store.deleteKey(key_of(rank));
    store.add(count_key, 1);
    return answer;
  }

  await([&] { return store.add(count_key, 0) == world_size - 1; });
  Strings keys;
  for (int member = 1; member < world_size; ++member) keys.push_back(key_of(member));
  Strings texts{text};
  for (const auto& bytes : store.multiGet(keys)) texts.emplace_back(bytes.begin(), bytes.end());
  std::string answer = judge(texts);
  store.set(answer_key, answer);
  // Rank 0 may serve the store, so it must not go on, and perhaps exit, before all have read.
  await([&] { return store.add(count_key, 0) == 2 * (world_size - 1); });
  store.deleteKey(answer_key);
  store.deleteKey(count_key);
  return answer;
}

}  // namespace rhea
