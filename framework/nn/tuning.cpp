#include "rhea/framework/nn/tuning.h"

#include "rhea/framework/base/name_pattern.h"
#include "rhea/framework/config/schema.h"
#include "rhea/framework/nn/module.h"

namespace rhea {
namespace {

constexpr const char *kFreezeKey = "training.freeze", *kLoraKey = "lora.pattern";

}  // namespace

void LoraOptions::describe(Schema& s) {
  s.field("rank", rank, "Freeze the model, and train adapters of this rank beside its matrices; 0 is off")
      .between(0, 4096);
  s.field("alpha", alpha, "An adapter is multiplied by alpha / rank; null means the rank").in_fp32().above(0);
  s.field("pattern", pattern, "A regular expression for the matrices that get an adapter; empty means all of them");
  s.path("base_path", base_path, "Where the frozen model of a checkpoint or of peft's folder lies, if it has moved");
  s.require(is_on() || (!alpha && pattern.empty()), "rank", "must be above 0 for alpha and pattern to have an effect");
}

bool Tuning::freezes(const std::string& name, bool is_adapter) const {
  const auto matches = [&](const std::string& text) { return NamePattern(text, kFreezeKey).matches(name); };
  return (lora.is_on() && !is_adapter) || std::ranges::any_of(frozen, matches);
}

bool Tuning::adapts(const std::string& matrix_name) const {
  return lora.is_on() && NamePattern(lora.pattern, kLoraKey).matches(matrix_name);
}

void Tuning::check(const Module& model) const {
  const Parameters parameters = model.parameters();
  if (lora.is_on() && std::ranges::none_of(parameters, &Parameter::is_adapter)) {
    Parameters matrices = parameters;
    std::erase_if(matrices, [](const Parameter* p) { return p->role != Role::kMatrix && p->role != Role::kExpert; });
    throw InputError(kLoraKey, " ", quote(lora.pattern), " matches no matrix that can take an adapter. Those are ",
                     summarise_names(names_of(matrices)), ".");
  }
  for (const std::string& text : frozen) NamePattern(text, kFreezeKey).require_a_match(names_of(parameters));
  if (std::ranges::all_of(parameters, &Parameter::is_frozen))
    throw InputError("nothing is left to train, because all parameters are frozen (see ", kFreezeKey, ")");
}

}  // namespace rhea
