#pragma once

#include <c10/util/ScopeExit.h>

#include <type_traits>
#include <utility>

namespace rhea {

/// Sets a variable until the end of the caller's scope.
template <class T>
[[nodiscard]] auto set_for_now(T& variable, std::type_identity_t<T> value) {
  return c10::make_scope_exit([&variable, before = std::exchange(variable, value)] { variable = before; });
}

}  // namespace rhea
