#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace rhea {

/// Whose turn each sample of a mixture is. The entries are the leaves of a binary tree. Of the first n samples that
/// reach a fork, round(n * share) go to its first branch, so all follows from a sample's number and nothing is stored.
class Turns {
 public:
  /// Each entry stays within two samples of its share of the first n, for every n, and so within four over any run.
  /// That is the chain where it is good enough, and otherwise the Huffman tree.
  static Turns even(std::span<const double> weights);

  /// The first entry against all others, then the second against the rest, and so on. Checkpoints of format 1 were
  /// trained in this order. Its errors add up, so a heavy entry behind many light ones can go without for long.
  static Turns chain(std::span<const double> weights);

  struct Turn {
    size_t entry;
    int64_t number;  ///< How many samples that entry has given before.
  };
  Turn of(int64_t sample) const;

  /// How many of the first `samples` each entry gives.
  std::vector<int64_t> counts(int64_t samples) const;

 private:
  /// Nodes are numbered with the entries first and then the forks, so a fork comes after its branches.
  struct Fork {
    size_t first, second;
    int64_t share;  // In fixed point, so that every machine rounds alike.

    int64_t taken_by_first(int64_t samples) const;
  };

  explicit Turns(std::span<const double> weights)
      : entries_(weights.size()), weights_(weights.begin(), weights.end()) {}
  static Turns huffman(std::span<const double> weights);
  size_t join(size_t first, size_t second);
  double largest_error() const;

  size_t entries_;
  std::vector<double> weights_;  // Of each node.
  std::vector<Fork> forks_;
};

}  // namespace rhea
