#include "rhea/framework/distributed/launch.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <random>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

struct Launcher {
  const char *rank, *world_size, *local_rank, *local_size;
};

// A Slurm batch script has SLURM_PROCID too, but only a step started by srun has SLURM_STEP_NUM_TASKS.
constexpr Launcher kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""};
constexpr std::array kLaunchers{Launcher{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"},
                                Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                                         "OMPI_COMM_WORLD_LOCAL_SIZE"},
                                Launcher{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"}, kSlurm};

class Variables {
 public:
  explicit Variables(const Environment& environment) : environment_(environment) {}

  std::string text(const std::string& name) const { return environment_.contains(name) ? environment_.at(name) : ""; }

  int64_t number(const std::string& name, int64_t fallback, int64_t low, int64_t high) const {
    const std::string digits = text(name);
    if (digits.empty()) return fallback;
    int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value);
    if (error == std::errc() && *end == '\0' && value >= low && value <= high) return value;
    throw InputError("the environment variable ", name, " must be an integer from ", low, " to ", high, ", but is ",
                     quote(digits));
  }

 private:
  const Environment& environment_;
};

/// "n[007-015],m2" gives "n007".
std::string first_host(const std::string& node_list) {
  std::string host;
  bool in_brackets = false;
  bool skipping = false;
  for (const char letter : node_list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      skipping = false;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      skipping = true;
    } else if (letter == ',') {
      break;
    } else if (!skipping) {
      host += letter;
    }
  }
  return host;
}

void find_meeting_point(Launch& launch, const Launcher& launcher, const Variables& variables) {
  constexpr int kFirstSlurmPort = 15'000;
  constexpr int kSlurmPorts = 15'000;  // All below the ports that Linux hands to outgoing connections.
  // mpirun starts its remote ranks through a Slurm step, but not its local ones, so only the job is common to them all.
  const bool is_mpirun = std::string_view(launcher.rank) != "RANK" && !variables.text(launcher.local_size).empty();
  const bool in_step = !is_mpirun && !variables.text(kSlurm.world_size).empty();
  const std::string nodes = variables.text(in_step ? "SLURM_STEP_NODELIST" : is_mpirun ? "SLURM_JOB_NODELIST" : "");
  if (!nodes.empty()) {
    const int64_t step = in_step ? variables.number("SLURM_STEP_ID", 0, 0, UINT32_MAX) : 0;
    launch.port = kFirstSlurmPort +
                  static_cast<int>((variables.number("SLURM_JOB_ID", 0, 0, UINT32_MAX) * 31 + step) % kSlurmPorts);
  }
  launch.port = static_cast<int>(variables.number("MASTER_PORT", launch.port, 1, UINT16_MAX));
  const std::string master = variables.text("MASTER_ADDR");
  const int64_t ranks_here = variables.number(launcher.local_size, 0, 1, INT32_MAX);
  // Node 0 of several may call itself localhost, so that name decides only if the launcher does not say.
  launch.is_one_node = ranks_here > 0 ? ranks_here == launch.world_size
                       : in_step      ? variables.text("SLURM_STEP_NUM_NODES") == "1"
                                      : master == launch.address || master == "localhost";
  if (launch.is_one_node && !(launch.launcher_serves_store && !master.empty())) return;
  if (!master.empty()) {
    launch.address = master;
  } else if (!nodes.empty()) {
    launch.address = first_host(nodes);
  } else {
    throw InputError(launcher.world_size, " is ", launch.world_size,
                     ", but MASTER_ADDR is not set. Set it to the host of rank 0.");
  }
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

// Linux gives outgoing connections ports from 32768 on, and one of them could take the port before the job listens.
int free_port() {
  constexpr int kAttempts = 100;
  std::random_device random;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    const int port = std::uniform_int_distribution(10'000, 14'999)(random);
    const int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const bool is_free = bind(descriptor, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
    if (descriptor >= 0) close(descriptor);
    if (is_free) return port;
  }
  throw Error("no port is free");
}

int count_gpus(const Strings& places) {
  const auto host_of = [&](size_t rank) { return places[rank].substr(0, places[rank].find('\n')); };
  bool is_one_host = true;
  for (size_t rank = 0; rank < places.size(); ++rank) is_one_host = is_one_host && host_of(rank) == host_of(0);
  std::map<std::string, size_t> first_users;
  for (size_t rank = 0; rank < places.size(); ++rank) {
    const size_t first = first_users.emplace(places[rank].substr(host_of(rank).size()), rank).first->second;
    if (first == rank || is_one_host) continue;
    throw InputError("ranks ", first, " and ", rank, " have the same GPU on ", host_of(rank),
                     ". That node shows fewer GPUs than it has ranks (see nvidia-smi and CUDA_VISIBLE_DEVICES there). ",
                     "Ranks may share a GPU only in a job on one host.");
  }
  return static_cast<int>(first_users.size());
}

Environment process_environment() {
  Environment environment;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (const size_t equals = text.find('='); equals != std::string_view::npos) {
      environment.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return environment;
}

Launch Launch::detect(const Environment& environment) {
  const Variables variables(environment);
  Launch launch;
  for (const Launcher& launcher : kLaunchers) {
    if (variables.text(launcher.rank).empty() || variables.text(launcher.world_size).empty()) continue;
    launch.world_size = static_cast<int>(variables.number(launcher.world_size, 1, 1, INT32_MAX));
    launch.rank = static_cast<int>(variables.number(launcher.rank, 0, 0, launch.world_size - 1));
    // srun's PMI plugin sets the PMI variables but not MPICH's local rank.
    const int64_t fallback = variables.number(kSlurm.local_rank, launch.rank, 0, INT32_MAX);
    launch.local_rank = static_cast<int>(variables.number(launcher.local_rank, fallback, 0, launch.world_size - 1));
    launch.launcher_serves_store = variables.text("TORCHELASTIC_USE_AGENT_STORE") == "True";
    if (launch.world_size > 1) find_meeting_point(launch, launcher, variables);
    break;
  }
  return launch;
}

}  // namespace rhea
