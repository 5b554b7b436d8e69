#pragma once

#include "rhea/framework/base/registry.h"
#include "rhea/framework/nn/blocks.h"
#include "rhea/framework/nn/head.h"

namespace rhea {

class Model : public Module {
 public:
  using Module::Module;

  /// From tokens to the hidden states that the head takes.
  virtual Tensor forward(const Batch& batch) = 0;
  virtual Head& head() = 0;

  /// Whether each Parameter's `init` tells how it was drawn, which muP needs.
  virtual bool declares_init() const { return true; }
};

/// A model that is one list of blocks, with something before and after it. That is what a pipeline can cut into stages.
class SequentialModel : public Model {
 public:
  using Model::Model;

  /// The modules that before_blocks() and after_blocks() use, which a pipeline keeps on its first and its last stage.
  /// The head need not be listed. Every stage gets a copy of any other weight outside the blocks.
  struct Parts {
    std::vector<const Module*> before;
    Blocks& blocks;
    std::vector<const Module*> after;
  };
  virtual Parts parts() = 0;

  /// From tokens to the first block's input.
  virtual Residual before_blocks(const Batch& batch) = 0;

  /// From the last block's output to the hidden states that the head takes.
  virtual Tensor after_blocks(Residual& x, const Batch& batch) = 0;

  Tensor forward(const Batch& batch) final;
};

/// A registered model together with its options.
class ModelFactory {
 public:
  virtual ~ModelFactory() = default;
  virtual void describe(Schema& s) = 0;
  virtual std::unique_ptr<Model> build(const Context& context) const = 0;
};

Registry<ModelFactory>& model_registry();

/// M has a constructor (Scope, M::Options) and `static Schema::Choices<Options> flavors()`; the first is the default.
template <class M>
class FactoryOf final : public ModelFactory {
 public:
  void describe(Schema& s) override {
    const auto flavors = M::flavors();
    Schema::Choices<size_t> names;
    for (const auto& flavor : flavors) names.emplace_back(flavor.first, names.size());
    size_t chosen = 0;
    s.choice("flavor", chosen, names, "Preset sizes, which the keys below override");
    options_ = flavors[chosen].second;
    options_.describe(s);
  }

  std::unique_ptr<Model> build(const Context& context) const override {
    return std::make_unique<M>(Scope{&context, ""}, options_);
  }

 private:
  typename M::Options options_;
};

struct ModelOptions {
  std::string name = "llama3";
  std::shared_ptr<ModelFactory> factory;
  std::string hf_assets_path;

  void describe(Schema& s);

  /// Throws InputError if the model gives one name to two tensors.
  std::unique_ptr<Model> build(const Context& context) const;
};

}  // namespace rhea

#define RHEA_REGISTER_MODEL(name, Type) RHEA_REGISTER(::rhea::model_registry(), name, ::rhea::FactoryOf<Type>)
