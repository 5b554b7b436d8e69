#pragma once

#include <optional>

#include "rhea/framework/base/log.h"

namespace rhea {

/// How far a run has read one entry of dataset_path, and all that decides what its samples are.
struct DataBookmark {
  Strings paths;
  std::string summary;
  std::optional<int64_t> fingerprint;  ///< Of the files' order, sizes and contents. Format 1 has none.
  int64_t length = 0;                  ///< Tokens in a sample.
  int64_t epoch_size = 0;
  std::optional<int64_t> seed;  ///< None if the samples are read in order.
  int64_t salt = 0;             ///< Added to the seed's key, so that each entry has an order of its own.
  int64_t next = 0;             ///< Samples trained on, in all epochs.
};

/// How messages call an entry.
std::string entry_name(const Strings& paths);

struct CarriedOver {
  std::vector<DataBookmark> bookmarks;  ///< One for each of the present entries.
  std::vector<DataBookmark> unused;     ///< Of entries that have been dropped, and may come back.
};

/// Finds each present entry among the saved ones, by its contents or else by its paths, and gives it that place. A new
/// entry starts at its beginning. It warns of every change that makes samples repeat.
CarriedOver carry_over(std::vector<DataBookmark> saved, std::vector<DataBookmark> present, Logger& logger);

}  // namespace rhea
