#pragma once

#include "rhea/framework/checkpoint/reader.h"
#include "rhea/framework/data/source.h"

namespace rhea {

/// The data's part in a checkpoint.
class DataProgress {
 public:
  DataProgress(DataSource& data, int64_t samples_per_step) : data_(data), samples_per_step_(samples_per_step) {}

  /// Fills in what the manifest says of the data, from its number of samples.
  void record(Manifest& manifest) const;

  /// Makes each entry go on where the checkpoint left it, and says what differs.
  void resume(const CheckpointReader& checkpoint, Logger& logger);

  /// Warns if a step had another number of samples. The config need not show that, since it may follow the mesh.
  void compare_batch_size(const CheckpointReader& checkpoint, Logger& logger) const;

 private:
  DataSource& data_;
  int64_t samples_per_step_;
  std::vector<DataBookmark> unused_;
};

}  // namespace rhea
