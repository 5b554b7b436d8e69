#pragma once

#include <optional>

#include "rhea/framework/config/value.h"

namespace rhea::torchtitan {

/// One of torchtitan's flavors, as changes to the nearest of rhea's.
struct Flavor {
  Value model;  ///< The section of that name.
  bool attends_within_documents = false;
  bool is_also_rheas = false;  ///< rhea has a flavor of this name, which may differ.
};

/// Names match in any letter case. `seq_len` decides whether DeepSeek's rotations are stretched.
std::optional<Flavor> find_flavor(const std::string& model, const std::string& flavor, int64_t seq_len);

}  // namespace rhea::torchtitan
