#pragma once

#include <optional>

#include "rhea/framework/config/value.h"

namespace rhea::torchtitan {

/// Keys of torchtitan's that rhea lacks, and why they can be left out. A key may be a whole section.
struct InertKeys {
  Strings keys;
  std::string reason;
};

/// One that would change the result, unless it is false, empty or `default`.
struct MissingFeature {
  std::string key, advice;
};

const std::vector<InertKeys>& inert_keys();
const std::vector<MissingFeature>& missing_features();

/// One of torchtitan's flavors, as changes to the nearest of rhea's.
struct Flavor {
  Value model;  ///< The section of that name.
  bool attends_within_documents = false;
  bool is_also_rheas = false;  ///< rhea has a flavor of this name, which may differ.
};

/// Names match in any letter case. `seq_len` decides whether DeepSeek's rotations are stretched.
std::optional<Flavor> find_flavor(const std::string& model, const std::string& flavor, int64_t seq_len);

}  // namespace rhea::torchtitan
