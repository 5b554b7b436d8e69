#pragma once

#include <memory>

#include "rhea/framework/base/text.h"

namespace rhea {

/// A regular expression (ECMAScript) that is searched for in parameter names.
class NamePattern {
 public:
  /// Throws InputError, starting with `owner`, if the text is not a regular expression.
  NamePattern(const std::string& text, std::string owner);

  bool matches(const std::string& name) const;

  /// Throws InputError unless it matches one of the names.
  void require_a_match(const Strings& names) const;

 private:
  struct Compiled;
  std::string text_, owner_;
  std::shared_ptr<const Compiled> compiled_;
};

/// Lists the names once each, with N in place of a layer number.
std::string summarise_names(const Strings& names);

}  // namespace rhea
