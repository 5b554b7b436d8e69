#include "rhea/framework/checkpoint/format/manifest.h"

#include <iomanip>

#include "rhea/framework/base/crc32c.h"

namespace rhea {
namespace {

constexpr const char* kFormat = "rhea-checkpoint";

std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }
int64_t count_at(const Json& map, const char* key) { return to_count(map.at(key), key); }

Json unseal(std::string_view text) {
  Json content = parse_json(text);
  if (content.at("format") != kFormat) throw InputError("it is not the manifest of a rhea checkpoint");
  if (const int64_t version = count_at(content, "version"); version < 1 || version > Manifest::kVersion) {
    throw CheckpointMisfit(Manifest::kFileName, ": it has format version ", version,
                           ", and this rhea reads versions 1 to ", Manifest::kVersion, ". Use a newer rhea.");
  }
  const int64_t checksum = count_at(content, "crc32c");
  content.erase("crc32c");
  if (checksum != crc32c(dump(content))) throw InputError("it is damaged: its checksum does not match");
  return content;
}

Manifest::Entry parse_entry(const Json& json, int64_t ranks, int64_t total_bytes) {
  Manifest::Entry entry{TensorType::parse(json, total_bytes)};
  int64_t pieces = 1;
  if (json.contains("first_rank")) entry.first_rank = count_at(json, "first_rank");  // Version 1 has none.
  if (entry.first_rank >= ranks) throw InputError("its first_rank is not one of ", ranks, " ranks");
  int64_t last_rank = entry.first_rank;
  for (const Json& cut : json.at("splits")) {
    const Manifest::Split split{count_at(cut, "axis"), count_at(cut, "parts"), count_at(cut, "stride")};
    const bool fits = split.axis < std::ssize(entry.type.shape) && split.parts >= 1 && split.stride >= 1 &&
                      split.parts <= ranks / pieces && split.stride <= ranks;
    if (!fits || last_rank + (split.parts - 1) * split.stride >= ranks)
      throw InputError("its splits do not fit its shape and ", ranks, " ranks");
    pieces *= split.parts;
    last_rank += (split.parts - 1) * split.stride;
    entry.splits.push_back(split);
  }
  return entry;
}

DataBookmark parse_bookmark(const Json& json) {
  const auto count_or_none = [&](const char* key) {
    return json.at(key).is_null() ? std::nullopt : std::optional(json.at(key).get<int64_t>());
  };
  DataBookmark bookmark{json.at("paths"),         json.at("summary"),           count_or_none("fingerprint"),
                        count_at(json, "length"), count_at(json, "epoch_size"), count_or_none("seed"),
                        count_at(json, "salt"),   count_at(json, "next")};
  if (bookmark.length == 0 || bookmark.epoch_size == 0) throw InputError("one of its bookmarks has no samples");
  return bookmark;
}

Json json_of(const DataBookmark& bookmark) {
  const auto or_null = [](std::optional<int64_t> number) { return number ? Json(*number) : Json(); };
  return {{"paths", bookmark.paths},
          {"summary", bookmark.summary},
          {"fingerprint", or_null(bookmark.fingerprint)},
          {"length", bookmark.length},
          {"epoch_size", bookmark.epoch_size},
          {"seed", or_null(bookmark.seed)},
          {"salt", bookmark.salt},
          {"next", bookmark.next}};
}

}  // namespace

Manifest Manifest::parse(std::string_view text) {
  return naming_source(kFileName, [&] {
    const Json content = unseal(text);
    Manifest manifest{{count_at(content, "step"), count_at(content, "samples"), count_at(content, "tokens")},
                      content.at("config"),
                      content.at("data")};
    int64_t total_bytes = 0;
    for (const Json& shard : content.at("shards")) {
      manifest.shards.push_back(
          {count_at(shard, "bytes"), count_at(shard, "header_crc"), count_at(shard, "table_crc")});
      if (__builtin_add_overflow(total_bytes, manifest.shards.back().bytes, &total_bytes))
        throw InputError("its shards are absurdly large");
    }
    if (manifest.shards.empty()) throw InputError("it lists no shard");
    for (const auto& item : content.at("tensors").items()) {
      manifest.tensors[item.key()] = naming_source("the tensor " + quote(item.key()), [&] {
        return parse_entry(item.value(), std::ssize(manifest.shards), total_bytes);
      });
    }
    if (content.contains("bookmarks"))
      std::ranges::transform(content["bookmarks"].get<Json::array_t>(),
                             std::back_inserter(manifest.bookmarks.emplace()), parse_bookmark);
    if (const Json given = content.value("tokenizer", Json()); !given.is_null())
      manifest.tokenizer = {given.at("folder"), given.at("end_ids"), given.at("chat_template")};
    if (const Json given = content.value("base", Json()); !given.is_null()) {
      manifest.base = {given.at("path"), given.at("in_hf"), given.at("seed"), given.at("on_gpu"),
                       count_at(given, "fingerprint")};
    }
    return manifest;
  });
}

std::string Manifest::to_json() const {
  Json content{
      {"format", kFormat},         {"version", kVersion}, {"step", progress.step}, {"samples", progress.samples},
      {"tokens", progress.tokens}, {"config", config},    {"data", data},          {"tensors", Json::object()}};
  for (const Shard& shard : shards)
    content["shards"].push_back(
        {{"bytes", shard.bytes}, {"header_crc", shard.header_crc}, {"table_crc", shard.table_crc}});
  for (const auto& [name, entry] : tensors) {
    Json splits = Json::array();
    for (const Split& split : entry.splits)
      splits.push_back({{"axis", split.axis}, {"parts", split.parts}, {"stride", split.stride}});
    content["tensors"][name] = {
        {"dtype", entry.type.dtype}, {"shape", entry.type.shape}, {"splits", splits}, {"first_rank", entry.first_rank}};
  }
  if (bookmarks) std::ranges::transform(*bookmarks, std::back_inserter(content["bookmarks"] = Json::array()), json_of);
  if (tokenizer) {
    content["tokenizer"] = {
        {"folder", tokenizer->folder}, {"end_ids", tokenizer->end_ids}, {"chat_template", tokenizer->chat_template}};
  }
  if (base) {
    content["base"] = {{"path", base->path},
                       {"in_hf", base->in_hf},
                       {"seed", base->seed},
                       {"on_gpu", base->on_gpu},
                       {"fingerprint", base->fingerprint.value_or(0)}};
  }
  return seal_manifest(std::move(content));
}

std::string Manifest::shard_name(int64_t rank) {
  return str("rank-", std::setfill('0'), std::setw(5), rank, ".safetensors");
}

std::string seal_manifest(Json content) {
  content["crc32c"] = crc32c(dump(content));
  return dump(content) + '\n';
}

}  // namespace rhea
