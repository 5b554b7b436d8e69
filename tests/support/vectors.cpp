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
  static const auto index = nlohmann::json::parse(read_file(vector_folder() / "cases.json"));
  return index;
}

Named load_vectors(const std::string& file) {
  const SafetensorsReader reader(vector_folder() / file);
  Named tensors;
  for (const auto& entry : reader.entries()) tensors[entry.first] = reader.read(entry.first);
  return tensors;
}

}  // namespace rhea::test
