#pragma once

#include <optional>

#include "rhea/framework/config/value.h"

namespace rhea {

/// A number that changes with the step. A config writes it as [[step, value], ...], with rising steps.
struct Ramp {
  struct Point {
    int64_t step;
    double value;
  };

  /// Whether it is a list of lists, and so can only be meant as a ramp.
  static bool is_meant_by(const Value& written);

  /// Nothing if it is malformed.
  static std::optional<Ramp> parse(const Value& written);

  Value to_value() const;

  /// Linear between the points, and constant before the first and after the last.
  double at(int64_t step) const;

  std::vector<Point> points;
};

/// A matrix rule's option that may be a ramp. A captured step would keep a plain number for ever, so the rule reads
/// this one from the device, through MatrixBatch::value().
struct Tunable {
  float initial;  ///< At step 1.
  int ramp = -1;  ///< Its place among the group's ramps, if it is one.
};

}  // namespace rhea
