#include "rhea/kernels/link/link.h"

#include <cstring>
#include <thread>

#include "rhea/kernels/common/op.h"

namespace rhea::kernels {
namespace {

void copy_on_host(const LinkCopy& copy) {
  const size_t piece = std::min(copy.to_bytes, copy.from_bytes);
  for (size_t done = 0; piece > 0 && done < copy.to_bytes; done += piece)
    std::memmove(static_cast<char*>(copy.to) + done, copy.from, std::min(piece, copy.to_bytes - done));
}

void run_link(at::Device device, const LinkArgs& args) {
  if (device.is_cuda()) {
    const Tensor anywhere = at::empty({0}, device);
    RHEA_LAUNCH(anywhere, launch_link, args);
    return;
  }
  std::for_each_n(args.copies, args.count, copy_on_host);
  std::this_thread::sleep_for(std::chrono::nanoseconds(args.nanoseconds));
}

}  // namespace

LinkCopy link_copy(const Tensor& to, const Tensor& from, bool varies) {
  const ArgCheck check("link_copy");
  check("to", to).contiguous();
  check("from", from).like(to).contiguous();
  return {address(to), address(from), to.nbytes(), from.nbytes(), varies};
}

void occupy_link(at::Device device, const std::vector<LinkCopy>& copies, double seconds) {
  constexpr int64_t kMost = LinkArgs::kMostCopies;
  const int64_t launches = std::max<int64_t>(1, ceil_div(std::ssize(copies), kMost));
  for (int64_t i = 0; i < launches; ++i) {
    LinkArgs args{.count = static_cast<int>(std::min(kMost, std::ssize(copies) - i * kMost)),
                  .nanoseconds = std::llround(seconds * 1e9) / launches,
                  .multiprocessors = kLinkMultiprocessors};
    std::copy_n(copies.begin() + i * kMost, args.count, args.copies);
    run_link(device, args);
  }
}

void pause_at_random(at::Device device, double most_seconds) {
  run_link(device, {.nanoseconds = 1 + std::llround(most_seconds * 1e9), .multiprocessors = 1, .is_random = true});
}

void read_clock_into(const Tensor& nanoseconds) {
  ArgCheck("read_clock_into")("nanoseconds", nanoseconds).scalar(at::kLong);
  if (nanoseconds.is_cuda()) RHEA_LAUNCH(nanoseconds, launch_read_clock, address<int64_t>(nanoseconds));
  if (nanoseconds.is_cpu())
    *address<int64_t>(nanoseconds) = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

}  // namespace rhea::kernels
