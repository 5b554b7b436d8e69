#pragma once

#include <stdexcept>

#include "rhea/framework/base/text.h"

namespace rhea {

/// A failure whose message is meant for the user. The arguments are joined as by str().
class Error : public std::runtime_error {
 public:
  template <class... Words>
  explicit Error(std::string_view first, const Words&... rest) : std::runtime_error(str(first, rest...)) {}
};

/// Bad configuration or input, which the user can correct. The rhea program exits with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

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
