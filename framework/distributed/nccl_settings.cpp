#include "rhea/framework/distributed/nccl_settings.h"

#include <fstream>

#include "rhea/framework/base/error.h"

namespace rhea {

Environment nccl_settings(int version, const Environment& environment) {
  // Each mesh has a communicator and a stream of its own, so a GPU may start their kernels in any order, and two GPUs
  // in different orders may wait for each other for ever. This makes them start in the order of the calls, which is the
  // same on all ranks.
  Environment settings{{"NCCL_LAUNCH_ORDER_IMPLICIT", "1"}};

  // NCCL registers a graph's buffers with the network card, and a small gather followed by a large one can then hang
  // (https://github.com/NVIDIA/nccl/issues/2389). The fix is announced for an update of 2.32.
  constexpr int kFirstFixed = 23300;
  if (version < kFirstFixed) settings["NCCL_GRAPH_REGISTER"] = "0";

  const auto variable = [&](const char* name) { return environment.contains(name) ? environment.at(name) : ""; };
  const std::string own = variable("NCCL_CONF_FILE");
  for (const std::string& path : Strings{own.empty() ? variable("HOME") + "/.nccl.conf" : own, "/etc/nccl.conf"}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) settings.erase(line.substr(0, line.find('=')));
  }
  std::erase_if(settings, [&](const auto& setting) { return environment.contains(setting.first); });
  return settings;
}

// A weak compare-and-swap in NCCL's proxy may fail spuriously on ARM. It then leaks slots, until a rank has none left
// and waits for ever (release notes of NCCL 2.29.3).
void require_sound_nccl(int version, std::string_view processor) {
  constexpr int kFirstFixed = 22903;
  if (processor != "aarch64" || version >= kFirstFixed) return;
  throw InputError("NCCL ", version / 10'000, ".", version / 100 % 100, ".", version % 100,
                   " hangs between aarch64 hosts, after minutes or hours. Install a newer one beside torch: ",
                   "pip install --no-deps 'nvidia-nccl-cu13>=2.29.3' (or -cu12).");
}

}  // namespace rhea
