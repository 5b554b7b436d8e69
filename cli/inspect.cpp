// rhea inspect: what a checkpoint holds. It reads the manifest alone.
#include <c10/util/accumulate.h>

#include <iostream>

#include "commands.h"
#include "rhea/framework/checkpoint/reader.h"

namespace rhea::cli {
namespace {

/// Such as "model" or "optimizer/adamw".
std::string part_of(const std::string& tensor) {
  return tensor.substr(0, tensor.find('/', tensor.starts_with(kOptimizerPrefix) ? kOptimizerPrefix.size() : 0));
}

void print_summary(const CheckpointReader& checkpoint) {
  const Manifest& manifest = checkpoint.manifest();
  const Value& config = checkpoint.config();
  std::cout << checkpoint.folder().string() << "\nStep:   " << manifest.progress.step << " of "
            << config.at("training").at("steps").text << ", after " << with_commas(manifest.progress.samples)
            << " sequences and " << with_commas(manifest.progress.tokens)
            << " tokens\nModel:  " << config.at("model").at("name").text << "\nData:   " << manifest.data
            << "\nRanks:  " << manifest.shards.size() << "\n\n";
  struct Totals {
    int64_t tensors = 0, elements = 0, bytes = 0;
  };
  std::map<std::string, Totals> parts;
  for (const auto& [name, entry] : manifest.tensors) {
    Totals& part = parts[part_of(name)];
    part = {part.tensors + 1, part.elements + c10::multiply_integers(entry.type.shape),
            part.bytes + entry.type.bytes()};
  }
  for (const auto& [name, part] : parts) {
    std::cout << name << ": " << with_commas(part.tensors) << " tensors, " << with_commas(part.elements) << " numbers, "
              << format_bytes(static_cast<double>(part.bytes)) << '\n';
  }
  for (const DataBookmark& bookmark : manifest.bookmarks.value_or(std::vector<DataBookmark>())) {
    std::cout << entry_name(bookmark.paths) << ": " << with_commas(bookmark.next) << " sequences read, "
              << fixed(static_cast<double>(bookmark.next) / static_cast<double>(bookmark.epoch_size), 3) << " epochs\n";
  }
}

}  // namespace

void inspect(const Config& config) {
  std::string path;
  std::string shown = "summary";
  Schema::read(config.root(), [&](Schema& s) {
    s.path("path", path, "A step's folder, or a checkpoint or dump folder for its newest");
    s.choice("show", shown, {"summary", "tensors", "config"}, "What to print");
    s.require(!path.empty(), "path", "must name a checkpoint, as in rhea inspect --path=outputs/run");
  });
  const CheckpointReader checkpoint = open_checkpoint_at(path, "--path");
  if (shown == "summary") return print_summary(checkpoint);
  if (shown == "config") {
    std::cout << checkpoint.manifest().config << '\n';
    return;
  }
  for (const auto& [name, entry] : checkpoint.manifest().tensors)
    std::cout << name << '\t' << entry.type.dtype << '\t' << at::IntArrayRef(entry.type.shape) << '\n';
}

}  // namespace rhea::cli
