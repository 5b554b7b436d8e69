#pragma once

#include <functional>
#include <memory>

#include "rhea/framework/base/error.h"
#include "rhea/framework/config/value.h"

namespace rhea {

/// What a Schema throws.
class OptionError : public InputError {
 public:
  OptionError(const std::string& message, std::string key, bool may_follow_from_others)
      : InputError(message), key_(std::make_shared<std::string>(std::move(key))), may_follow_(may_follow_from_others) {}

  /// Such as "optimizer.groups[0].lr".
  const std::string& key() const { return *key_; }

  /// Whether it concerns several options, so that a default in place of another one could be its cause.
  bool may_follow_from_others() const { return may_follow_; }

 private:
  std::shared_ptr<const std::string> key_;  // An exception must be copied without throwing.
  bool may_follow_;
};

/// Calls `read`. After an OptionError it takes that key out of the config and calls it again, to find the next. At the
/// end it throws one InputError with all that it has found, after any that are `known` already.
void read_with_all_errors(Value config, Strings known, const std::function<void(const Value&)>& read);

}  // namespace rhea
