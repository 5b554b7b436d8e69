#pragma once

#include <map>
#include <string>
#include <vector>

namespace rhea {

using Environment = std::map<std::string, std::string>;

Environment process_environment();

std::string host_name();

/// A TCP port of this host that nothing listens on just now.
int free_port();

/// Counts the different GPUs in a job. Each rank gives its host, a line break, and its GPU's identity. Ranks may share
/// a GPU only in a job on one host: sharing turns InfiniBand off for all, so elsewhere it throws InputError.
int count_gpus(const std::vector<std::string>& places);

/// This process's place in its job, and where the job meets.
struct Launch {
  int rank = 0, world_size = 1, local_rank = 0;
  std::string address = "127.0.0.1";
  int port = 29500;
  bool launcher_serves_store = false;  ///< Otherwise rank 0 does.
  bool is_one_node = false;            ///< If that is known. Rank 0 then serves the store on loopback alone.

  /// Reads the variables of torchrun, Open MPI, MPICH or srun; the first of these that is present wins.
  static Launch detect(const Environment& environment = process_environment());
};

}  // namespace rhea
