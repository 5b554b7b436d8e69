#include "rhea/framework/checkpoint/format/safetensors_header.h"

#include <algorithm>

#include "rhea/framework/base/bytes.h"

namespace rhea {
namespace {

constexpr int64_t kLengthBytes = 8;

int64_t width_of(const std::string& dtype) {
  static const std::map<std::string, int> widths{{"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
                                                 {"I16", 2},  {"U16", 2}, {"F16", 2}, {"BF16", 2},    {"I32", 4},
                                                 {"U32", 4},  {"F32", 4}, {"I64", 8}, {"U64", 8},     {"F64", 8}};
  if (!widths.contains(dtype)) throw InputError("the dtype ", quote(dtype), " is unknown");
  return widths.at(dtype);
}

}  // namespace

TensorType TensorType::parse(const Json& entry, int64_t most_bytes) {
  constexpr size_t kMostAxes = 8;
  TensorType type{.dtype = entry.at("dtype")};
  const Json& sizes = entry.at("shape");
  if (!sizes.is_array() || sizes.size() > kMostAxes) throw InputError("its shape is not valid");
  int64_t room = width_of(type.dtype);  // An empty axis must not hide an overflow in the others.
  for (const Json& size : sizes) {
    type.shape.push_back(to_count(size, "a size"));
    if (__builtin_mul_overflow(room, std::max<int64_t>(type.shape.back(), 1), &room))
      throw InputError("its shape ", sizes.dump(), " is absurdly large");
  }
  if (type.bytes() > most_bytes)
    throw InputError("its shape ", sizes.dump(), " needs more bytes than there are. The file is cut short or damaged.");
  return type;
}

int64_t TensorType::bytes() const {
  int64_t count = width_of(dtype);
  for (const int64_t size : shape) count *= size;
  return count;
}

int64_t safetensors_header_size(std::string_view start, int64_t file_size) {
  constexpr uint64_t kLongest = 100'000'000;  // As in the reference reader.
  if (start.starts_with("version ")) throw InputError("it is a Git LFS pointer. Run: git lfs pull");
  const auto length = read_at<uint64_t>(start, 0);
  if (length > kLongest || kLengthBytes + static_cast<int64_t>(length) > file_size) {
    throw InputError("its header claims ", length, " of the file's ", file_size,
                     " bytes. It is cut short, damaged, or not a safetensors file.");
  }
  return kLengthBytes + static_cast<int64_t>(length);
}

std::map<std::string, TensorEntry> parse_safetensors_header(std::string_view start, int64_t file_size) {
  const int64_t data = safetensors_header_size(start, file_size);
  const Json header = parse_json(start.substr(kLengthBytes, data - kLengthBytes));
  if (!header.is_object()) throw InputError("its header is not a JSON object");
  std::map<std::string, TensorEntry> entries;
  std::vector<std::pair<int64_t, int64_t>> spans;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    entries[item.key()] = naming_source("the tensor " + quote(item.key()), [&] {
      const TensorType type = TensorType::parse(item.value(), file_size - data);
      const Json& offsets = item.value().at("data_offsets");
      const auto [begin, end] = spans.emplace_back(to_count(offsets.at(0), "begin"), to_count(offsets.at(1), "end"));
      if (end - begin != type.bytes()) throw InputError("its offsets do not match its shape");
      return TensorEntry{type, data + begin};
    });
  }
  std::ranges::sort(spans);
  int64_t filled = 0;
  for (const auto& [begin, end] : spans) {
    if (begin != std::exchange(filled, end)) throw InputError("its tensors overlap or leave a gap");
  }
  if (data + filled != file_size) {
    throw InputError("its header promises ", with_commas(data + filled), " bytes, but it has ", with_commas(file_size),
                     ". It is cut short or damaged.");
  }
  return entries;
}

std::string format_safetensors_header(const TensorTypes& tensors) {
  Json header{{"__metadata__", {{"format", "pt"}}}};
  int64_t offset = 0;
  for (const auto& [name, type] : tensors) {
    header[name] = {{"dtype", type.dtype}, {"shape", type.shape}, {"data_offsets", {offset, offset + type.bytes()}}};
    offset += type.bytes();
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  return to_bytes<uint64_t>(text.size()) + text;
}

}  // namespace rhea
