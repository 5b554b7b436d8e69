#pragma once

#include "rhea/framework/base/text.h"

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

}  // namespace rhea::torchtitan
