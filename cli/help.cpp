#include "help.h"

#include "rhea/framework/job/options.h"

namespace rhea::cli {
namespace {

constexpr std::string_view kUsage = R"(Usage: rhea COMMAND [--job.config_file=FILE] [--section.key=value ...]

Commands:
  train      Train a model. Under torchrun, srun or mpirun, each process is one rank.
  plan       Print the mesh, memory and traffic of a job with --world_size=N ranks. Needs no GPU.
             --draw_schedule also draws the order of a pipeline's passes.
             If the job does not fit, it names the fastest settings that do; in a long pipeline, with --search=true.
  rehearse   Time one rank of a job with --world_size=N ranks on one GPU, over modelled links. It takes --gpus_per_node (8),
             --node_bandwidth (360 GB/s), --network_bandwidth (45), --seconds (3) and --breakdown (each, total or none).
  check      Test that the model and optimizer give one result however they are run: sharded, in a pipeline,
             recomputed, captured and resumed. With --cluster, under a launcher, it tests each mesh that fits
             the job's ranks against one rank, and measures their links.
  export     Write a checkpoint as a Hugging Face folder: to hf/ in the dump folder, or to --output=FOLDER.
             --max_file_bytes (5,000,000,000) splits the weights. --evaluated=false takes training's weights in
             place of an average. --checkpoint.load_step picks a step, and --average_with=STEP... takes the mean with others.
             LoRA's adapters are merged into their base, or with --adapter written as peft's folder.
  eval       Score a checkpoint on the sets and tasks of the section `validation`, on any mesh under a launcher.
             --output=FILE also writes the results as JSON, with each choice's log-likelihood.
  generate   Continue --prompt=TEXT or --ids=1,2,3 with a checkpoint's model. It takes --max_new_tokens (200),
             --temperature (0.8), --top_k (50) and --stop=ID... (the end tokens; [] for none).
             --logits=FILE saves the prompt's logits instead.
  inspect    Print what the checkpoint at --path=FOLDER holds. --show=tensors lists them, and --show=config prints that.
  data       Print the documents of a run's --step=N, with their files and offsets. It shows --characters (200) of each.
  ranks      Check the config, and print how many ranks suit this node: one for each visible GPU, or 1.
  options    Print the reference of all options, in Markdown.
  version    Print the versions of rhea, LibTorch, CUDA and NCCL. So does --version.

The `rhea` command of the Python package also has these:
  prepare       Tokenize text, data sets or conversations. It is scripts/prepare_data.py.
  prepare-task  Tokenize a multiple-choice or completion task. It is scripts/prepare_task.py.
  plot          Draw runs' metrics. It is scripts/plot.py.
  prefix        Print the package's folder, for CMAKE_PREFIX_PATH. Its share/rhea has the configs, examples and manual.
)";

}  // namespace

std::string values_of(const OptionDoc& doc) { return doc.type + (doc.range.empty() ? "" : "; " + doc.range); }

std::string help_text(const Config& config) {
  std::string text =
      str(kUsage, "\nOptions (of the chosen model and optimizer; add --optimizer.name=muon to see Muon's):\n");
  for (const OptionDoc& doc : Options(config).docs) {
    text += str("  --", doc.key, "  (", values_of(doc), "; default ", doc.default_value, ")\n      ", doc.help, "\n");
  }
  return text;
}

}  // namespace rhea::cli
