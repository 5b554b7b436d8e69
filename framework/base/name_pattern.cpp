#include "rhea/framework/base/name_pattern.h"

#include <algorithm>
#include <regex>

#include "rhea/framework/base/error.h"

namespace rhea {

struct NamePattern::Compiled {
  std::regex expression;
};

NamePattern::NamePattern(const std::string& text, std::string owner) : text_(text), owner_(std::move(owner)) {
  constexpr size_t kLongest = 1000;  // The library's compiler recurses.
  if (text.size() > kLongest) throw InputError(owner_, ": a pattern may have at most ", kLongest, " characters");
  try {
    compiled_ = std::make_shared<Compiled>(Compiled{std::regex(text)});
  } catch (const std::regex_error& error) {
    throw InputError(owner_, ": ", quote(text), " is not a regular expression (", error.what(), ").",
                     text.starts_with('*') ? " Write .* for any text." : "");
  }
}

bool NamePattern::matches(const std::string& name) const { return std::regex_search(name, compiled_->expression); }

void NamePattern::require_a_match(const Strings& names) const {
  if (std::ranges::any_of(names, [&](const std::string& name) { return matches(name); })) return;
  throw InputError(owner_, ": the pattern ", quote(text_), " matches no parameter. The parameters are ",
                   summarise_names(names), ".");
}

std::string summarise_names(const Strings& names) {
  const std::regex number(R"(\.\d+\.)");
  Strings distinct;
  for (const std::string& name : names) {
    const std::string general = std::regex_replace(name, number, ".N.");
    if (std::ranges::find(distinct, general) == distinct.end()) distinct.push_back(general);
  }
  return join(distinct);
}

}  // namespace rhea
