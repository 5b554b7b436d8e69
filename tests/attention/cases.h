// Calls of attention(), and their comparison with explicit scores in double precision.
#pragma once

#include <random>

#include "rhea/framework/nn/attention/function.h"
#include "support/kernel_check.h"

namespace rhea::test {

struct AttentionCase {
  at::ScalarType dtype = at::kFloat;
  int64_t batch = 2, length = 300, heads = 4, kv_heads = 2, size = 64, value_size = 64;
  bool causal = true;
  std::optional<double> document_length;  ///< The mean.
  std::optional<int64_t> window;
  std::optional<double> scale, softcap;
  bool sinks = false, mask = false, max_score = false, uses_log_sum_exp = false;

  /// The length is a multiple of `multiple`.
  static AttentionCase draw(std::mt19937& chance, at::ScalarType dtype, int64_t multiple);
  std::string text() const;
};

/// bool [batch, length]: the first tokens of documents with this mean length.
Tensor random_first_tokens(int64_t batch, int64_t length, double mean);

/// out, log_sum_exp and max_score. `is_first` stands for spec.documents, and may be undefined.
Attended explicit_attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionSpec& spec,
                            const Tensor& is_first);

/// Compares every result and gradient. With several ranks in `cp`, each checks its own tokens.
void check_case(at::Device device, const AttentionCase& c, const Mesh& cp = {});

}  // namespace rhea::test
