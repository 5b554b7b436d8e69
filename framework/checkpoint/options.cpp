#include "rhea/framework/checkpoint/options.h"

namespace rhea {

void CheckpointOptions::describe(Schema& s) {
  s.toggle("enable", enable,
           "true saves checkpoints and resumes from the newest; `auto` saves only at the end or a stop, and never "
           "resumes; false keeps nothing");
  s.field("folder", folder, "Where they go, inside job.dump_folder unless the path is absolute");
  is_folder_named = s.is_set("folder");
  s.require(!folder.empty(), "folder", "must name a folder");
  s.field("interval", interval, "Save every this many steps, and at the last").at_least(1);
  s.field("keep_latest_k", keep_latest_k, "Remove all but this many; 0 keeps all").at_least(0);
  s.field("keep_every", keep_every, "Also save every this many steps, and never remove those milestones; 0 is off")
      .at_least(0);
  // A run's config.yaml has the default interval beside `enable: auto`.
  const bool has_interval = interval != CheckpointOptions().interval || (s.is_set("interval") && !s.is_set("enable"));
  if (enable == Toggle::kAuto && (has_interval || keep_every > 0)) {
    enable = Toggle::kOn;  // A config that says how often to save means to.
    s.restate("enable", "true");
  }
  s.choice("async_mode", async, {{"disabled", false}, {"async", true}, {"async_with_pinned_mem", true}},
           "`async` copies the state to pinned host memory and writes it while training goes on");
  s.field("load_step", load_step, "The step to load; -1 is the newest").at_least(-1);
  s.field("skip_damaged", skip_damaged, "If the newest checkpoint is damaged, warn and go on from the one before");
  s.choices("exclude_from_loading", exclude_from_loading, {"optimizer", "dataloader", "grad_scaler"},
            "Parts that start afresh, once");
  s.field(
      "allow_changes", allow_changes,
      "Keys of `model`, such as `rope_theta`, or `initial_load_path`, that are meant to differ from the checkpoint's");
  s.path("initial_load_path", initial_load_path, "A checkpoint to start from, while the run has none of its own");
  s.field("initial_load_model_only", initial_load_model_only, "Take only its weights, and start at step 1");
  s.field("initial_load_in_hf", initial_load_in_hf,
          "It is a Hugging Face folder, or a name on the Hub, which also gives the model's sizes");
  s.require(!initial_load_in_hf || !initial_load_path.empty(), "initial_load_in_hf", "needs an initial_load_path");
  s.field("last_save_model_only", last_save_model_only, "Save only the weights at the last step");
  s.field("last_save_in_hf", last_save_in_hf, "Also export the last step to hf/ in the dump folder");
  s.require(!last_save_in_hf || saves(), "last_save_in_hf", "needs checkpoint.enable");
  s.choice("export_dtype", export_dtype, {{"float32", at::kFloat}, {"bfloat16", at::kBFloat16}, {"float16", at::kHalf}},
           "Dtype of an export to Hugging Face");
  s.field("timeout_seconds", timeout_seconds, "How long a multi-rank job may wait for one load, save or export")
      .above(0)
      .at_most(1e7);
}

bool CheckpointOptions::allows_change_of(const std::string& key) const {
  return std::ranges::any_of(allow_changes, [&](const std::string& word) {
    return Difference{key}.is_under(word) || Difference{key.substr(key.find('.') + 1)}.is_under(word);
  });
}

}  // namespace rhea
