#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <set>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/plugin.h"

namespace rhea {

enum class Registrant : uint8_t { kUser, kBuiltIn };

/// Makes objects by name, in any letter case. Built-in components and plugins register alike.
///
/// A user's component takes the place of a built-in one of its name, so a new built-in breaks no plugin.
template <class Product>
class Registry {
 public:
  using Factory = std::function<std::unique_ptr<Product>()>;

  explicit Registry(std::string kind) : kind_(std::move(kind)) {}

  /// Returns true, so that a static variable's initialiser can call it.
  bool add(std::string_view name, Factory factory, Registrant registrant = Registrant::kUser) {
    if (!(registrant == Registrant::kUser ? users_ : built_in_).emplace(lowercase(name), std::move(factory)).second)
      refuse_registration(str("the ", kind_, " name ", quote(name), " is already in use"));
    return true;
  }

  std::unique_ptr<Product> make(std::string_view name) const {
    for (const auto* factories : {&users_, &built_in_}) {
      if (const auto found = factories->find(lowercase(name)); found != factories->end()) return found->second();
    }
    throw InputError("there is no ", kind_, " ", quote(name), ".", suggestion(name, names()));
  }

  Strings names() const {
    std::set<std::string> names;
    for (const auto* factories : {&users_, &built_in_}) {
      for (const auto& entry : *factories) names.insert(entry.first);
    }
    return {names.begin(), names.end()};
  }

  /// Whether make() gives a user's component.
  bool is_users(std::string_view name) const { return users_.contains(lowercase(name)); }

  /// For the log: a sentence for each built-in that a user's component hides.
  Strings replacements() const {
    Strings sentences;
    for (const auto& entry : users_) {
      if (built_in_.contains(entry.first))
        sentences.push_back(str("a plugin's ", kind_, " ", quote(entry.first), " takes the place of the built-in one"));
    }
    return sentences;
  }

 private:
  std::string kind_;
  std::map<std::string, Factory> users_, built_in_;
};

}  // namespace rhea

#define RHEA_JOIN_(a, b) a##b
#define RHEA_JOIN(a, b) RHEA_JOIN_(a, b)

#ifndef RHEA_REGISTRANT  // rhea's build defines it for its own sources.
#define RHEA_REGISTRANT kUser
#endif

/// Registers a subclass when its library is loaded.
#define RHEA_REGISTER(registry, name, ...)                     \
  static const bool RHEA_JOIN(rhea_registered_, __COUNTER__) = \
      (registry).add(name, [] { return std::make_unique<__VA_ARGS__>(); }, ::rhea::Registrant::RHEA_REGISTRANT)
