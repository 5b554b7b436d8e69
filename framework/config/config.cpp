#include "rhea/framework/config/config.h"

#include <algorithm>
#include <cstring>
#include <fstream>

#include "rhea/framework/base/error.h"
#include "rhea/framework/config/convert.h"

namespace rhea {
namespace {

using Kind = Value::Kind;

constexpr size_t kMaxKeyParts = 8;

struct Override {
  std::string key;
  Strings words;
};

Value raw_text(std::string text, std::string origin) {
  return {.kind = Kind::kScalar, .text = std::move(text), .origin = std::move(origin), .is_override = true};
}

std::vector<Override> split_arguments(const Strings& arguments) {
  std::vector<Override> overrides;
  bool takes_words = false;
  for (const std::string& argument : arguments) {
    const bool dashed = argument.starts_with("--");
    if (!dashed && takes_words) {
      overrides.back().words.push_back(argument);
      continue;
    }
    const std::string text = argument.substr(dashed ? 2 : 0);
    const size_t equals = text.find('=');
    takes_words = equals == std::string::npos;
    if (!dashed && takes_words) {
      throw InputError("unexpected argument ", quote(argument),
                       ". Write --section.key=value, or --job.config_file=FILE for a config file.");
    }
    overrides.push_back({text.substr(0, equals), takes_words ? Strings{} : Strings{text.substr(equals + 1)}});
    std::ranges::replace(overrides.back().key, '-', '_');
  }
  return overrides;
}

/// The item of a list that an override names by its place. The place just past the end adds one.
Value& item_at(Value& list, int64_t place, std::string_view key, const std::string& origin) {
  list = {.kind = Kind::kList, .key = list.key, .items = detail::items_of(list), .origin = list.origin};
  if (place < 0 || place > std::ssize(list.items)) {
    throw InputError(origin, ": cannot set ", quote(key), ", because ", quote(list.key), " has ", list.items.size(),
                     list.items.size() == 1 ? " item" : " items", ". They count from 0.");
  }
  return place < std::ssize(list.items) ? list.items[place] : list.items.emplace_back(Value{.origin = origin});
}

}  // namespace

Config Config::from_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxConfigBytes + 1, '\0');
  if (file) file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad()) {
    throw InputError("cannot read the config file ", quote(path.string()), ": ", std::strerror(errno));
  }
  text.resize(file.gcount());
  Config config;
  config.is_torchtitans_ = lowercase(path.extension().string()) == ".toml";
  config.root_ = config.is_torchtitans_ ? parse_toml(text, path.string()) : from_yaml(text, path.string()).root_;
  if (path.has_parent_path()) config.folder_ = path.parent_path();
  return config;
}

Config Config::from_yaml(const std::string& text, const std::string& source) {
  Config config;
  Value root = parse_yaml(text, source);
  if (root.kind == Kind::kNull) return config;
  if (root.kind != Kind::kMap) throw InputError(root.origin, ": a config is a map of sections, such as \"training:\"");
  config.root_ = std::move(root);
  return config;
}

Config Config::from_arguments(const Strings& arguments) {
  const std::vector<Override> overrides = split_arguments(arguments);
  const auto is_file = [](const Override& entry) { return entry.key == "job.config_file"; };
  Config config;
  if (const auto file = std::ranges::find_if(overrides.rbegin(), overrides.rend(), is_file); file != overrides.rend()) {
    if (file->words.size() != 1) throw InputError("--job.config_file takes one file");
    config = from_file(file->words[0]);
  }
  for (const Override& entry : overrides) {
    if (is_file(entry)) continue;
    Value value{.kind = entry.words.empty() ? Kind::kNull : Kind::kList, .origin = "command line", .is_override = true};
    for (const std::string& word : entry.words) value.items.push_back(raw_text(word, value.origin));
    config.put(entry.key, value.items.size() == 1 ? value.items[0] : value);
  }
  return config;
}

Config& Config::set(std::string_view key, std::string text) {
  put(key, raw_text(std::move(text), "override"));
  return *this;
}

Config& Config::set_yaml(std::string_view key, const std::string& yaml) {
  const auto name_origin = [](const auto& self, Value& value) -> void {
    value.origin = "override";
    for (Value& item : value.items) self(self, item);
  };
  Value value = parse_yaml(yaml, str("the override of ", key));
  name_origin(name_origin, value);
  put(key, std::move(value));
  return *this;
}

Value Config::take(std::string_view key) {
  Value taken{.kind = Kind::kMap};
  if (const Value* found = root_.find(key)) taken.items.push_back(*found);
  std::erase_if(root_.items, [&](const Value& item) { return item.key == key; });
  return taken;
}

void Config::put(std::string_view key, Value value) {
  const Strings parts = split(key, '.');
  if (parts.size() > kMaxKeyParts) throw InputError(value.origin, ": unknown key ", quote(key));
  Value* node = &root_;
  for (const std::string& part : parts) {
    if (int64_t place = 0; node != &root_ && detail::convert(raw_text(part, ""), place)) {
      node = &item_at(*node, place, key, value.origin);
      continue;
    }
    if (node->kind == Kind::kNull) node->kind = Kind::kMap;
    if (node->kind != Kind::kMap) {
      throw InputError(
          value.origin, ": cannot set ", quote(key), ", because ", quote(node->key), " is not a section",
          node->kind == Kind::kList ? str(". Name an item by its place, as in ", node->key, ".0.", part) : "");
    }
    Value* child = node->find(part);
    node = child != nullptr ? child : &node->items.emplace_back(Value{.key = part, .origin = value.origin});
    node->is_template = false;
  }
  value.key = node->key;
  *node = std::move(value);
}

}  // namespace rhea
