// rhea's own parsers, as the property tests and the fuzzer drive them.
#pragma once

#include <functional>
#include <map>
#include <random>

#include "rhea/framework/base/text.h"

namespace rhea::test {

struct Parser {
  std::function<std::string(std::mt19937_64&)> make_valid;

  /// Returns if the input is accepted, and throws InputError if it is refused. Any other exception is a fault: either
  /// the parser's, or that it accepted something that would be read out of bounds.
  std::function<void(std::string_view)> check;
};

const std::map<std::string, Parser>& parsers();

}  // namespace rhea::test
