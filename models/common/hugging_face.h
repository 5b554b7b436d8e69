// What the families' converters share: the keys of config.json that most have, and the usual names of tensors.
#pragma once

#include "rhea/framework/hugging_face/converter.h"
#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/models/llama/options.h"

namespace rhea::hf {

/// Null and absent are alike.
Json value_or(const Json& map, const char* key, const Json& fallback);

/// The keys of all these maps. A later one wins.
Json merged(const std::vector<Json>& maps);

/// A config with what transformers assumes for the keys that it leaves out. `sizes` are the defaults of vocab_size,
/// hidden_size, intermediate_size, num_hidden_layers and num_attention_heads.
Json with_defaults(const Json& config, const std::array<int64_t, 5>& sizes, const Json& others);

/// Throws InputError, naming the key, if it has any value but the one that is given for it here.
void refuse_other_values(const Json& config, const Json& supported);

/// What an export needs: whether it holds, and the option that would make it hold.
using Conditions = std::vector<std::pair<bool, std::string>>;

/// Throws InputError, listing those that do not hold.
void require_for_export(std::string_view family, const Conditions& conditions);

/// num_hidden_layers, or at most as many as rhea allows.
int64_t layers_of(const Json& config);

/// The keys of llama::Options::describe_stream() but RoPE's, and those of describe_heads() but the window's.
Json read_stream(const Json& config, const char* activation_key = "hidden_act");
Json read_heads(const Json& config);

/// The inverse of both, with the names of the architecture.
Json write_sizes(const llama::Options& o, const std::string& model_type, const std::string& family,
                 const char* activation_key = "hidden_act");

/// Their rope_scaling or else their rope_parameters.
Json rope_map_of(const Json& config);

/// rope_theta and rope_scaling, from the old or the new layout.
Json read_rope(const Json& config);
Json write_rope(const RopeOptions& rope);

/// The same for a model whose layers with a window have a RoPE of their own, `sliding_rope`.
Json read_two_ropes(const Json& config, const Json& sliding_theta);
Json write_two_ropes(const RopeOptions& full, const RopeOptions& sliding);

/// From layer_types or, without them, from `is_full`.
Json read_windows(const Json& config, const std::function<bool(int64_t layer)>& is_full);

/// layer_types, and sliding_window if any layer has one.
Json write_windows(const llama::Options& o);

/// Whether all layers have the window, or none.
bool has_one_window(const llama::Options& o);

/// The keys of a softmax router, of which transformers has a balance loss for `sparse_layers` together.
Json read_softmax_router(const Json& config, const Json& experts, int64_t sparse_layers);
Json write_softmax_router(const RouterOptions& router, int64_t sparse_layers);
Conditions softmax_router_conditions(const MixtureOptions& mixture);

using Renames = std::initializer_list<std::pair<std::string_view, std::string_view>>;

std::string renamed(std::string name, Renames renames);

/// Llama's name for a tensor of rhea's.
std::string llama_name(const std::string& name);

/// For a tensor of a MixtureOfExperts named `moe`, which they call `module`, with these names for an expert's gate, up
/// and down matrices. Other tensors get Llama's names.
std::vector<HfConverter::Counterpart> mixture_counterparts(const std::string& name, int64_t rows,
                                                           std::string_view module = "mlp",
                                                           const Strings& matrices = {"gate_proj", "up_proj",
                                                                                      "down_proj"});

}  // namespace rhea::hf
