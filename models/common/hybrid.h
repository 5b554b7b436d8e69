// What the families share whose layers are Gated DeltaNets, but for a few with attention.
#pragma once

#include "rhea/framework/hugging_face/converter.h"
#include "rhea/models/llama/model.h"

namespace rhea::hybrid {

struct Options : llama::Options {
  DeltaNetShape delta_net;
  bool attention_bias = false;

  void describe(Schema& s);  // NOLINT(bugprone-derived-method-shadowing-base-method): a family has its own keys.
};

/// The keys of these options, but max_beta. `config` has the family's defaults, its full_attention_interval too.
Json read_config(const Json& config);
Json write_config(const Options& o, const std::string& model_type, const std::string& family);

/// Their name for a tensor of a recurrent layer, where both families agree.
std::string their_name(const std::string& name);

/// Throws InputError, with the key, for anything but a size.
int64_t size_in(const Json& config, const char* key);

/// Of the tensors that have all rows of q, then those of k, then those of v.
Shape qkv_rows(const Json& config);

}  // namespace rhea::hybrid
