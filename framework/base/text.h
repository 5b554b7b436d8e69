#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

namespace rhea {

using Strings = std::vector<std::string>;

/// Joins anything printable. An object and not a function, so that calls never also find c10::str.
inline constexpr auto str = [](const auto&... words) {
  std::ostringstream stream;
  (stream << ... << words);
  return std::move(stream).str();
};

std::string join(const Strings& words, std::string_view separator = ", ");
Strings split(std::string_view text, char separator);
std::string lowercase(std::string_view text);

/// In double quotes, with control characters escaped and the excess of a very long text cut.
std::string quote(std::string_view text);

/// ` Did you mean "x"?` for the candidate nearest to `word`, or nothing if none is near.
std::string suggestion(std::string_view word, const Strings& candidates);

std::string fixed(double value, int decimals);
std::string with_commas(int64_t value);
std::string format_bytes(double bytes);
std::string format_duration(double seconds);

}  // namespace rhea
