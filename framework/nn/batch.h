#pragma once

#include "rhea/framework/distributed/mesh.h"
#include "rhea/kernels/attention/documents.h"

namespace rhea {

class KeyValueCache;

/// Sequences of one length. Activations have one row for each token: [size() * local_length(), dim], or this rank's
/// share of those rows under tensor parallelism. The fields here always cover whole sequences.
struct Batch {
  Tensor tokens;  ///< int64 [batch, length].
  Tensor labels;  ///< What each token should predict, shaped like them; negative if nothing. Undefined in sampling.

  /// Set if attention stops at the ends of documents. document_mask() makes a dense mask from them.
  std::optional<DocumentBounds> documents;

  /// If whole conversations are packed: true for the tokens that only fill up a sequence. Shaped like the tokens.
  OptionalTensor padding;

  /// In training, int64 [batch]: each sequence's number in the run, which is the same on any mesh.
  OptionalTensor samples;

  Mesh cp;  ///< The ranks that share these sequences. See own_tokens().

  /// In sampling: what attention has kept of the sequences' first tokens. The layers then work only on the others.
  KeyValueCache* cache = nullptr;

  Tensor grad_scale;  ///< In training: the gradient of each token's loss, for layers that add a loss of their own.

  /// In an evaluation that wants them, the head writes two numbers for each label that this rank works on: the
  /// log-probability, and 1 if another id is likelier. fp32 [batch, length, 2].
  OptionalTensor token_scores;

  int64_t size() const { return tokens.size(0); }

  /// For layers that work on whole sequences. Under context parallelism or with a cache they cannot, and it throws
  /// InputError.
  int64_t length() const;

  /// How many tokens of each sequence this rank works on, and those tokens' part of any [batch, length, ...].
  int64_t local_length() const;
  Tensor local_part(const Tensor& sequences) const;

  /// int32 [batch, local_length()]: each token's position, counted from the start of its document.
  Tensor positions() const;

  /// For [batch, length], such as the tokens or the labels: at each place the element `offset` places later, or `fill`
  /// if that lies outside the sequence or the document. An Embedding gives zeros for the id -1.
  Tensor shifted(const Tensor& sequences, int64_t offset, int64_t fill = -1) const;
};

/// From [batch, length, ...] to the part that this rank works on under context parallelism. A sequence is cut into
/// 2 * cp chunks. Rank r takes the r-th from the start and the r-th from the end, which evens out the causal work.
Tensor own_tokens(const Tensor& sequences, const Mesh& cp);

}  // namespace rhea
