#include "rhea/framework/data/token_format.h"

#include <charconv>
#include <cstring>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY";
constexpr int32_t kGpt2Magic = 20240520, kLlama3Magic = 20240801, kEvaluationMagic = 20240522;
constexpr int64_t kLlmCHeader = 1024;
constexpr std::string_view kRawHint =
    "If it holds bare token ids, as nanoGPT's files do, set training.dataset_format to uint16 or uint32.";

template <class T>
T read_at(std::string_view bytes, size_t offset) {
  if (bytes.size() < offset + sizeof(T)) throw InputError("it is cut short inside its header. ", kRawHint);
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof(T));
  return value;
}

TokenLayout checked(std::string_view bytes, const TokenLayout& layout) {
  const int64_t payload = std::ssize(bytes) - layout.offset;
  if (payload < 0 || payload % layout.width != 0 || payload / layout.width != layout.count) {
    throw InputError("its header promises ", with_commas(layout.count), " tokens of ", layout.width, " bytes, but ",
                     with_commas(std::max<int64_t>(payload, 0)), " bytes follow. It is cut short or damaged.");
  }
  return layout;
}

TokenLayout raw_layout(std::string_view bytes, int width) {
  if (bytes.size() % width != 0) {
    throw InputError("its ", with_commas(std::ssize(bytes)), " bytes are not a whole number of ", width,
                     "-byte tokens. It is cut short, or training.dataset_format is wrong.");
  }
  return {0, std::ssize(bytes) / width, width};
}

TokenLayout llm_c_layout(std::string_view bytes) {
  const auto magic = read_at<int32_t>(bytes, 0);
  if (magic == kEvaluationMagic) throw InputError("it is an llm.c evaluation file, not a token stream");
  if (magic != kGpt2Magic && magic != kLlama3Magic)
    throw InputError("its magic number ", magic, " is unknown. ", kRawHint);
  const auto version = read_at<int32_t>(bytes, 4);
  if (version != (magic == kGpt2Magic ? 1 : 7)) throw InputError("its llm.c format version ", version, " is unknown");
  return checked(bytes, {kLlmCHeader, read_at<int32_t>(bytes, 8), magic == kGpt2Magic ? 2 : 4});
}

/// The text after `'key':` in the Python dict of an .npy header.
std::string_view npy_entry(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  const size_t start = header.find_first_not_of(": ", colon);
  if (start == std::string_view::npos) throw InputError("its .npy header has no ", key);
  return header.substr(start);
}

int64_t npy_count(std::string_view header) {
  const std::string_view tuple = npy_entry(header, "shape");
  int64_t count = 1;
  int long_axes = 0;
  for (std::string word : split(tuple.substr(1, tuple.find(')') - 1), ',')) {
    std::erase(word, ' ');
    if (word.empty()) continue;
    int64_t size = -1;
    std::from_chars(word.data(), word.data() + word.size(), size);
    if (size < 0 || __builtin_mul_overflow(count, size, &count)) throw InputError("its .npy shape is not valid");
    long_axes += size > 1 ? 1 : 0;
  }
  if (long_axes > 1 && npy_entry(header, "fortran_order").starts_with("True")) {
    throw InputError("its array is in Fortran order. Save numpy.ascontiguousarray(tokens).");
  }
  return count;
}

TokenLayout npy_layout(std::string_view bytes) {
  constexpr int64_t kLongestHeader = 1 << 16;
  if (!bytes.starts_with(kNpyMagic)) throw InputError("it does not start as an .npy file does");
  const int version = read_at<uint8_t>(bytes, 6);
  if (version < 1 || version > 3) throw InputError("its .npy version ", version, " is unknown");
  const int64_t start = version == 1 ? 10 : 12;
  const int64_t length = version == 1 ? read_at<uint16_t>(bytes, 8) : read_at<uint32_t>(bytes, 8);
  if (length > kLongestHeader || start + length > std::ssize(bytes))
    throw InputError("its .npy header is cut short or damaged");
  const std::string_view header = bytes.substr(start, length);

  const std::string_view entry = npy_entry(header, "descr");
  const std::string_view type = entry.substr(1, entry.find(entry[0], 1) - 1);
  const auto is_one_of = [&](size_t at, std::string_view letters) {
    return letters.find(type[at]) != std::string_view::npos;
  };
  if (type.size() != 3 || !is_one_of(0, "<|=") || !is_one_of(1, "iu") || !is_one_of(2, "1248")) {
    throw InputError("its dtype is ", quote(type), "; token ids must be little-endian integers, such as uint16");
  }
  return checked(bytes, {start + length, npy_count(header), type[2] - '0', type[1] == 'i'});
}

TokenFormat format_by_magic(std::string_view bytes) {
  if (bytes.starts_with(kNpyMagic)) return TokenFormat::kNpy;
  const int32_t magic = bytes.size() >= 4 ? read_at<int32_t>(bytes, 0) : 0;
  return magic == kGpt2Magic || magic == kLlama3Magic ? TokenFormat::kLlmC : TokenFormat::kAuto;
}

TokenFormat detect(std::string_view bytes, std::string_view extension) {
  constexpr size_t kInspected = 1 << 16;
  if (format_by_magic(bytes) != TokenFormat::kAuto) return format_by_magic(bytes);
  if (extension == ".npy") return TokenFormat::kNpy;
  if (extension == ".bin") return TokenFormat::kLlmC;
  if (bytes.starts_with("\x1f\x8b") || extension == ".parquet" || extension.starts_with(".json") ||
      extension == ".ndjson") {
    throw InputError("gzip, JSONL and Parquet must first become token files: see scripts/prepare_data.py");
  }
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    throw InputError("it is UTF-16 text. Save it as UTF-8.");
  if (bytes.substr(0, kInspected).find('\0') != std::string_view::npos) {
    throw InputError("it is neither text nor a known token file. ", kRawHint);
  }
  return TokenFormat::kText;
}

}  // namespace

TokenLayout locate_tokens(std::string_view bytes, std::string_view extension, TokenFormat format) {
  if (format == TokenFormat::kAuto) format = detect(bytes, lowercase(extension));
  if (format == TokenFormat::kLlmC) return llm_c_layout(bytes);
  if (format == TokenFormat::kNpy) return npy_layout(bytes);
  if (format_by_magic(bytes) != TokenFormat::kAuto)
    throw InputError("it has a header, so training.dataset_format should be auto");
  if (format == TokenFormat::kText) return {.offset = 0, .count = std::ssize(bytes), .width = 1, .is_text = true};
  return raw_layout(bytes, format == TokenFormat::kUint32 ? 4 : 2);
}

}  // namespace rhea
