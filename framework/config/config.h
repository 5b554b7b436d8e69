#pragma once

#include <filesystem>
#include <iomanip>
#include <limits>

#include "rhea/framework/config/value.h"

namespace rhea {

/// What the user asked for: a YAML or TOML file and overrides. A Schema gives it types and checks it.
class Config {
 public:
  Config() = default;
  static Config from_file(const std::filesystem::path& path);
  static Config from_yaml(const std::string& text, const std::string& source = "config");

  /// Reads `--job.config_file=FILE` and overrides: `--section.key=value`, `--section.key value ...` or, for true,
  /// `--section.key`. The last override of a key wins.
  static Config from_arguments(const Strings& arguments);

  /// Overrides one key, such as set("optimizer.lr", "3e-4"). A list is written "[a, b]", and a number in
  /// the key names one of its items: "optimizer.groups.0.lr".
  Config& set(std::string_view key, std::string text);

  /// The same for a value that is written in YAML or JSON, where text in quotes is never taken for null or a list.
  Config& set_yaml(std::string_view key, const std::string& yaml);

  template <class Number>
    requires std::is_arithmetic_v<Number>
  Config& set(std::string_view key, Number value) {
    return set(key, str(std::boolalpha, std::setprecision(std::numeric_limits<Number>::max_digits10), value));
  }

  /// Removes a top-level key, and returns a map of it alone, or an empty one.
  Value take(std::string_view key);

  const Value& root() const { return root_; }

  /// The config file's folder, or the working directory.
  const std::filesystem::path& folder() const { return folder_; }

  /// Whether the file is TOML, and so has torchtitan's defaults and flavors.
  bool is_torchtitans() const { return is_torchtitans_; }

 private:
  void put(std::string_view key, Value value);

  Value root_{.kind = Value::Kind::kMap};
  std::filesystem::path folder_ = ".";
  bool is_torchtitans_ = false;
};

}  // namespace rhea
