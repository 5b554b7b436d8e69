#include "rhea/framework/data/turns.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace rhea {
namespace {

constexpr int kShareBits = 60;

}  // namespace

int64_t Turns::Fork::taken_by_first(int64_t samples) const {
  constexpr int64_t kHalf = int64_t{1} << (kShareBits - 1);
  return static_cast<int64_t>((static_cast<__int128_t>(samples) * share + kHalf) >> kShareBits);
}

Turns Turns::even(std::span<const double> weights) {
  Turns turns = chain(weights);
  return turns.largest_error() <= 2 ? turns : huffman(weights);
}

Turns Turns::chain(std::span<const double> weights) {
  Turns turns(weights);
  size_t rest = weights.size() - 1;
  for (size_t entry = rest; entry-- > 0;) rest = turns.join(entry, rest);
  return turns;
}

/// Joins the two lightest nodes until one is left. On the way up from a leaf the weights then grow at least as the
/// Fibonacci numbers do, so its error is below (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2 = 1.68.
Turns Turns::huffman(std::span<const double> weights) {
  Turns turns(weights);
  std::set<std::pair<double, size_t>> roots;
  for (size_t entry = 0; entry < weights.size(); ++entry) roots.emplace(weights[entry], entry);
  const auto take_lightest = [&] { return roots.extract(roots.begin()).value().second; };
  while (roots.size() > 1) {
    const size_t first = take_lightest();
    const size_t fork = turns.join(first, take_lightest());
    roots.emplace(turns.weights_[fork], fork);
  }
  return turns;
}

size_t Turns::join(size_t first, size_t second) {
  const double total = weights_[first] + weights_[second];
  forks_.push_back({first, second, std::llround(std::ldexp(weights_[first] / total, kShareBits))});
  weights_.push_back(total);
  return weights_.size() - 1;
}

/// In samples. A branch inherits its share of the fork's error, and rounding adds a half.
double Turns::largest_error() const {
  std::vector<double> errors(weights_.size());
  for (size_t node = weights_.size(); node-- > entries_;) {
    const Fork& fork = forks_[node - entries_];
    for (const size_t branch : {fork.first, fork.second})
      errors[branch] = errors[node] * weights_[branch] / weights_[node] + 0.5;
  }
  return *std::ranges::max_element(errors);
}

Turns::Turn Turns::of(int64_t sample) const {
  size_t node = weights_.size() - 1;
  while (node >= entries_) {
    const Fork& fork = forks_[node - entries_];
    const int64_t before = fork.taken_by_first(sample);
    const bool is_firsts = fork.taken_by_first(sample + 1) > before;
    node = is_firsts ? fork.first : fork.second;
    sample = is_firsts ? before : sample - before;
  }
  return {node, sample};
}

std::vector<int64_t> Turns::counts(int64_t samples) const {
  std::vector<int64_t> counts(weights_.size(), samples);
  for (size_t node = weights_.size(); node-- > entries_;) {
    const Fork& fork = forks_[node - entries_];
    counts[fork.first] = fork.taken_by_first(counts[node]);
    counts[fork.second] = counts[node] - counts[fork.first];
  }
  counts.resize(entries_);
  return counts;
}

}  // namespace rhea
