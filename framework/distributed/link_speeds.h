// How long a collective takes in a rehearsal. Free of LibTorch, so that a benchmark can give a peer the same links.
#pragma once

#include <algorithm>

namespace rhea {

/// Neighbouring ranks share a node. Speeds are in GB/s, for one GPU and one direction. The defaults are what NCCL
/// reaches on NVLink between H100s, and on a 400 Gb/s network card for each.
struct LinkSpeeds {
  int gpus_per_node = 8;
  double inside_node = 360, between_nodes = 45;

  /// Of `size` ranks that are `stride` apart: how many share a node.
  int members_in_node(int size, int stride) const { return std::clamp(gpus_per_node / stride, 1, size); }

  /// For a ring in which each rank sends `bytes`. Where several members share a node, NCCL runs one ring through each
  /// one's network card.
  double ring_seconds(double bytes, int size, int stride) const {
    const int here = members_in_node(size, stride);
    return latency(size) + bytes / 1e9 / (here == size ? inside_node : std::min(inside_node, here * between_nodes));
  }

  /// For messages that go straight to their receivers. The two kinds of link work at the same time.
  double direct_seconds(double bytes_inside, double bytes_between) const {
    return latency(1) + std::max(bytes_inside / inside_node, bytes_between / between_nodes) / 1e9;
  }

  static double latency(int hops) { return 10e-6 + 1e-6 * hops; }
};

}  // namespace rhea
