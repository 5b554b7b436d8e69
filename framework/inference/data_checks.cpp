#include "rhea/framework/inference/data_checks.h"

#include <unordered_set>

#include "rhea/framework/base/plugin.h"
#include "rhea/framework/data/corpus.h"
#include "rhea/framework/hugging_face/tokenizer.h"

namespace rhea {
namespace {

using Corpora = std::vector<const CorpusSource*>;

Corpora all_corpora(Corpora training, const Evaluation* evaluation) {
  if (evaluation != nullptr) std::ranges::copy(evaluation->corpora(), std::back_inserter(training));
  return training;
}

void report_skipped_folders(const CorpusSource& corpus, Logger& logger) {
  if (corpus.skipped_folders().empty()) return;
  logger.warn("these folders are not read: ", entry_name(corpus.skipped_folders()),
              ". To include them, end the path in /** or in /**/*.EXTENSION.");
}

/// A few long documents are outliers. If most are long, what is left is not the data that the user meant.
void check_long_documents(const CorpusSource& corpus, Logger& logger) {
  const std::optional<Packing>& packing = corpus.packing();
  if (!packing || packing->left_out() == 0) return;
  const std::string count =
      str(with_commas(packing->left_out()), " of the ", with_commas(packing->left_out() + packing->documents()),
          " documents in ", entry_name(corpus.part().paths), " are longer than seq_len, and may not be cut");
  const std::string longest = str("The longest has ", with_commas(packing->longest()), " tokens.");
  if (packing->left_out() > packing->documents())
    throw InputError(count, ". Raise seq_len, or prepare only the shorter ones. ", longest);
  logger.warn(count, ", so they are left out. ", longest);
}

void check_long_items(const Task& task, Logger& logger) {
  if (task.truncated() == 0) return;
  const std::string count = str(task.truncated(), " of the ", task.size(), " items of the task ", task.name(),
                                " are longer than validation.seq_len");
  if (2 * task.truncated() > task.size()) throw InputError(count, ". Raise it, or prepare the task with fewer shots.");
  logger.warn(count, ", and lose their start");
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
  if (!repeated.empty()) logger.warn("more than one path of the data leads to ", entry_name(repeated));
}

/// By the tokens, so that links and copies count too.
bool has_same_tokens(const TokenFile& a, const TokenFile& b) {
  constexpr int64_t kStretches = 16;
  const int64_t count = std::min<int64_t>(a.size(), 4096);
  for (int64_t i = 0; i < kStretches; ++i) {
    const int64_t first = (a.size() - count) * i / (kStretches - 1);
    if (a.checksum(first, count) != b.checksum(first, count)) return false;
  }
  return true;
}

/// Naming the very paths of training is how one asks for the loss on them. Any other overlap is an accident.
void require_held_out(const Corpora& training, const Corpora& validation, Logger& logger) {
  std::multimap<std::pair<int64_t, uint32_t>, const TokenFile*> held_out;
  for (const CorpusSource* corpus : validation) {
    const auto is_it = [&](const CorpusSource* trained) { return trained->part().paths == corpus->part().paths; };
    if (std::ranges::any_of(training, is_it)) {
      logger.info("Validation on ", entry_name(corpus->part().paths), " gives a training loss: nothing is held out");
      continue;
    }
    for (const TokenFile& file : corpus->stream().files()) {
      if (file.size() > 0) held_out.emplace(std::pair(file.size(), file.checksum_of_start()), &file);
    }
  }
  for (const CorpusSource* corpus : training) {
    for (const TokenFile& file : corpus->stream().files()) {
      for (auto [twin, end] = held_out.equal_range({file.size(), file.checksum_of_start()}); twin != end; ++twin) {
        if (!has_same_tokens(file, *twin->second)) continue;
        throw InputError("the validation file ", twin->second->path(), " is also trained on",
                         file.path() == twin->second->path() ? "" : ", as " + file.path(),
                         ", so val_loss would mislead. Leave it out of training.dataset_path.");
      }
    }
  }
}

void refuse_bytes(const CorpusSource& corpus, const std::string& assets) {
  if (!corpus.stream().files()[0].is_text() || corpus.part().format == TokenFormat::kText) return;
  throw InputError(entry_name(corpus.part().paths),
                   " is text, which is read byte by byte, but the model has the tokenizer in ", assets,
                   ". Tokenize it with ", prepare_command(),
                   " --tokenizer, or set dataset_format to text if you mean bytes.");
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

/// For documents. Conversations end where their template says, and no separator applies to them.
void require_same_special_ids(const TokenizerRecord& record, const std::set<int64_t>& end_ids,
                              const DocumentOptions& documents) {
  const std::string data = record.path.parent_path().string();
  if (!end_ids.empty() && !end_ids.contains(record.eos_token_id)) {
    throw InputError(data, " ends its documents with id ", record.eos_token_id, ", but the model stops at id ",
                     *end_ids.begin(), ". Prepare it with the model's --end-token, or give the model the data's: ",
                     "model.hf_assets_path=", record.tokenizer_folder().string());
  }
  const std::optional<int64_t> edge = documents.separator_opens ? record.bos_token_id : record.eos_token_id;
  if (documents.separator && documents.separator != edge) {
    throw InputError("training.document_separator is ", *documents.separator, ", but ", data,
                     documents.separator_opens ? " starts" : " ends", " its documents with ",
                     edge ? str("id ", *edge) : "no special token", ". Use id ", record.eos_token_id,
                     ", with document_separator_position `end`.");
  }
}

}  // namespace

void check_data(const Corpora& training, const Evaluation* evaluation, const Options& options, int64_t vocab_size,
                Logger& logger) {
  const Corpora corpora = all_corpora(training, evaluation);
  const std::span<const Task> tasks = evaluation != nullptr ? evaluation->tasks() : std::span<const Task>();
  const std::string& assets = options.model.hf_assets_path;
  const bool has_tokenizer = HfTokenizer::is_in(assets);
  for (const CorpusSource* corpus : corpora) {
    report_skipped_folders(*corpus, logger);
    check_long_documents(*corpus, logger);
    if (has_tokenizer) refuse_bytes(*corpus, assets);
  }
  report_files(training, logger);
  if (evaluation != nullptr) require_held_out(training, evaluation->corpora(), logger);

  const std::vector<TokenizerRecord> records = records_of(corpora);
  if (records.empty() && has_tokenizer && !corpora.empty() && !corpora[0]->stream().files()[0].is_text()) {
    logger.info("The data has no ", TokenizerRecord::kFileName, " from ", prepare_command(),
                ", so nothing shows that it was made with the model's tokenizer");
  }
  if (records.empty() && tasks.empty()) return;
  const std::optional<HfTokenizer> tokenizer = has_tokenizer ? std::optional(HfTokenizer(assets)) : std::nullopt;
  const auto require_the_runs_tokenizer = [&](const TokenizerRecord& record) {
    if (tokenizer) require_same_tokens(record, tokenizer->vocabulary(), str("the model's tokenizer (", assets, ")"));
    if (!records.empty())
      require_same_tokens(record, records[0].tokens, str("the tokenizer of ", records[0].path.parent_path().string()));
  };
  for (const Task& task : tasks) {
    require_the_runs_tokenizer(task.record());
    check_long_items(task, logger);
  }
  std::ranges::for_each(records, require_the_runs_tokenizer);

  Corpora unpacked = corpora;
  std::erase_if(unpacked, [](const CorpusSource* corpus) { return corpus->packing().has_value(); });
  const std::set<int64_t> end_ids = tokenizer ? tokenizer->end_ids() : std::set<int64_t>();
  for (const TokenizerRecord& record : records_of(unpacked))
    require_same_special_ids(record, end_ids, options.training.documents);

  // Some published models are smaller than their tokenizer, whose last ids no text has. So this is no error yet.
  const auto largest = std::ranges::max_element(records, {}, &TokenizerRecord::vocab_size);
  if (largest == records.end() || largest->vocab_size <= vocab_size) return;
  logger.warn(largest->tokenizer, " has ", with_commas(largest->vocab_size), " ids, but model.vocab_size is ",
              with_commas(vocab_size), ". The run will save and end if the data has one of the others.");
}

std::string describe_contents(const Corpora& training, const Evaluation* evaluation) {
  std::string lines;
  for (const CorpusSource* corpus : all_corpora(training, evaluation)) {
    const DataBookmark bookmark = corpus->bookmarks(0)[0];
    lines += str("\nthe fingerprint ", bookmark.fingerprint.value_or(0), " for ", entry_name(bookmark.paths));
  }
  return lines;
}

}  // namespace rhea
