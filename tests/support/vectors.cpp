#include "support/vectors.h"

#include <cstring>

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
  const std::string bytes = read_file(vector_folder() / file);
  uint64_t header_size = 0;
  std::memcpy(&header_size, bytes.substr(0, sizeof(header_size)).c_str(), std::min(bytes.size(), sizeof(header_size)));
  const auto header = nlohmann::json::parse(bytes.substr(sizeof(header_size), header_size));
  const std::map<std::string, at::ScalarType> dtypes{{"F32", at::kFloat}, {"F64", at::kDouble}};
  Named tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    const Tensor tensor = at::empty(entry["shape"].get<Shape>(), dtypes.at(entry["dtype"]));
    bytes.copy(static_cast<char*>(tensor.data_ptr()), tensor.nbytes(),
               sizeof(header_size) + header_size + entry["data_offsets"][0].get<size_t>());
    tensors[name] = tensor;
  }
  return tensors;
}

}  // namespace rhea::test
