#include "rhea/framework/distributed/rendezvous.h"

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
      if (store.check({greeting})) store.set("rhea/welcome/" + store.get_to_str(greeting), attempt);
      return store.check({str("rhea/", attempt, "/joined/", rank)});
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return attempt;
}

std::string greet(c10d::Store& store, int rank) {
  const std::string name = random_name();
  store.set(str("rhea/hello/", rank), name);
  std::string attempt = store.get_to_str("rhea/welcome/" + name);
  store.set(str("rhea/", attempt, "/joined/", rank), name);
  return attempt;
}

}  // namespace

StorePtr open_store(const Launch& launch, std::chrono::milliseconds timeout) {
  const c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(launch.port),
                                      .isServer = launch.rank == 0 && !launch.launcher_serves_store,
                                      .waitWorkers = false,
                                      .timeout = timeout,
                                      .multiTenant = true};
  try {
    return c10::make_intrusive<c10d::TCPStore>(launch.address, options);
  } catch (const c10::Error& error) {
    throw Error("cannot ", options.isServer ? "serve" : "reach", " the job's store at ", launch.address, ":",
                launch.port, " (MASTER_ADDR and MASTER_PORT): ", error.msg());
  }
}

StorePtr isolate_attempt(const StorePtr& store, int rank, int world_size) {
  return c10::make_intrusive<c10d::PrefixStore>(
      "rhea/" + (rank == 0 ? welcome_ranks(*store, world_size) : greet(*store, rank)), store);
}

Strings exchange(c10d::Store& store, const std::string& topic, int rank, int world_size, const std::string& text,
                 const std::atomic<bool>& cancelled) {
  const auto arrive = [&](const std::string& gate) {
    if (store.add(gate + "/count", 1) == world_size) store.set(gate, std::string());
  };
  const auto await = [&](const std::string& gate) {
    constexpr std::chrono::microseconds kLongestPause{20'000};
    for (std::chrono::microseconds pause{200}; !store.check({gate}); pause = std::min(2 * pause, kLongestPause)) {
      if (cancelled) throw Error("the job was abandoned while this rank waited for the others");
      std::this_thread::sleep_for(pause);
    }
  };
  Strings keys;
  for (int member = 0; member < world_size; ++member) keys.push_back(str(topic, "/", member));
  store.set(keys[rank], text);
  arrive(topic + "/written");
  await(topic + "/written");
  Strings texts;
  for (const auto& bytes : store.multiGet(keys)) texts.emplace_back(bytes.begin(), bytes.end());
  // Rank 0 may serve the store, so it must not go on, and perhaps exit, before all have read.
  arrive(topic + "/read");
  if (rank == 0) await(topic + "/read");
  return texts;
}

}  // namespace rhea
