#include "rhea/framework/data/token_file.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "rhea/framework/base/bytes.h"
#include "rhea/framework/base/crc32c.h"
#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

template <class Locate>
TokenLayout naming_file(const std::string& path, const Locate& locate) {
  try {
    return locate();
  } catch (const InputError& error) {
    throw InputError(path, ": ", error.what());
  }
}

TokenLayout locate(const File& file, const FileStart& start, TokenFormat format, const SideFiles& sides) {
  const std::string& path = file.path().native();
  const std::string extension = file.path().extension();
  if (extension == ".ds" && sides.has(path + ".index")) {
    const File ends = File::open(path + ".index");
    const int64_t count = ends.size() < 8 ? 0 : read_at<int64_t>(ends.read(ends.size() - 8, 8), 0);
    return naming_file(ends.path(), [&] { return locate_datatrove_tokens(count, start.size, format); });
  }
  const std::string index_path = path.substr(0, path.size() - extension.size()) + ".idx";
  if (extension != ".bin" || !sides.has(index_path))
    return naming_file(path, [&] { return locate_tokens(start, extension, format); });
  const File index = File::open(index_path);
  const auto read_index = [&](int64_t offset, int64_t count) { return index.read(offset, count); };
  return naming_file(index_path, [&] { return locate_indexed_tokens(read_index, index.size(), start.size); });
}

}  // namespace

// With a million files every system call counts, so one read serves the header, the check and the checksum.
TokenFile::TokenFile(const std::string& path, TokenFormat format, int64_t vocab_size, int64_t checked,
                     const SideFiles& sides)
    : vocab_size_(vocab_size) {
  constexpr int64_t kFewestBytes = 1 << 13;
  constexpr int64_t kMostBytes = 1 << 17;
  constexpr int64_t kSummedTokens = 256;
  File file = File::open(path);
  const int64_t file_size = file.size();
  std::string start(std::min(file_size, std::clamp(checked, kFewestBytes, kMostBytes)), '\0');
  file.read(0, start);
  layout_ = locate(file, {start, file_size}, format, sides);
  data_ = std::make_shared<DataFile>(std::move(file), file_size);

  has_ends_ = sides.has(path + ".ends");
  const bool has_datatroves_mask = path.ends_with(".ds") && !sides.has(path + ".mask") && sides.has(path + ".loss");
  if (const std::string mask_path = path + (has_datatroves_mask ? ".loss" : ".mask"); sides.has(mask_path)) {
    File mask = File::open(mask_path);
    if (mask.size() != size()) {
      throw InputError(mask_path, " has ", with_commas(mask.size()), " bytes, but a mask has one for each of the ",
                       with_commas(size()), " tokens");
    }
    mask_.emplace(std::move(mask), size());
  } else if (const std::string stem = path.substr(0, path.rfind('.')); sides.has(stem + ".mask") && !fs::exists(stem)) {
    throw InputError(stem, ".mask belongs to no file. As the mask of ", path, " it must be named ", mask_path, ".");
  }

  const auto first_tokens = [&](int64_t count) {
    const int64_t bytes = count * layout_.width;
    return layout_.offset + bytes <= std::ssize(start) ? start.substr(layout_.offset, bytes) : bytes_of(0, count);
  };
  std::vector<int64_t> ids(std::min(size(), checked));
  decode(first_tokens(std::ssize(ids)), 0, ids);
  checksum_of_start_ = checksum_with_mask(first_tokens(std::min(size(), kSummedTokens)), 0);
}

std::vector<int64_t> TokenFile::read_ends() const {
  const File file = File::open(path() + ".ends");
  std::vector<int64_t> ends(file.size() / sizeof(int64_t));
  file.read(0, {reinterpret_cast<char*>(ends.data()), ends.size() * sizeof(int64_t)});
  const bool rises = std::ranges::adjacent_find(ends, std::greater_equal()) == ends.end();
  if (ends.empty() || ends[0] <= 0 || !rises || ends.back() != size() || file.size() % sizeof(int64_t) != 0) {
    throw InputError(file.path().string(),
                     " must hold rising 64-bit integers, of which the last is the number of tokens, ",
                     with_commas(size()), ". It is cut short or damaged.");
  }
  return ends;
}

std::string TokenFile::bytes_of(int64_t first, int64_t count) const {
  return data_->read(layout_.offset + first * layout_.width, count * layout_.width);
}

void TokenFile::read(int64_t first, std::span<int64_t> tokens) const {
  decode(bytes_of(first, std::ssize(tokens)), first, tokens);
}

void TokenFile::decode(std::string_view bytes, int64_t first, std::span<int64_t> tokens) const {
  const int unused_bits = 64 - 8 * layout_.width;
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    int64_t id = 0;
    std::memcpy(&id, &bytes[i * layout_.width], layout_.width);
    if (layout_.is_signed) id = (id << unused_bits) >> unused_bits;
    if (id < 0 || id >= vocab_size_) {
      throw InputError(path(), ": token ", with_commas(first + i), " has the id ", id, ", but model.vocab_size is ",
                       vocab_size_, ". Raise that, or check the tokenizer and dataset_format.");
    }
    tokens[i] = id;
  }
}

void TokenFile::mask(int64_t first, std::span<int64_t> targets, int64_t ignored) const {
  const int64_t count = std::ssize(targets);
  if (count == 0) return;
  if (mask_) {
    const std::string kept = mask_->read(first, count);
    for (int64_t i = 0; i < count; ++i) targets[i] = kept[i] == 0 ? ignored : targets[i];
  }
  if (layout_.mask_offset == 0) return;
  // A token's bit says whether the token after it is predicted, so a file's first token never is.
  const int64_t first_byte = std::max<int64_t>(first - 1, 0) / 8;
  const std::string bits = data_->read(layout_.mask_offset + first_byte, (first + count - 1) / 8 - first_byte + 1);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t before = first + i - 1;
    if (before < 0 || ((bits[before / 8 - first_byte] >> before % 8) & 1) == 0) targets[i] = ignored;
  }
}

uint32_t TokenFile::checksum(int64_t first, int64_t count) const {
  return checksum_with_mask(bytes_of(first, count), first);
}

uint32_t TokenFile::checksum_with_mask(std::string bytes, int64_t first) const {
  std::vector<int64_t> is_target(std::ssize(bytes) / layout_.width, 1);
  mask(first, is_target, 0);
  return crc32c(bytes.append(is_target.begin(), is_target.end()));
}

}  // namespace rhea
