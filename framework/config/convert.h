// Between Values and the types that options have. Private to the Schema.
#pragma once

#include <optional>

#include "rhea/framework/config/value.h"

namespace rhea::detail {

/// Each returns false if the value is not of that type.
bool convert(const Value& value, bool& out);
bool convert(const Value& value, int& out);
bool convert(const Value& value, int64_t& out);
bool convert(const Value& value, float& out);
bool convert(const Value& value, double& out);
bool convert(const Value& value, std::string& out);

/// A scalar counts as a list of one, unless it is an override written "[a, b]".
std::vector<Value> items_of(const Value& value);

bool is_unset(const Value& value);

template <class T>
bool convert(const Value& value, std::optional<T>& out) {
  out.reset();
  return is_unset(value) || convert(value, out.emplace());
}

template <class T>
bool convert(const Value& value, std::vector<T>& out) {
  out.clear();
  for (const Value& item : items_of(value)) {
    if (!convert(item, out.emplace_back())) return false;
  }
  return true;
}

Value to_value(bool flag);
Value to_value(int number);
Value to_value(int64_t number);
Value to_value(float number);
Value to_value(double number);
Value to_value(const std::string& text);

template <class T>
Value to_value(const std::optional<T>& value) {
  return value ? to_value(*value) : Value{};
}

template <class T>
Value to_value(const std::vector<T>& values) {
  Value list{.kind = Value::Kind::kList};
  for (const T& value : values) list.items.push_back(to_value(value));
  return list;
}

}  // namespace rhea::detail
