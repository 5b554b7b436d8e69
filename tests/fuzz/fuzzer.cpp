// libFuzzer's entry points, for the parser that RHEA_FUZZ names. tests/fuzz/run.sh builds and runs them.
#include <fstream>

#include "fuzz/parsers.h"
#include "rhea/framework/base/error.h"

namespace {

const rhea::test::Parser& chosen_parser() {
  const char* name = std::getenv("RHEA_FUZZ");
  return rhea::test::parsers().at(name != nullptr ? name : "");
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names.

/// Seeds the corpus, which is the last argument.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  for (uint64_t seed = 0; seed < 32; ++seed) {
    std::mt19937_64 random(seed);
    std::ofstream(rhea::str((*argv)[*argc - 1], "/seed-", seed)) << chosen_parser().make_valid(random);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  static const rhea::test::Parser& parser = chosen_parser();
  try {
    parser.check({data, size});
  } catch (const rhea::InputError&) {
    return 0;  // Refusing is fine.
  }
  return 0;
}

// NOLINTEND(readability-identifier-naming)
