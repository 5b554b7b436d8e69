// What the ranks say to each other through the store at a start or a save, for jobs of up to 4,096 ranks. Each rank is
// a thread with a connection of its own over loopback. Rank 0 serves the store, as it does under run_train.sh.
#include <sys/resource.h>

#include <barrier>
#include <iostream>
#include <thread>

#include "benchmarks.h"
#include "rhea/framework/distributed/rendezvous.h"

namespace rhea {
namespace {

void time_job(int ranks) {
  constexpr int kDecisions = 10;
  using Time = std::chrono::steady_clock::time_point;
  std::vector<Time> marks;
  std::barrier all(ranks, [&]() noexcept { marks.push_back(std::chrono::steady_clock::now()); });
  const Launch meeting{.port = free_port()};
  const StorePtr server = open_store(meeting, std::chrono::minutes(5));
  const auto run_rank = [&](int rank) {
    Launch own = meeting;
    own.rank = rank;
    const StorePtr whole = rank == 0 ? server : open_store(own, std::chrono::minutes(5));
    all.arrive_and_wait();
    const StorePtr store = isolate_attempt(whole, rank, ranks);
    all.arrive_and_wait();
    const auto count = [](const Strings& texts) { return str(texts.size()); };
    for (int i = 0; i < kDecisions; ++i) {
      if (decide(*store, str(i), rank, ranks, "a rank's report", count, [] { return false; }) != str(ranks))
        std::abort();
    }
    all.arrive_and_wait();
  };
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank);
  threads.clear();

  const auto since = [&](int mark) {
    return std::chrono::duration<double, std::milli>(marks[mark + 1] - marks[mark]).count();
  };
  std::cout << ranks << " ranks meet: " << fixed(since(0), 0) << '\n'
            << ranks << " ranks agree once: " << fixed(since(1) / kDecisions, 0) << '\n'
            << std::flush;
}

}  // namespace

void time_store() {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // Each rank takes two descriptors.
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  for (const int ranks : {256, 512, 1024, 2048, 4096}) time_job(ranks);
}

}  // namespace rhea
