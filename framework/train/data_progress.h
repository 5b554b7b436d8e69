#pragma once

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/data/documents.h"
#include "rhea/framework/data/source.h"

namespace rhea {

/// The data's part in a checkpoint.
class DataProgress {
 public:
  explicit DataProgress(DataSource& data) : data_(data) {}

  /// Fills in what the manifest says of the data, from its number of samples.
  void record(Manifest& manifest) const;

  DataTokenizer tokenizer(const DocumentOptions& documents) const;

  /// Makes each entry go on where the checkpoint left it, and says what differs.
  void resume(const CheckpointReader& checkpoint, Logger& logger);

 private:
  DataSource& data_;
  std::vector<DataBookmark> unused_;
};

}  // namespace rhea
