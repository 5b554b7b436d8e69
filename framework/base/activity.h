#pragma once

#include "rhea/framework/base/text.h"

namespace rhea {

/// Names what this thread is doing while it lives, so that a fault found deep in a library can be traced to its cause.
class Activity {
 public:
  explicit Activity(std::string name);
  ~Activity();
  Activity(const Activity&) = delete;
  Activity& operator=(const Activity&) = delete;

  /// From the outermost to the innermost.
  static std::string current();
};

}  // namespace rhea
