#include <ATen/ATen.h>

#include <iostream>
#include <map>
#include <random>
#include <regex>

#include "benchmarks.h"
#include "rhea/framework/runtime/device.h"
#include "rhea/framework/runtime/step_graph.h"

namespace rhea {

using Clock = std::chrono::steady_clock;

namespace {

std::string wanted_names;  // A regular expression.

}  // namespace

double milliseconds_for(int calls, const std::function<void()>& function) {
  const auto wait = [] { at::zeros({}, kGpu).item(); };
  wait();
  const auto start = Clock::now();
  for (int call = 0; call < calls; ++call) function();
  wait();
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count() / calls;
}

at::Tensor first_tokens(int64_t batch, int64_t length, unsigned mean_length) {
  std::minstd_rand chance;  // NOLINT(bugprone-random-generator-seed): the peers draw the same documents.
  const at::Tensor is_first = at::empty({batch, length}, at::kBool);
  std::generate_n(is_first.data_ptr<bool>(), is_first.numel(), [&] { return chance() % mean_length == 0; });
  return is_first.to(kGpu);
}

void report(const std::string& name, const std::function<void()>& function, Toggle graph) {
  constexpr double kWindowMs = 300;
  if (!std::regex_search(name, std::regex(wanted_names))) return;
  Logger quiet;
  StepGraph step(function, graph, kGpu, quiet);
  const auto run = [&] { step.run(); };
  milliseconds_for(2, run);
  const auto calls = static_cast<int>(std::ceil(kWindowMs / milliseconds_for(1, run)));
  milliseconds_for(calls, run);
  std::array<double, 5> windows{};
  for (double& window : windows) window = milliseconds_for(calls, run);
  std::ranges::sort(windows);
  std::cout << name << ": " << fixed(windows[2], 4) << '\n';
}

}  // namespace rhea

int main(int argc, char** argv) {
  const std::string part = argc == 2 || argc == 3 ? argv[1] : "";
  try {
    const std::map<std::string, void (*)()> parts{
        {"attention", rhea::time_attention}, {"experts", rhea::time_experts},
        {"fusion", rhea::time_fusion},       {"optimizers", rhea::time_optimizers},
        {"recurrent", rhea::time_recurrent}, {"soap", rhea::time_soap},
        {"store", rhea::time_store}};
    if (!parts.contains(part))
      throw std::invalid_argument(
          "usage: rhea_bench attention|experts|fusion|optimizers|recurrent|soap|store [PATTERN]");
    if (argc == 3) rhea::wanted_names = argv[2];
    if (part != "store") rhea::choose_device(rhea::DeviceChoice::kCuda, 0);
    parts.at(part)();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
