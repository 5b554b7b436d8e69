// Writes docs/options.md.
#include <set>

#include "help.h"
#include "rhea/framework/job/options.h"

namespace rhea::cli {
namespace {

using Docs = std::vector<OptionDoc>;

constexpr std::string_view kPreface = R"(# Options

`build/rhea options` generates this page. [Configuration](configuration.md) explains files and overrides. The sections that most runs
need come first. [Each optimizer's own keys](#optimizer-adamw) and [the other models'](#model-moe) are at the end.

A key that several models or optimizers share is described once. A model's defaults are those of its first flavor, and
`build/rhea train --help --model.name=NAME` shows them all. An optimizer's [companion](optimizers.md#groups) takes the keys of the rule that it names.
)";

/// A section that is not named here follows these.
const Strings kFirstSections{"job",        "training",   "model",   "optimizer",   "lr_scheduler",
                             "checkpoint", "validation", "metrics", "parallelism", "activation_checkpoint"};

/// A section's options, whose keys lack the section's name.
Docs docs_of(const std::string& section, const Config& config = {}) {
  Docs docs = Options(config).docs;
  std::erase_if(docs, [&](const OptionDoc& doc) { return !doc.key.starts_with(section + "."); });
  for (OptionDoc& doc : docs) doc.key.erase(0, section.size() + 1);
  return docs;
}

std::string table(const std::string& title, const Docs& rows, const Strings& described_above = {}) {
  std::string text =
      str("\n## ", title, "\n", rows.empty() ? "" : "\n| Key | Values | Default | Meaning |\n|---|---|---|---|\n");
  for (const OptionDoc& doc : rows)
    text += str("| `", doc.key, "` | ", values_of(doc), " | `", doc.default_value, "` | ", doc.help, " |\n");
  return described_above.empty() ? text : str(text, "\nAs above: ", join(described_above), ".\n");
}

/// The keys that all rules have, with AdamW's defaults.
Docs shared_by_all_rules() {
  Docs shared = docs_of("optimizer");
  for (const std::string& name : optimizer_registry().names()) {
    const Docs own = docs_of("optimizer", Config().set("optimizer.name", name));
    std::erase_if(shared, [&](const OptionDoc& doc) { return std::ranges::count(own, doc.key, &OptionDoc::key) == 0; });
  }
  return shared;
}

std::string rule_tables(const Docs& shared) {
  const auto meaning = [](const OptionDoc& doc) { return split(doc.key, '.').back() + doc.help + doc.type; };
  std::set<std::string> described;
  for (const OptionDoc& doc : shared) described.insert(meaning(doc));
  Strings names = optimizer_registry().names();
  std::ranges::stable_partition(names, [](const std::string& name) { return name == "adamw" || name == "muon"; });
  std::string text;
  for (const std::string& name : names) {
    Docs rows;
    Strings above;
    for (const OptionDoc& doc : docs_of("optimizer", Config().set("optimizer.name", name))) {
      const bool is_shared = std::ranges::count(shared, doc.key, &OptionDoc::key) > 0;
      const bool is_companions = doc.key.find('.') != std::string::npos;
      if (described.insert(meaning(doc)).second) {
        rows.push_back(doc);
      } else if (is_shared ? doc.key == "lr" || doc.key == "weight_decay"
                           : !is_companions || doc.key.ends_with(".name")) {
        above.push_back(str("`", doc.key, ": ", doc.default_value, "`"));
      }
    }
    text += table("optimizer: " + name, rows, above);
  }
  return text;
}

/// Llama's table is the first.
Strings model_tables() {
  Strings names = model_registry().names();
  std::ranges::stable_partition(names, [](const std::string& name) { return name == ModelOptions().name; });
  std::set<std::string> described;
  Strings tables;
  for (const std::string& name : names) {
    Docs rows;
    Strings above;
    for (const OptionDoc& doc : docs_of("model", Config().set("model.name", name))) {
      if (described.insert(doc.key + doc.help).second || doc.key == "flavor") {
        rows.push_back(doc);
      } else if (const std::string group = str("`", split(doc.key, '.')[0], "`");
                 std::ranges::count(above, group) == 0) {
        above.push_back(group);
      }
    }
    tables.push_back(table("model: " + name, rows, above));
  }
  return tables;
}

}  // namespace

std::string reference_page() {
  Strings sections = kFirstSections;
  for (const OptionDoc& doc : Options(Config()).docs) {
    if (std::string section = split(doc.key, '.')[0]; std::ranges::count(sections, section) == 0)
      sections.push_back(std::move(section));
  }
  const Docs shared = shared_by_all_rules();
  const Strings models = model_tables();
  std::string page(kPreface);
  for (const std::string& section : sections)
    page += section == "model" ? models[0] : table(section, section == "optimizer" ? shared : docs_of(section));
  return page + rule_tables(shared) + join(Strings(models.begin() + 1, models.end()), "");
}

}  // namespace rhea::cli
