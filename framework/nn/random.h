// Random numbers that are the same on any mesh, after a resume, and when a block is recomputed.
#pragma once

#include "rhea/framework/nn/module.h"

namespace rhea {

/// Uniform fp32 numbers in (0, 1). Each is a function of the seed, this module's path, the sample's number and the
/// token's place in it. So a module gives the same numbers each time that one pass calls it; add two for two draws.
/// Validation and sampling have no sample numbers, and a hash of the sequence's tokens stands in.
class RandomNumbers : public Module {
 public:
  using Module::Module;

  Tensor per_sequence(const Batch& batch) const;  ///< [batch, 1]
  Tensor per_token(const Batch& batch) const;     ///< [batch, length], for whole sequences, like Batch::tokens.

  /// [rows, width], for the rows that this rank has of the residual stream.
  Tensor per_row(const Batch& batch, int64_t width) const;

 protected:
  uint64_t key(std::string_view use) const;
  Tensor row_keys(const Batch& batch) const;
};

/// In training, zeroes each element with the probability `rate`, and divides the others by 1 - rate. It keeps no mask:
/// the backward pass draws the same numbers again.
class Dropout : public RandomNumbers {
 public:
  Dropout(const Scope& scope, double rate);

  /// x: [rows, width], with the rows of the residual stream.
  Tensor operator()(const Tensor& x, const Batch& batch) const;

 private:
  double rate_;
};

}  // namespace rhea
