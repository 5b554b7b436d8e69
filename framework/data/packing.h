#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace rhea {

/// Consecutive tokens of a stream.
struct TokenRange {
  int64_t first, count;
};

/// Whole documents, packed into sequences. Each goes into the sequence that it leaves the least room in (best fit).
class Packing {
 public:
  /// `ends` has, for each document, the number of the token after it. One of more than `length` tokens is left out.
  Packing(std::span<const int64_t> ends, int64_t length);

  int64_t sequences() const { return std::ssize(starts_) - 1; }
  int64_t documents() const { return std::ssize(documents_); }
  std::span<const TokenRange> documents_of(int64_t sequence) const;

  int64_t left_out() const { return left_out_; }
  int64_t longest() const { return longest_; }  ///< Of all documents, in tokens.

 private:
  std::vector<TokenRange> documents_;  // By sequence.
  std::vector<int64_t> starts_{0};     // Of each sequence in documents_, and then the end.
  int64_t left_out_ = 0, longest_ = 0;
};

}  // namespace rhea
