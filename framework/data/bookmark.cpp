#include "rhea/framework/data/bookmark.h"

#include <algorithm>
#include <set>

namespace rhea {
namespace {

/// Without a fingerprint, the numbers of tokens and files are all that is known.
bool has_same_contents(const DataBookmark& saved, const DataBookmark& present) {
  return saved.fingerprint ? saved.fingerprint == present.fingerprint : saved.summary == present.summary;
}

bool shares_a_path(const DataBookmark& saved, const DataBookmark& present) {
  const std::set<std::string_view> paths(saved.paths.begin(), saved.paths.end());
  return std::ranges::any_of(present.paths, [&](const std::string& path) { return paths.contains(path); });
}

bool is_same_entry(const DataBookmark& saved, const DataBookmark& present) {
  return saved.paths == present.paths && has_same_contents(saved, present);
}

Strings reasons_for_other_samples(const DataBookmark& saved, const DataBookmark& present) {
  Strings reasons;
  if (saved.summary != present.summary) {
    reasons.push_back(str("it had ", saved.summary, " and now has ", present.summary));
  } else if (!has_same_contents(saved, present)) {
    reasons.emplace_back("its files have been rewritten, masked, or renamed into another order");
  }
  // Samples that are read in order go on at the same token, whatever their length.
  if (saved.length != present.length && present.seed) reasons.emplace_back("training.seq_len has changed");
  if (saved.seed != present.seed)
    reasons.push_back(
        str(saved.seed && present.seed ? "training.data_seed or debug.seed" : "training.shuffle", " has changed"));
  return reasons;
}

void go_on_from(const DataBookmark& saved, DataBookmark& present, Logger& logger) {
  const int64_t epoch = saved.next / saved.epoch_size;
  const int64_t read = saved.next % saved.epoch_size;
  present.salt = saved.salt;
  present.next = epoch * present.epoch_size + std::min(read * saved.length / present.length, present.epoch_size);
  if (const Strings reasons = reasons_for_other_samples(saved, present); !reasons.empty()) {
    logger.warn(entry_name(present.paths), " gives other samples than before the checkpoint: ", join(reasons, "; "),
                ". ",
                read == 0 ? "It starts an epoch."
                          : str("This epoch may repeat any of the ", with_commas(read),
                                " samples that it has given, and pass over as many."));
  } else if (const int64_t again = read * saved.length % present.length; again > 0) {
    logger.warn(entry_name(present.paths), " repeats ", again, " tokens, since training.seq_len has changed");
  }
}

}  // namespace

std::string entry_name(const Strings& paths) {
  constexpr size_t kMostShown = 4;
  return paths.size() <= kMostShown ? join(paths)
                                    : str(paths[0], " and ", with_commas(std::ssize(paths) - 1), " more paths");
}

CarriedOver carry_over(std::vector<DataBookmark> saved, std::vector<DataBookmark> present, Logger& logger) {
  int64_t free_salt = 0;
  for (const DataBookmark& bookmark : saved) free_salt = std::max(free_salt, bookmark.salt + 1);

  std::vector<bool> is_found(present.size());
  std::vector<size_t> changed;
  for (const auto matches : {is_same_entry, has_same_contents, shares_a_path}) {
    for (size_t i = 0; i < present.size(); ++i) {
      if (is_found[i]) continue;
      const auto match = std::ranges::find_if(saved, [&](const DataBookmark& old) { return matches(old, present[i]); });
      if (match == saved.end()) continue;
      go_on_from(*match, present[i], logger);
      saved.erase(match);
      is_found[i] = true;
      if (matches == shares_a_path) changed.push_back(i);
    }
  }
  for (const size_t i : changed) {
    for (const DataBookmark& merged : saved) {
      if (!shares_a_path(merged, present[i])) continue;
      logger.warn(entry_name(merged.paths), " has become part of another entry, so the ", with_commas(merged.next),
                  " samples that it has given may repeat too");
    }
  }
  for (size_t i = 0; i < present.size(); ++i) {
    if (is_found[i]) continue;
    present[i].salt = free_salt++;
    present[i].next = 0;
    const std::string news =
        entry_name(present[i].paths) + " is new since the checkpoint, and starts at its first sample";
    if (saved.empty()) {
      logger.info(news);
    } else {
      logger.warn(news, ". Any text that it shares with ", entry_name(saved[0].paths), ", which is gone, will repeat.");
    }
  }
  return {std::move(present), std::move(saved)};
}

}  // namespace rhea
