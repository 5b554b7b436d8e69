#include "rhea/framework/data/token_format.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "rhea/framework/base/bytes.h"
#include "rhea/framework/base/plugin.h"

namespace rhea {
namespace {

constexpr std::string_view kNpyMagic = "\x93NUMPY", kLlmqMagic = "BIN.TOK\n";
constexpr int32_t kGpt2Magic = 20240520, kLlama3Magic = 20240801, kEvaluationMagic = 20240522;
constexpr int64_t kHeaderBytes = 1024;  // Of llm.c and llmq.
constexpr std::string_view kRawHint =
    "If it holds bare token ids, as nanoGPT's and OLMo's files do, set its section's dataset_format to uint16 or "
    "uint32.";

TokenLayout checked(int64_t size, const TokenLayout& layout) {
  const int64_t payload = size - layout.offset;
  if (payload < 0 || payload % layout.width != 0 || payload / layout.width != layout.count) {
    throw InputError("its header promises ", with_commas(layout.count), " tokens of ", layout.width, " bytes, but ",
                     with_commas(std::max<int64_t>(payload, 0)), " bytes follow. It is cut short or damaged.");
  }
  return layout;
}

/// Whether the ids have the type `Wide`, of twice the declared width. No vocabulary reaches 2^19, so their upper halves
/// are tiny then, while the lower halves take many values.
template <class Wide>
bool looks_like(const FileStart& file) {
  constexpr size_t kInspected = 1 << 14;
  constexpr size_t kManyValues = 32;
  if (file.size % sizeof(Wide) != 0) return false;
  std::set<Wide> values;
  for (size_t at = 0; at + sizeof(Wide) <= std::min(file.bytes.size(), kInspected); at += sizeof(Wide)) {
    const auto id = read_at<Wide>(file.bytes, at);
    if (id >= 1U << 19) return false;
    values.insert(id & UINT16_MAX);
  }
  return values.size() >= kManyValues;
}

/// Every id below 2,304 has a byte that text never has, and no run of real tokens is without such ids for long.
bool looks_like_text(std::string_view bytes) {
  constexpr size_t kFewest = 16;
  return bytes.size() >= kFewest && std::ranges::all_of(bytes, [](unsigned char letter) {
           return letter >= ' ' || letter == '\t' || letter == '\n' || letter == '\r';
         });
}

TokenLayout raw_layout(const FileStart& file, std::string_view extension, int width) {
  // Any bytes would pass for bare ids, those of the files that lie beside a corpus too.
  constexpr std::array kOtherKinds{".pkl", ".pickle", ".pt",      ".pth", ".safetensors", ".npz", ".model", ".json",
                                   ".md",  ".arrow",  ".parquet", ".h5",  ".gz",          ".zst", ".zip",   ".tar"};
  constexpr std::string_view kAdvice = ", and not token ids. Select the token files alone with a glob, such as *.bin.";
  if (looks_like_text(file.bytes)) throw InputError("it is text", kAdvice);
  if (std::ranges::count(kOtherKinds, extension) > 0) throw InputError("it is a ", extension, " file", kAdvice);
  if (file.size % width != 0) {
    throw InputError("its ", with_commas(file.size), " bytes are not a whole number of ", width,
                     "-byte tokens. It is cut short, or dataset_format is wrong.");
  }
  if (looks_like<uint64_t>(file))
    throw InputError("its ids are padded with zeros to 64 bits. Save them as uint32, or with numpy.save().");
  if (width == 2 && looks_like<uint32_t>(file))
    throw InputError("every second id is nearly 0, as in a file of 32-bit ids. Set dataset_format to uint32.");
  return {0, file.size / width, width};
}

TokenLayout llm_c_layout(const FileStart& file) {
  const auto& [bytes, size] = file;
  if (bytes.size() < sizeof(int32_t)) throw InputError("it is cut short inside its header. ", kRawHint);
  const auto magic = read_at<int32_t>(bytes, 0);
  if (magic == kEvaluationMagic) throw InputError("it is an llm.c evaluation file, not a token stream");
  if (magic != kGpt2Magic && magic != kLlama3Magic)
    throw InputError("its magic number ", magic, " is unknown. ", kRawHint);
  const auto version = read_at<int32_t>(bytes, 4);
  if (version != (magic == kGpt2Magic ? 1 : 7)) throw InputError("its llm.c format version ", version, " is unknown");
  return checked(size, {kHeaderBytes, read_at<int32_t>(bytes, 8), magic == kGpt2Magic ? 2 : 4});
}

TokenLayout llmq_layout(const FileStart& file) {
  const std::string_view bytes = file.bytes;
  if (!bytes.starts_with(kLlmqMagic)) throw InputError("it does not start as an llmq file does");
  const auto field = [&](size_t index) { return read_at<int32_t>(bytes, kLlmqMagic.size() + 4 * index); };
  if (field(0) != 1 && field(0) != 2) throw InputError("its llmq format version ", field(0), " is unknown");
  if (field(1) != 4) throw InputError("its tokens are said to have ", field(1), " bytes, where llmq's have 4");
  TokenLayout layout{.offset = kHeaderBytes, .count = field(2), .width = 4, .is_signed = true};
  if (field(4) == 0 || layout.count < 0) return checked(file.size, layout);

  layout.mask_offset = kHeaderBytes + 4 * layout.count;
  const int64_t spare_bits = 8 * (file.size - layout.mask_offset) - layout.count;
  if (spare_bits < 0 || spare_bits > 64) {
    throw InputError("its header promises ", with_commas(layout.count), " tokens and a mask, but it has ",
                     with_commas(file.size), " bytes. It is cut short or damaged.");
  }
  return layout;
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

TokenLayout npy_layout(const FileStart& file) {
  constexpr int64_t kLongestHeader = 1 << 16;
  const auto& [bytes, size] = file;
  if (!bytes.starts_with(kNpyMagic)) throw InputError("it has no .npy header. ", kRawHint);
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
  return checked(size, {start + length, npy_count(header), type[2] - '0', type[1] == 'i'});
}

TokenFormat format_by_magic(std::string_view bytes) {
  if (bytes.starts_with(kNpyMagic)) return TokenFormat::kNpy;
  if (bytes.starts_with(kLlmqMagic)) return TokenFormat::kLlmq;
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
    throw InputError("gzip, JSONL and Parquet must first become token files: see ", prepare_command());
  }
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff"))
    throw InputError("it is UTF-16 text. Save it as UTF-8.");
  if (bytes.substr(0, kInspected).find('\0') != std::string_view::npos) {
    throw InputError("it is neither text nor a known token file. ", kRawHint);
  }
  return TokenFormat::kText;
}

}  // namespace

TokenLayout locate_tokens(const FileStart& file, std::string_view extension, TokenFormat format) {
  if (format == TokenFormat::kAuto) format = detect(file.bytes, lowercase(extension));
  if (format == TokenFormat::kLlmC) return llm_c_layout(file);
  if (format == TokenFormat::kLlmq) return llmq_layout(file);
  if (format == TokenFormat::kNpy) return npy_layout(file);
  if (format_by_magic(file.bytes) != TokenFormat::kAuto)
    throw InputError("it has a header, so dataset_format should be auto");
  if (format == TokenFormat::kText) return {.offset = 0, .count = file.size, .width = 1, .is_text = true};
  return raw_layout(file, lowercase(extension), format == TokenFormat::kUint32 ? 4 : 2);
}

TokenLayout locate_datatrove_tokens(int64_t count, int64_t size, TokenFormat format) {
  const int width = count > 0 && size % count == 0 && size / count == 4 ? 4 : 2;
  if (count < 0 || size % width != 0 || size / width != count) {
    throw InputError("its last document ends at token ", with_commas(count), ", but the .ds file has ",
                     with_commas(size), " bytes. One of the two is cut short or damaged.");
  }
  if (count > 0 && format != TokenFormat::kAuto && format != (width == 4 ? TokenFormat::kUint32 : TokenFormat::kUint16))
    throw InputError("it shows that the ids have ", 8 * width, " bits, so dataset_format should be auto");
  return {0, count, width};
}

TokenLayout locate_indexed_tokens(const ReadBytes& read_index, int64_t index_size, int64_t size) {
  constexpr std::string_view kMagic{"MMIDIDX\0\0", 9};
  constexpr int64_t kTables = 34;
  constexpr std::array kWidthOfCode{0, 1, 1, 2, 4, 8, 0, 0, 2};  // 6 and 7 are floating point.
  const std::string index = read_index(0, std::min(kTables, index_size));
  if (!index.starts_with(kMagic)) throw InputError("it does not start as a Megatron index does");
  if (const auto version = read_at<uint64_t>(index, 9); version != 1)
    throw InputError("its index version ", version, " is unknown");
  const size_t code = read_at<uint8_t>(index, 17);
  if (code >= kWidthOfCode.size() || kWidthOfCode[code] == 0)
    throw InputError("its type code ", code, " is not that of an integer");
  const int width = kWidthOfCode[code];

  const auto sequences = read_at<uint64_t>(index, 18);
  const auto bounds = read_at<uint64_t>(index, 26);
  const auto bytes = static_cast<uint64_t>(index_size);
  const uint64_t end = kTables + 12 * sequences + 8 * bounds;  // A byte for each sequence's mode may follow.
  if (std::max(sequences, bounds) > bytes || (bytes != end && bytes != end + sequences)) {
    throw InputError("it promises ", sequences, " sequences, which its ", with_commas(index_size),
                     " bytes do not match. It is cut short or damaged.");
  }
  const auto count = static_cast<int64_t>(sequences);
  const int64_t last_length = count > 0 ? read_at<int32_t>(read_index(kTables + 4 * (count - 1), 4), 0) : 0;
  const int64_t last_offset = count > 0 ? read_at<int64_t>(read_index(kTables + 12 * count - 8, 8), 0) : 0;
  if (last_length < 0 || last_offset < 0 || last_offset != size - last_length * width || size % width != 0) {
    throw InputError("its last sequence does not end where the .bin file does, at byte ", with_commas(size),
                     ". One of the two is cut short or damaged.");
  }
  return {.offset = 0, .count = size / width, .width = width, .is_signed = code != 1 && code != 8};
}

}  // namespace rhea
