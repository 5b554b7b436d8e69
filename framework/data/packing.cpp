#include "rhea/framework/data/packing.h"

#include <algorithm>
#include <set>

namespace rhea {

// A resumed run must find the same sequences, so this order has to stay the same in later releases.
Packing::Packing(std::span<const int64_t> ends, int64_t length) {
  std::vector<std::vector<TokenRange>> sequences;
  std::set<std::pair<int64_t, size_t>> rooms;  // The free tokens of each sequence, and its number.
  for (int64_t first = 0; const int64_t end : ends) {
    const TokenRange document{first, end - first};
    first = end;
    longest_ = std::max(longest_, document.count);
    if (document.count > length) {
      ++left_out_;
      continue;
    }
    const auto tightest = rooms.lower_bound({document.count, 0});
    const auto [room, sequence] =
        tightest == rooms.end() ? std::pair(length, sequences.size()) : rooms.extract(tightest).value();
    if (sequence == sequences.size()) sequences.emplace_back();
    sequences[sequence].push_back(document);
    rooms.emplace(room - document.count, sequence);
  }
  for (const std::vector<TokenRange>& sequence : sequences) {
    documents_.insert(documents_.end(), sequence.begin(), sequence.end());
    starts_.push_back(documents());
  }
}

std::span<const TokenRange> Packing::documents_of(int64_t sequence) const {
  return std::span(documents_).subspan(starts_[sequence], starts_[sequence + 1] - starts_[sequence]);
}

}  // namespace rhea
