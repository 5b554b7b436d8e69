#include "rhea/framework/config/ramp.h"

#include <algorithm>
#include <cmath>

#include "rhea/framework/config/convert.h"

namespace rhea {

bool Ramp::is_meant_by(const Value& written) {
  return std::ranges::count(detail::items_of(written), Value::Kind::kList, &Value::kind) > 0;
}

std::optional<Ramp> Ramp::parse(const Value& written) {
  Ramp ramp;
  for (const Value& pair : detail::items_of(written)) {
    Point point{};
    if (pair.kind != Value::Kind::kList || pair.items.size() != 2 || !detail::convert(pair.items[0], point.step) ||
        !detail::convert(pair.items[1], point.value) ||
        point.step < (ramp.points.empty() ? 0 : ramp.points.back().step + 1))
      return std::nullopt;
    ramp.points.push_back(point);
  }
  return ramp;
}

Value Ramp::to_value() const {
  Value list{.kind = Value::Kind::kList};
  for (const auto& [step, value] : points)
    list.items.push_back({.kind = Value::Kind::kList, .items = {detail::to_value(step), detail::to_value(value)}});
  return list;
}

double Ramp::at(int64_t step) const {
  const auto next = std::ranges::upper_bound(points, step, {}, &Point::step);
  if (next == points.begin()) return next->value;
  const Point& last = *std::prev(next);
  if (next == points.end()) return last.value;
  return std::lerp(last.value, next->value,
                   static_cast<double>(step - last.step) / static_cast<double>(next->step - last.step));
}

}  // namespace rhea
