#include "rhea/framework/parallel/partition.h"

#include <numeric>
#include <set>

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

using Order = PipelineOptions::Order;

constexpr std::string_view kKey = "parallelism.pipeline_parallel_";

/// The embedding and the head count as layers, as in torchtitan.
int64_t weighted_layers(const PipelineOptions& o, int64_t layers) {
  return layers + o.first_stage_less_layers + o.last_stage_less_layers;
}

int count_stages(const PipelineOptions& o, int64_t layers) {
  const int64_t fewest = o.schedule == Order::kOneFOneB ? 1 : 2;  // For each rank.
  const int64_t stages =
      o.layers_per_stage ? ceil_div(weighted_layers(o, layers), *o.layers_per_stage) : fewest * o.degree;
  const bool may_be_more = o.schedule == Order::kInterleaved;
  if (stages % o.degree != 0 || (may_be_more ? stages < fewest * o.degree : stages != fewest * o.degree)) {
    throw InputError(kKey, "layers_per_stage ", o.layers_per_stage.value_or(0), " cuts ", layers, " layers, with ",
                     o.first_stage_less_layers, " for the embedding and ", o.last_stage_less_layers,
                     " for the head, into ", stages, " stages. ", o.schedule_name(), " on ", o.degree, " ranks needs ",
                     fewest * o.degree, may_be_more ? str(" or a larger multiple of ", o.degree, ".") : ".");
  }
  if (stages > layers) {
    throw InputError(kKey, "degree ", o.degree, " with ", o.schedule_name(),
                     o.layers_per_stage ? str(" and layers_per_stage ", *o.layers_per_stage) : "", " makes ", stages,
                     " stages, but the model has only ", layers, layers == 1 ? " layer" : " layers");
  }
  return static_cast<int>(stages);
}

/// Equal shares, of which the first stages take what does not divide. The first or the last may get no block at all.
std::vector<Range> deal_out_blocks(const PipelineOptions& o, int64_t layers, int stages) {
  const int64_t total = weighted_layers(o, layers);
  std::vector<Range> ranges;
  for (int stage = 0; stage < stages; ++stage) {
    const int64_t share = total / stages + (stage < total % stages ? 1 : 0);
    const int64_t less = stage == 0 ? o.first_stage_less_layers : stage == stages - 1 ? o.last_stage_less_layers : 0;
    if (less > share) {
      throw InputError(kKey, stage == 0 ? "first" : "last", "_stage_less_layers is ", less, ", but with ", layers,
                       " layers in ", stages, " stages, that stage has a share of only ", share);
    }
    const size_t first = ranges.empty() ? 0 : ranges.back().end;
    ranges.push_back({first, first + share - less});
  }
  return ranges;
}

}  // namespace

Partition::Partition(const ModelOptions& model, const PipelineOptions& pipeline, const RecomputeOptions& recompute,
                     Context context, int64_t micro_batches)
    : shape_{pipeline.degree, 1, static_cast<int>(micro_batches)} {
  if (pipeline.degree == 1) return;
  context.device = at::kMeta;
  context.recipe = plain_recipe();
  const std::unique_ptr<Model> outline = model.build(context);
  auto* sequential = dynamic_cast<SequentialModel*>(outline.get());
  if (sequential == nullptr) {
    throw InputError(
        "the model ", model.name, " cannot run in a pipeline (", kKey, "degree is ", pipeline.degree,
        "), because it does not say what comes before and after its blocks. Derive it from SequentialModel.");
  }
  const int64_t layers = std::ssize(sequential->parts().blocks.all());
  const int stages = count_stages(pipeline, layers);
  if (micro_batches < pipeline.degree) {
    throw InputError(kKey, "degree ", pipeline.degree, " needs at least ", pipeline.degree,
                     " micro-batches in a step, but there are ", micro_batches, ", of ", pipeline.microbatch_size,
                     " sequences each (", kKey, "microbatch_size). Raise training.local_batch_size or ",
                     "training.global_batch_size, or make the micro-batches smaller.");
  }
  if (pipeline.schedule == Order::kInterleaved) order_ = interleaved_one_f_one_b;
  if (pipeline.schedule == Order::kZeroBubbleV) order_ = zero_bubble_v;
  shape_.stages_per_rank = stages / pipeline.degree;
  ranges_ = deal_out_blocks(pipeline, layers, stages);
  ranks_ = ranks_of_stages(on_all_ranks(order_, shape_));
  place_tensors(*sequential, context.dims.pp);
  estimate_costs(*sequential, recompute);
  for (int64_t i = 0; i < layers; ++i) recomputes_blocks_ = recomputes_blocks_ || recompute.recomputes_block(i);
}

void Partition::set_micro_batches(int64_t count) {
  if (count < shape_.ranks) {
    throw InputError(kKey, "degree ", shape_.ranks, " needs at least ", shape_.ranks,
                     " micro-batches in a step, but training.batch_size_ramp starts with ", count);
  }
  shape_.micro_batches = static_cast<int>(count);
}

// A rank of 1F1B has at most one micro-batch in flight for each rank. The other schedules work on two groups of them.
int Partition::micro_batches_to_steady_state() const {
  const auto [ranks, stages_per_rank, count] = shape_;
  const auto group = static_cast<int>(ceil_div(count, std::max(1, count / ranks)));
  return std::min(count, order_ == one_f_one_b ? ranks + 2 : order_ == zero_bubble_v ? 2 * ranks + 2 : 2 * group);
}

void Partition::place_tensors(SequentialModel& model, const Mesh& pp) {
  std::map<std::string, std::set<int>> users;
  const auto use = [&](const Strings& names, int stage) {
    for (const std::string& name : names) users[name].insert(rank_of(stage));
  };
  const SequentialModel::Parts parts = model.parts();
  for (const Module* module : parts.before) use(tensor_names(*module), 0);
  for (const Module* module : parts.after) use(tensor_names(*module), stages() - 1);
  for (int stage = 0; stage < stages(); ++stage) {
    for (size_t i = ranges_[stage].first; i < ranges_[stage].end; ++i) use(tensor_names(*parts.blocks.all()[i]), stage);
  }
  // A tied table joins the last stage only if parts() lists its embedding. Otherwise every stage has it anyway.
  const std::string& table = model.head().weight().parameters()[0].name;
  if (users.contains(table)) use({table}, stages() - 1);
  use(tensor_names(model.head()), stages() - 1);

  Placement everywhere{pp, std::vector<int>(pp.size())};
  std::iota(everywhere.ranks.begin(), everywhere.ranks.end(), 0);
  placements_ = std::make_shared<std::map<std::string, Placement>>();
  for (const std::string& name : tensor_names(model)) {
    const std::set<int>& ranks = users[name];
    const bool is_local = ranks.size() == 1 || ranks == std::set{0, pp.size() - 1};
    (*placements_)[name] = is_local ? Placement{pp, {ranks.begin(), ranks.end()}} : everywhere;
  }
}

/// A product takes as many FLOPs forward as for each of its two gradients. The head takes all of its own in the forward
/// pass.
void Partition::estimate_costs(SequentialModel& model, const RecomputeOptions& recompute) {
  const int64_t length = model.context().max_length;
  costs_.assign(stages(), {});
  for (int stage = 0; stage < stages(); ++stage) {
    for (size_t i = ranges_[stage].first; i < ranges_[stage].end; ++i) {
      const double third = std::max(1.0, std::round(model.parts().blocks.all()[i]->flops_per_token(length) / 3));
      costs_[stage].forward += third;
      costs_[stage].backward_input += recompute.recomputes_block(i) ? 2 * third : third;
      costs_[stage].backward_weights += third;
    }
  }
  for (const Module* module : model.parts().after) {
    const double third = std::round(module->flops_per_token(length) / 3);
    for (double* cost : {&costs_.back().forward, &costs_.back().backward_input, &costs_.back().backward_weights})
      *cost += third;
  }
  costs_.back().forward += model.head().flops_per_token(length);
}

std::vector<Schedule> Partition::training_schedules() const {
  std::vector<Schedule> orders = on_all_ranks(order_, shape_);
  // A weight gradient that waits keeps the activations that were just recomputed, and so would undo the saving.
  if (recomputes_blocks_) std::ranges::transform(orders, orders.begin(), without_late_weight_gradients);
  return complete(orders, costs_);
}

std::vector<Schedule> Partition::evaluation_schedules(int micro_batches) const {
  std::vector<Schedule> orders = on_all_ranks(order_, {shape_.ranks, shape_.stages_per_rank, micro_batches});
  for (Schedule& order : orders)
    std::erase_if(order, [](const Action& action) { return action.kind != Action::kForward; });
  return complete(orders, costs_);
}

}  // namespace rhea
