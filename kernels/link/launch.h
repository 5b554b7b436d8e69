#pragma once

#include <cstddef>

#include "rhea/kernels/common/types.h"

namespace rhea::kernels {

/// Moves as many bytes as the longer side has. A short source is repeated, as in a gather. A short target is written
/// again and again, as in a reduce-scatter, and keeps the first piece, since later ones may be padding.
struct LinkCopy {
  void* to;
  const void* from;
  size_t to_bytes, from_bytes;

  /// Shifts each repeat along by some words. If a router's gathered rows were equal, one rank would get every token.
  bool varies = false;
};

struct LinkArgs {
  static constexpr int kMostCopies = 64;

  LinkCopy copies[kMostCopies];
  int count;
  int64_t nanoseconds;  ///< The kernel lasts at least this long. With 0 the link is free, and the whole GPU copies.
  int multiprocessors;  ///< That it holds meanwhile.
  bool is_random;       ///< It lasts any time up to `nanoseconds` instead.
};

/// What NCCL holds on an H100.
constexpr int kLinkMultiprocessors = 24;

void launch_link(const LinkArgs& args, Stream stream);
void launch_read_clock(int64_t* nanoseconds, Stream stream);

}  // namespace rhea::kernels
