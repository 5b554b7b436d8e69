#pragma once

#include <functional>
#include <map>
#include <memory>

#include "rhea/framework/base/error.h"
#include "rhea/framework/base/plugin.h"

namespace rhea {

/// Makes objects by name, in any letter case. Built-in components and plugins register alike.
template <class Product>
class Registry {
 public:
  using Factory = std::function<std::unique_ptr<Product>()>;

  explicit Registry(std::string kind) : kind_(std::move(kind)) {}

  /// Returns true, so that a static variable's initialiser can call it.
  bool add(std::string_view name, Factory factory) {
    if (!factories_.emplace(lowercase(name), std::move(factory)).second)
      refuse_registration(str("the ", kind_, " name ", quote(name), " is already in use"));
    return true;
  }

  std::unique_ptr<Product> make(std::string_view name) const {
    const auto found = factories_.find(lowercase(name));
    if (found == factories_.end())
      throw InputError("there is no ", kind_, " ", quote(name), ".", suggestion(name, names()));
    return found->second();
  }

  Strings names() const {
    Strings names;
    for (const auto& entry : factories_) names.push_back(entry.first);
    return names;
  }

 private:
  std::string kind_;
  std::map<std::string, Factory> factories_;
};

}  // namespace rhea

#define RHEA_JOIN_(a, b) a##b
#define RHEA_JOIN(a, b) RHEA_JOIN_(a, b)

/// Registers a subclass when its library is loaded.
#define RHEA_REGISTER(registry, name, ...)                     \
  static const bool RHEA_JOIN(rhea_registered_, __COUNTER__) = \
      (registry).add(name, [] { return std::make_unique<__VA_ARGS__>(); })
