#include "rhea/models/llama/model.h"

namespace rhea::llama {

Transformer::Transformer(const Scope& scope, const Options& o, NormGain gain)
    : SequentialModel(scope),
      options_(o),
      rope_(rope_table(context(), o.rotated_channels(), o.rope)),
      embedding_(add<Embedding>("tok_embeddings", o.vocab_size, o.dim, o.tie_embeddings ? kInit : Init::normal(1))),
      layers_(add<Blocks>("layers")),
      norm_(add<RmsNorm>("norm", o.dim, o.norm_eps, gain)),
      head_(o.tie_embeddings ? add<Head>("output", embedding_, Head::Form{.cap = {o.logit_softcap.value_or(0)}})
                             : add<Head>("output", o.vocab_size, o.dim, Init::normal(1 / std::sqrt(o.dim)),
                                         Head::Form{.cap = {o.logit_softcap.value_or(0)}})) {
  if (!o.tie_embeddings) embedding_.stay_sharded_if_cheaper();
}

namespace {

struct Llama final : DenseTransformer {
  using DenseTransformer::DenseTransformer;
  static Schema::Choices<Options> flavors() { return llama::flavors(); }
};

RHEA_REGISTER_MODEL("llama3", Llama);

}  // namespace
}  // namespace rhea::llama
