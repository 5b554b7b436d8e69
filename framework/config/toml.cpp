#include "rhea/framework/base/error.h"
#include "rhea/framework/config/convert.h"

// A project that builds rhea itself, and reads no TOML, need not install the library.
#if __has_include(<toml++/toml.h>)
#include <pthread.h>
#include <toml++/toml.h>

#include <algorithm>
#include <future>

namespace rhea {
namespace {

Value from_toml(const toml::node& node, const std::string& source, size_t depth) {
  constexpr size_t kDeepest = 32;
  const std::string origin = str(source, ":", node.source().begin.line);
  if (depth > kDeepest) throw InputError(origin, ": a config may have at most ", kDeepest, " levels");
  Value value;
  if (const toml::table* table = node.as_table()) {
    value.kind = Value::Kind::kMap;
    for (const auto& [key, item] : *table) value.items.emplace_back(from_toml(item, source, depth + 1)).key = key.str();
  } else if (const toml::array* array = node.as_array()) {
    value.kind = Value::Kind::kList;
    for (const toml::node& item : *array) value.items.push_back(from_toml(item, source, depth + 1));
  } else if (const auto* text = node.as_string()) {
    value = detail::to_value(text->get());
  } else if (const auto* flag = node.as_boolean()) {
    value = detail::to_value(flag->get());
  } else if (const auto* whole = node.as_integer()) {
    value = detail::to_value(whole->get());
  } else if (const auto* number = node.as_floating_point()) {
    value = detail::to_value(number->get());
  } else {
    throw InputError(origin, ": no option takes a date or a time. Put it in quotes to make it text.");
  }
  value.origin = origin;
  return value;
}

void run_with_stack(size_t bytes, std::packaged_task<Value()>& task) {
  const auto run = [](void* given) -> void* {
    (*static_cast<std::packaged_task<Value()>*>(given))();
    return nullptr;
  };
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, bytes);
  pthread_t thread{};
  const int error = pthread_create(&thread, &attributes, run, &task);
  pthread_attr_destroy(&attributes);
  if (error != 0) throw Error("cannot start a thread: ", std::generic_category().message(error));
  pthread_join(thread, nullptr);
}

}  // namespace

// toml++ limits the nesting of brackets, but not the parts of a dotted key, and it recurses once for each of those. So
// it gets a stack with room for every dot, and from_toml() then refuses what is too deep.
Value parse_toml(const std::string& text, const std::string& source) {
  constexpr size_t kUsualStack = 8 << 20;
  constexpr size_t kBytesPerLevel = 512;
  check_config_size(text, source);
  std::packaged_task<Value()> parse([&] { return from_toml(toml::parse(text), source, 0); });
  run_with_stack(kUsualStack + kBytesPerLevel * std::ranges::count(text, '.'), parse);
  try {
    return parse.get_future().get();
  } catch (const toml::parse_error& error) {
    throw InputError(source, ":", error.source().begin.line, ": not valid TOML: ", error.description());
  }
}

}  // namespace rhea
#else
rhea::Value rhea::parse_toml(const std::string& /*text*/, const std::string& source) {
  throw InputError(source, ": this rhea was built without toml++. Install libtomlplusplus-dev, and build it afresh.");
}
#endif
