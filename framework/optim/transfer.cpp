#include "rhea/framework/optim/transfer.h"

#include <ATen/ATen.h>

#include "rhea/framework/base/name_pattern.h"
#include "rhea/framework/nn/attention.h"

namespace rhea {
namespace {

/// The blocks that make the depth, and then any others, such as those of multi-token prediction.
std::array<std::vector<const Block*>, 2> blocks_of(Model& model) {
  std::vector<const Block*> all = modules_of<Block>(model);
  auto* sequential = dynamic_cast<SequentialModel*>(&model);
  if (sequential == nullptr) return {all, {}};
  const std::vector<const Block*> main(sequential->parts().blocks.all().begin(),
                                       sequential->parts().blocks.all().end());
  std::erase_if(all, [&](const Block* block) { return std::ranges::count(main, block) > 0; });
  return {main, all};
}

double ratio(int64_t size, int64_t base) { return static_cast<double>(size) / static_cast<double>(base); }

int64_t columns_of(const Parameter& parameter) { return parameter.layout().global_shape().back(); }

const Parameter* find_named(const Module& module, const std::string& name) {
  const Parameters all = module.parameters();
  const auto found = std::ranges::find(all, name, &Parameter::name);
  return found == all.end() ? nullptr : *found;
}

/// A block stands for the base's at the same share of the depth, or the nearest one that has the parameter. So a first
/// deviation that falls with the layer's number keeps its profile, and does not shrink further in a deeper model.
const Parameter* counterpart(const std::string& name_in_block, int64_t place, const std::vector<const Block*>& base) {
  for (int64_t distance = 0; distance < std::ssize(base); ++distance) {
    for (const int64_t i : {place - distance, place + distance}) {
      if (i < 0 || i >= std::ssize(base)) continue;
      if (const Parameter* found = find_named(*base[i], base[i]->path() + name_in_block)) return found;
    }
  }
  return nullptr;
}

/// muP wants scores that scale as 1 / head size. At one head size, that is a constant.
void require_same_head_size(const Module& model, const Module& base) {
  const auto ours = modules_of<Attention>(model);
  const auto theirs = modules_of<Attention>(base);
  if (ours.empty() || theirs.empty() || ours[0]->shape().head_size == theirs[0]->shape().head_size) return;
  throw InputError("mup.base has attention heads of size ", theirs[0]->shape().head_size, ", and the model of size ",
                   ours[0]->shape().head_size, ". Keep the size, and give mup.base fewer heads (n_heads, n_kv_heads).");
}

void rescale(const Parameter& parameter, double deviation, double multiplier) {
  const Init& init = parameter.init;
  const double stretch = deviation > 0 && init.deviation > 0 ? deviation / init.deviation : 1;
  const Tensor weights = parameter.master.compact().float32();
  if (stretch != 1) weights.sub_(init.mean).mul_(stretch).add_(init.mean);
  parameter.master.compact().store(weights.mul_(multiplier));
  parameter.refresh();
}

/// The spectral norm of the rule's direction over that of Adam's. A vector is one column.
double beside_adam(const Rule& rule, const Shape& shape) {
  const int64_t rows = shape.size() == 1 ? shape[0] : shape[shape.size() - 2];
  const int64_t columns = shape.size() == 1 ? 1 : shape.back();
  const std::optional<double> norm = rule.direction_norm(rows, columns);
  if (!norm)
    throw InputError("mup.base needs to know how this rule's direction grows with a matrix (Rule::direction_norm)");
  return *norm / std::sqrt(static_cast<double>(rows) * static_cast<double>(columns));
}

/// So that factors which differ only by rounding are one.
double rounded(double factor) { return static_cast<float>(factor); }

}  // namespace

void TransferOptions::describe(Schema& s, const Value& model) {
  const Value changes =
      s.changes("base", "The keys of `model` that differ in the model on which the rates were tuned; none is off");
  s.field("alpha", alpha, "Each residual branch is scaled by depth^-alpha; 1 is CompleteP").between(0.5, 1);
  for (const char* key : {"name", "flavor"})
    s.require(changes.find(key) == nullptr, "base", "takes sizes, such as dim and n_layers, and not a ", key);
  if (changes.items.empty() || changes.find("name") != nullptr) return;
  const auto describe_base = [&](Schema& inner) {
    inner.inherit(model);
    base.emplace().describe(inner);
  };
  Schema::read(changes, describe_base, "mup.base");
}

Transfer::Transfer(const TransferOptions& options, Model& model) {
  if (!options.base) return;
  if (!model.declares_init())
    throw InputError("mup.base needs the init std of each weight, which a PyTorch module does not declare");
  Context context{.device = at::kMeta, .max_length = model.context().max_length};
  const std::unique_ptr<Model> base = options.base->build(context);
  require_same_head_size(model, *base);
  const Parameter& head = model.head().weight().parameters()[0];
  width_ = ratio(columns_of(head), columns_of(base->head().weight().parameters()[0]));
  if (head.role == Role::kEmbedding && width_ != 1)
    throw InputError("mup.base cannot change the width of a model whose head is tied, as the two scale differently");

  const auto scale = [&](const Parameter& parameter, const Parameter* in_base, double depth, bool ends_branch) {
    if (in_base == nullptr) throw InputError("mup.base has no parameter that stands for ", parameter.name);
    const bool is_readout = parameter.role == Role::kHead || parameter.role == Role::kRouter;
    const bool is_hidden = parameter.role == Role::kMatrix || parameter.role == Role::kExpert;
    const double fan_in = is_readout || is_hidden ? ratio(columns_of(parameter), columns_of(*in_base)) : 1;
    const double of_branch = ends_branch ? std::pow(depth, -options.alpha) : 1;
    const double folded = of_branch / (is_readout ? fan_in : 1);
    rescale(parameter, in_base->init.deviation / (is_hidden ? std::sqrt(fan_in) : 1), folded);
    scalings_[&parameter] = {.base_shape = in_base->layout().global_shape(),
                             .adam_rate = 1 / fan_in,
                             .multiplier = of_branch,
                             .eps = std::pow(depth, -options.alpha) / folded,
                             .depth_rate = std::pow(depth, options.alpha - 1)};
  };
  const auto scale_blocks = [&](const std::vector<const Block*>& blocks, const std::vector<const Block*>& in_base) {
    for (int64_t i = 0; i < std::ssize(blocks); ++i) {
      const Block& block = *blocks[i];
      const double depth = ratio(std::ssize(blocks), std::ssize(in_base));
      if (depth != 1 && block.branch_outputs().empty()) {
        throw InputError("mup.base cannot change the depth, because ", block.path(),
                         " has no parameters by which its branches can be scaled (Block::branch_outputs)");
      }
      const NamePattern outputs(block.branch_outputs(), block.path() + "'s branch_outputs");
      if (depth != 1) outputs.require_a_match(names_of(block.parameters()));
      const int64_t place = i * std::ssize(in_base) / std::ssize(blocks);
      for (const Parameter* p : block.parameters())
        scale(*p, counterpart(p->name.substr(block.path().size()), place, in_base), depth, outputs.matches(p->name));
    }
  };
  for (const int kind : {0, 1}) scale_blocks(blocks_of(model).at(kind), blocks_of(*base).at(kind));
  for (const Parameter* p : model.parameters()) {
    if (!scalings_.contains(p)) scale(*p, find_named(*base, p->name), 1, false);
  }
}

// An update's spectral norm must keep its size against sqrt(rows / columns). Adam's rate does that by falling as
// 1 / fan-in, and a rule whose direction grows more slowly than Adam's gets that much of it back. The weight decay
// makes up for the width's and the multiplier's part in the rate, so that a step shrinks the weights as in the base.
TransferFactors Transfer::factors(const Parameter& parameter, const Rule& rule, bool is_on_ball) const {
  const auto found = scalings_.find(&parameter);
  if (found == scalings_.end()) return {};
  const Scaling& s = found->second;
  // The entries of a gradient fall as 1 / width. A matrix rule's eps meets norms or rotated entries, which do not.
  const bool is_elementwise = dynamic_cast<const ElementwiseRule*>(&rule) != nullptr;
  const double eps = rounded(s.eps / (is_elementwise ? width_ : 1));
  // Hyperball's step has a share of the weights' Frobenius norm, which grows as the root of the width. A matrix rule
  // spreads that over all singular values, and an elementwise rule leaves it in a few.
  if (is_on_ball) return {.lr = rounded(s.depth_rate * (is_elementwise ? std::sqrt(s.adam_rate) : 1)), .eps = eps};
  const Shape& shape = parameter.layout().global_shape();
  const double of_rule = shape == s.base_shape ? 1 : beside_adam(rule, s.base_shape) / beside_adam(rule, shape);
  const double rate = s.adam_rate * of_rule * s.multiplier;
  return {.lr = rounded(rate * s.depth_rate), .weight_decay = rounded(1 / rate), .eps = eps};
}

}  // namespace rhea
