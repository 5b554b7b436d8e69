#include "rhea/models/llama/model.h"

namespace rhea::llama {

Transformer::Transformer(const Scope& scope, const Options& o)
    : SequentialModel(scope),
      options_(o),
      rope_(rope_table(context(), o.attention().head_size, o.rope)),
      embedding_(add<Embedding>("tok_embeddings", o.vocab_size, o.dim, o.tie_embeddings ? kInit : Init::normal(1))),
      layers_(add<Blocks>("layers")),
      norm_(add<RmsNorm>("norm", o.dim, o.norm_eps)),
      head_(o.tie_embeddings ? add<Head>("output", embedding_)
                             : add<Head>("output", o.vocab_size, o.dim, Init::normal(1 / std::sqrt(o.dim)))) {}

namespace {

class Llama final : public Transformer {
 public:
  using Options = llama::Options;
  static Schema::Choices<Options> flavors() { return llama::flavors(); }

  Llama(const Scope& scope, const Options& o) : Transformer(scope, o) {
    for (int64_t layer = 0; layer < o.n_layers; ++layer) append_dense_block();
  }
};

RHEA_REGISTER_MODEL("llama3", Llama);

}  // namespace
}  // namespace rhea::llama
