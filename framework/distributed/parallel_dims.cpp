#include "rhea/framework/distributed/parallel_dims.h"

#include "rhea/framework/base/error.h"

namespace rhea {
namespace {

using Order = PipelineOptions::Order;

constexpr int kMost = 1 << 20;

Schema::Choices<Order> schedule_names() {
  return {{"1F1B", Order::kOneFOneB}, {"Interleaved1F1B", Order::kInterleaved}, {"ZBVZeroBubble", Order::kZeroBubbleV}};
}

}  // namespace

void PipelineOptions::describe(Schema& s) {
  s.field("pipeline_parallel_degree", degree, "Ranks that each run a part of the model's layers").between(1, 1024);
  s.choice("pipeline_parallel_schedule", schedule, schedule_names(),
           "The order of a rank's passes; `1F1B` gives it one stage, and the others two by default");
  s.field("pipeline_parallel_microbatch_size", microbatch_size,
          "Sequences that go through a pipeline together; it must divide training.local_batch_size")
      .between(1, kMost);
  s.field("pipeline_parallel_layers_per_stage", layers_per_stage,
          "Decides the number of stages; null takes the fewest that the schedule allows")
      .between(1, kMost);
  s.field("pipeline_parallel_first_stage_less_layers", first_stage_less_layers,
          "How many layers the embedding counts as, when the layers are dealt out")
      .between(0, kMost);
  s.field("pipeline_parallel_last_stage_less_layers", last_stage_less_layers, "The same for the head")
      .between(0, kMost);
}

std::string PipelineOptions::schedule_name() const { return schedule_names().at(static_cast<size_t>(schedule)).first; }

void ParallelismOptions::describe(Schema& s) {
  s.field("data_parallel_replicate_degree", replicate, "Copies of the model, each training on its own samples")
      .between(1, kMost);
  s.field("data_parallel_shard_degree", shard,
          "Ranks that share one copy's weights, gradients and optimizer state; -1 takes the rest")
      .between(-1, kMost);
  s.require(shard != 0, "data_parallel_shard_degree", "must be -1 or at least 1, but is 0");
  s.field("tensor_parallel_degree", tensor, "Ranks that share each matrix product").between(1, kMost);
  s.field("context_parallel_degree", context, "Ranks that share each sequence, and the weights as shard ranks do")
      .between(1, 1024);
  s.field("expert_parallel_degree", expert,
          "Ranks that share a layer's experts, borrowed from shard x context x tensor")
      .between(1, kMost);
  using Mode = ExpertDispatchOptions::Mode;
  s.choice("expert_dispatch", dispatch.mode, {{"auto", Mode::kAuto}, {"fixed", Mode::kFixed}, {"exact", Mode::kExact}},
           "Size of EP's messages; only `fixed` can be captured, and `auto` takes it unless most of a message would be "
           "padding, or the step would not fit in memory");
  s.field("expert_capacity_factor", dispatch.capacity_factor,
          "A fixed message's slots, over the number expected in use; null has room for every token")
      .in_fp32()
      .above(0);
  s.require(!dispatch.capacity_factor || dispatch.mode != Mode::kExact, "expert_capacity_factor",
            "has no meaning with expert_dispatch exact");
  s.field("expert_kept_load", expert_kept_load,
          "With fixed messages, keep the experts' activations for this multiple of a rank's mean load, and recompute "
          "any excess; null has room for all that can arrive")
      .between(1, 1024);
  s.choice("fsdp_reshard_after_forward", reshard_after_forward,
           {{"default", Reshard::kDefault}, {"always", Reshard::kAlways}, {"never", Reshard::kNever}},
           "Free a block's gathered weights between its forward and backward pass; `default` keeps only the last "
           "block's, and in a pipeline all");
  s.choice("fsdp_keep_between_passes", keep,
           {{"auto", std::nullopt},
            {"nothing", Keep::kNothing},
            {"weights", Keep::kWeights},
            {"weights_and_gradients", Keep::kWeightsAndGradients}},
           "What stays whole through a step of several passes, and so is gathered or reduced only once; `auto` keeps "
           "what fits beside the first step's peak");
  s.require(keep.value_or(Keep::kNothing) == Keep::kNothing || reshard_after_forward != Reshard::kAlways,
            "fsdp_keep_between_passes", "cannot keep the weights that fsdp_reshard_after_forward `always` frees");
  s.field("fsdp_float8_all_gather", gathers_float8,
          "With training.float8, gather the matrices as FP8; the results are the same");
  s.field("tensor_parallel_chunks", tensor_chunks,
          "Parts in which TP moves a layer's tokens, each while another is multiplied; 0 chooses by their number")
      .between(0, 64);
  pipeline.describe(s);
}

ParallelDims::ParallelDims(const ParallelismOptions& options, int world_size, int rank) {
  const int pipeline = options.pipeline.degree;
  const std::string and_context = options.context > 1 ? str(" x context_parallel_degree ", options.context) : "";
  const int64_t others = int64_t{pipeline} * options.replicate * options.context * options.tensor;
  const int64_t shards = options.shard > 0 ? options.shard : world_size / others;
  if (others * shards != world_size) {
    throw InputError("parallelism does not fit the world size ", world_size, ": ",
                     pipeline > 1 ? str("pipeline_parallel_degree ", pipeline, " x ") : "",
                     "data_parallel_replicate_degree ", options.replicate, " x data_parallel_shard_degree ",
                     options.shard, and_context, " x tensor_parallel_degree ", options.tensor,
                     options.shard > 0 ? str(" makes ", others * shards) : str(" needs a multiple of ", others),
                     " ranks. Change the degrees or the number of ranks (NGPU).");
  }
  const int shard = static_cast<int>(shards);
  const int copy = shard * options.context * options.tensor;
  if (copy % options.expert != 0) {
    throw InputError("parallelism.expert_parallel_degree ", options.expert, " must divide data_parallel_shard_degree ",
                     shard, and_context, " x tensor_parallel_degree ", options.tensor, " = ", copy,
                     ", whose ranks it borrows");
  }
  using enum Mesh::Purpose;
  world = {"world", world_size, 1, rank};
  batch = {"batch", options.replicate * shard, options.context * options.tensor, rank};
  model = {"model", copy, 1, rank};
  dp_replicate = {"dp_replicate", options.replicate, copy, rank, kGradients};
  dp_shard = {"dp_shard", shard * options.context, options.tensor, rank};
  cp = {"cp", options.context, options.tensor, rank, kActivations};
  tp = {"tp", options.tensor, 1, rank, kActivations};
  ep = {"ep", options.expert, 1, rank, kActivations};
  efsdp = {"efsdp", copy / options.expert, options.expert, rank};
  dp_shard_gradients = {"dp_shard", dp_shard.size(), dp_shard.stride(), rank, kGradients};
  efsdp_gradients = {"efsdp", efsdp.size(), efsdp.stride(), rank, kGradients};
  pp = {"pp", pipeline, world_size / pipeline, rank, kActivations};
  if (pipeline > 1 && (pp.rank() == 0 || pp.rank() == pipeline - 1))
    pp_ends = {"pp_ends", 2, (pipeline - 1) * pp.stride(), rank, kActivations};
}

void ParallelDims::connect(const std::function<std::shared_ptr<Communicator>(const Mesh&)>& communicator_for) {
  for (Mesh* mesh : {&world, &batch, &model, &dp_replicate, &dp_shard, &tp, &ep, &efsdp, &pp, &pp_ends, &cp,
                     &dp_shard_gradients, &efsdp_gradients}) {
    if (mesh->size() > 1) mesh->attach(communicator_for(*mesh));
  }
}

std::string ParallelDims::to_string() const {
  return str(world.size(), world.size() == 1 ? " rank" : " ranks", " = ",
             pp.size() > 1 ? str("pp ", pp.size(), " x ") : "", "dp_replicate ", dp_replicate.size(), " x dp_shard ",
             dp_shard.size() / cp.size(), cp.size() > 1 ? str(" x cp ", cp.size()) : "", " x tp ", tp.size(),
             ep.size() > 1 ? str("; experts on efsdp ", efsdp.size(), " x ep ", ep.size()) : "");
}

}  // namespace rhea
