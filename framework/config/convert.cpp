#include "rhea/framework/config/convert.h"

#include <array>
#include <charconv>
#include <cmath>
#include <utility>

namespace rhea::detail {
namespace {

using Kind = Value::Kind;

template <class T>
bool parse_number(const Value& value, T& out) {
  std::string digits = value.text.substr(value.text.starts_with('+') ? 1 : 0);
  std::erase(digits, '_');
  const char* end = digits.data() + digits.size();
  const auto result = std::from_chars(digits.data(), end, out);
  return value.kind == Kind::kScalar && result.ec == std::errc() && result.ptr == end && std::isfinite(out);
}

template <class T>
Value number_value(T number) {
  std::array<char, 32> text{};
  std::to_chars(text.data(), text.data() + text.size() - 1, number);  // The shortest form that reads back exactly.
  return {.kind = Kind::kScalar, .text = text.data()};
}

}  // namespace

bool convert(const Value& value, bool& out) {
  const std::string word = lowercase(value.text);
  const bool bare_flag = value.is_override && value.kind == Kind::kNull;
  out = bare_flag || word == "true" || word == "yes" || word == "on" || word == "1";
  return out || word == "false" || word == "no" || word == "off" || word == "0";
}

bool convert(const Value& value, int64_t& out) {
  if (parse_number(value, out)) return true;
  constexpr double kExactIntegers = 0x1p53;
  double number = 0;  // Such as 1e4.
  if (!parse_number(value, number) || number != std::floor(number) || std::abs(number) > kExactIntegers) return false;
  out = static_cast<int64_t>(number);
  return true;
}

bool convert(const Value& value, int& out) {
  int64_t wide = 0;
  if (!convert(value, wide) || !std::in_range<int>(wide)) return false;
  out = static_cast<int>(wide);
  return true;
}

bool convert(const Value& value, float& out) { return parse_number(value, out); }
bool convert(const Value& value, double& out) { return parse_number(value, out); }

bool convert(const Value& value, std::string& out) {
  out = value.text;
  return value.kind == Kind::kScalar;
}

std::vector<Value> items_of(const Value& value) {
  if (value.kind == Kind::kNull || value.kind == Kind::kList) return value.items;
  if (value.is_override && value.text.starts_with('[') && value.text.ends_with(']')) {
    return parse_yaml(value.text, value.origin).items;
  }
  if (value.kind == Kind::kScalar && value.text.empty()) return {};
  return {value};
}

bool is_unset(const Value& value) {
  const std::string word = lowercase(value.text);
  return value.is_override ? word == "null" || word == "none" : value.kind == Kind::kNull;
}

Value to_value(bool flag) { return {.kind = Kind::kScalar, .text = flag ? "true" : "false"}; }
Value to_value(int number) { return number_value(number); }
Value to_value(int64_t number) { return number_value(number); }
Value to_value(float number) { return number_value(number); }
Value to_value(double number) { return number_value(number); }
Value to_value(const std::string& text) { return {.kind = Kind::kScalar, .text = text, .is_text = true}; }

}  // namespace rhea::detail
