#include "support/vectors.h"

#include "rhea/framework/checkpoint/safetensors.h"

namespace rhea::test {
namespace {

fs::path vector_folder() {
  const char* folder = std::getenv("RHEA_OPTIMIZER_VECTORS");
  return folder != nullptr ? fs::path(folder) : source_dir() / "tests/data/optimizers";
}

}  // namespace

const nlohmann::json& vector_index() {
  static const auto index = [] {
    auto all = nlohmann::json::parse(read_file(vector_folder() / "cases.json"));
    if (const fs::path more = vector_folder() / "more_cases.json"; fs::exists(more)) {
      const auto others = nlohmann::json::parse(read_file(more)).at("cases");
      all["cases"].insert(all["cases"].end(), others.begin(), others.end());
    }
    return all;
  }();
  return index;
}

Named load_vectors(const std::string& file) {
  const SafetensorsReader reader(vector_folder() / file);
  Named tensors;
  for (const auto& entry : reader.entries()) tensors[entry.first] = reader.read(entry.first);
  return tensors;
}

}  // namespace rhea::test
