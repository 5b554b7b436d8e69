#include "rhea/framework/train/data_checks.h"

#include <unordered_set>

#include "rhea/framework/base/python_hooks.h"
#include "rhea/framework/checkpoint/folder.h"
#include "rhea/framework/data/corpus.h"
#include "rhea/framework/hugging_face/tokenizer.h"

namespace rhea {
namespace {

using Corpora = std::vector<const CorpusSource*>;

void warn_of_skipped_folders(const CorpusSource& corpus, Logger& logger) {
  if (corpus.skipped_folders().empty()) return;
  logger.warn("these folders are not read: ", entry_name(corpus.skipped_folders()),
              ". To include them, end the path in /** or in /**/*.EXTENSION.");
}

void warn_of_long_documents(const CorpusSource& corpus, Logger& logger) {
  const std::optional<Packing>& packing = corpus.packing();
  if (!packing || packing->left_out() == 0) return;
  logger.warn(with_commas(packing->left_out()), " of the ", with_commas(packing->left_out() + packing->documents()),
              " documents in ", entry_name(corpus.part().paths), " are left out, because they are longer than seq_len ",
              "and may not be cut. The longest has ", with_commas(packing->longest()), " tokens.");
}

void report_files(const Corpora& corpora, Logger& logger) {
  std::unordered_set<std::string_view> seen;
  Strings repeated;
  int64_t masked = 0;
  for (const CorpusSource* corpus : corpora) {
    for (const TokenFile& file : corpus->stream().files()) {
      if (!seen.insert(file.path()).second) {
        repeated.push_back(file.path());
      } else if (file.has_mask()) {
        ++masked;
      }
    }
  }
  if (masked > 0) logger.info("Loss masks: for ", with_commas(masked), " of ", with_commas(std::ssize(seen)), " files");
  if (!repeated.empty())
    logger.warn("more than one path of the training and validation data leads to ", entry_name(repeated));
}

void check_text(const CorpusSource& corpus, const Options& options, Logger& logger) {
  if (!corpus.stream().files()[0].is_text() || corpus.part().format == TokenFormat::kText) return;
  const std::string complaint =
      str(entry_name(corpus.part().paths), " is text, which is read byte by byte, but the model has the tokenizer in ",
          options.model.hf_assets_path, ". Tokenize it with ", prepare_command(),
          " --tokenizer, or set dataset_format to ", "text if you mean bytes.");
  // To pretrained weights bytes are noise. A run that is under way already has learnt them.
  if (options.checkpoint.initial_load_in_hf && CheckpointFolder(options.checkpoint_folder()).steps().empty())
    throw InputError(complaint);
  logger.warn(complaint);
}

std::vector<TokenizerRecord> records_of(const Corpora& corpora) {
  std::set<std::string_view> folders;
  for (const CorpusSource* corpus : corpora) {
    for (const TokenFile& file : corpus->stream().files()) {
      if (!file.is_text()) folders.insert(std::string_view(file.path()).substr(0, file.path().rfind('/')));
    }
  }
  std::vector<TokenizerRecord> records;
  for (const std::string_view folder : folders) {
    if (auto record = TokenizerRecord::read(folder)) records.push_back(std::move(*record));
  }
  return records;
}

/// Only ids that both know are compared, since a tokenizer may have been extended.
void require_same_tokens(const TokenizerRecord& record, const std::map<int64_t, std::string>& others,
                         const std::string& owner) {
  for (const auto& [id, token] : record.tokens) {
    const auto other = others.find(id);
    if (other == others.end() || other->second == token) continue;
    const bool is_task = record.path.filename() != TokenizerRecord::kFileName;
    throw InputError((is_task ? record.path : record.path.parent_path()).string(), " was tokenized with ",
                     record.tokenizer, ", in which id ", id, " is ", quote(token), ", but in ", owner, " it is ",
                     quote(other->second), ". Prepare the data with that tokenizer.",
                     is_task ? "" : str(" To train on it all the same, remove ", record.path.string(), "."));
  }
}

void check_special_ids(const TokenizerRecord& record, const std::set<int64_t>& end_ids, const Options& options,
                       std::set<std::string>& warnings) {
  const std::string data = str("data that was tokenized with ", record.tokenizer);
  if (!end_ids.empty() && !end_ids.contains(record.eos_token_id)) {
    warnings.insert(str(data, " ends its documents with id ", record.eos_token_id, ", but the model stops at id ",
                        *end_ids.begin(), " (see --end-token of scripts/prepare_data.py)"));
  }
  const DocumentOptions& documents = options.training.documents;
  const std::optional<int64_t> edge = documents.separator_opens ? record.bos_token_id : record.eos_token_id;
  if (documents.separator && documents.separator != edge) {
    warnings.insert(str("training.document_separator is ", *documents.separator, ", but ", data,
                        documents.separator_opens ? " starts" : " ends", " its documents with ",
                        edge ? str("id ", *edge) : "no special token"));
  }
}

}  // namespace

void check_data(const Corpora& corpora, const Options& options, int64_t vocab_size, Logger& logger,
                std::span<const Task> tasks) {
  const std::string& assets = options.model.hf_assets_path;
  const bool has_tokenizer = HfTokenizer::is_in(assets);
  for (const CorpusSource* corpus : corpora) {
    warn_of_skipped_folders(*corpus, logger);
    warn_of_long_documents(*corpus, logger);
    if (has_tokenizer) check_text(*corpus, options, logger);
  }

  report_files(corpora, logger);

  const std::vector<TokenizerRecord> records = records_of(corpora);
  if (records.empty() && has_tokenizer && !corpora.empty() && !corpora[0]->stream().files()[0].is_text()) {
    logger.info("The data has no ", TokenizerRecord::kFileName,
                " from scripts/prepare_data.py, so nothing shows that it was made with the model's tokenizer");
  }
  if (records.empty() && tasks.empty()) return;
  const std::optional<HfTokenizer> tokenizer = has_tokenizer ? std::optional(HfTokenizer(assets)) : std::nullopt;
  const std::set<int64_t> end_ids = tokenizer ? tokenizer->end_ids() : std::set<int64_t>();
  std::set<std::string> warnings;  // A thousand folders may have the same one.
  const auto require_the_runs_tokenizer = [&](const TokenizerRecord& record) {
    if (tokenizer) require_same_tokens(record, tokenizer->vocabulary(), str("the model's tokenizer (", assets, ")"));
    if (!records.empty())
      require_same_tokens(record, records[0].tokens, str("the tokenizer of ", records[0].path.parent_path().string()));
  };
  for (const Task& task : tasks) {
    require_the_runs_tokenizer(task.record());
    if (task.truncated() == 0) continue;
    logger.warn(task.truncated(), " items of the task ", task.name(),
                " are longer than validation.seq_len, and lose their start");
  }
  for (const TokenizerRecord& record : records) {
    require_the_runs_tokenizer(record);
    check_special_ids(record, end_ids, options, warnings);
    if (record.vocab_size > vocab_size) {
      warnings.insert(str(record.tokenizer, " has ", with_commas(record.vocab_size), " ids, but model.vocab_size is ",
                          with_commas(vocab_size), ". The run will end if the data has one of the others."));
    }
  }
  for (const std::string& warning : warnings) logger.warn(warning);
}

std::string describe_contents(const Corpora& corpora) {
  std::string lines;
  for (const CorpusSource* corpus : corpora) {
    const DataBookmark bookmark = corpus->bookmarks(0)[0];
    lines += str("\nthe fingerprint ", bookmark.fingerprint.value_or(0), " for ", entry_name(bookmark.paths));
  }
  return lines;
}

}  // namespace rhea
