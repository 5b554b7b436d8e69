#pragma once

#include "rhea/framework/optim/hyperball.h"
#include "rhea/framework/optim/transfer.h"

namespace rhea {

/// One of the config's groups at work: its cohorts, its rule, and what of it changes from step to step.
class ParameterGroup {
 public:
  ParameterGroup(const Parameters& members, GroupOptions options, const ParallelDims& dims, const Transfer& transfer);
  ParameterGroup(const ParameterGroup&) = delete;
  ParameterGroup& operator=(const ParameterGroup&) = delete;

  /// As in Optimizer.
  void start(bool has_loaded_state);
  void before_step(int64_t step);
  void step(const Tensor& control);
  void after_step() { updater_->refresh(own_control_); }
  void rehearse();

  /// Whether step() alone would leave something out.
  bool needs_the_host() const { return options_.schedule || !options_.ramps.empty() || updater_->refreshes(); }

  const GroupOptions& options() const { return options_; }
  Updater& updater() const { return *updater_; }
  std::vector<StateTensor> state() const;
  void evaluate(const Parameter& p, const Tensor& shard) const { updater_->evaluate(p, shard, own_control_); }

  /// For the log: a line for each cohort whose numbers are not the group's.
  Strings exceptions() const;

 private:
  void form_cohorts(const Parameters& members, const Transfer& transfer);
  void follow_ramps(int64_t step);

  GroupOptions options_;
  Cohorts cohorts_;
  std::unique_ptr<Updater> updater_;
  std::optional<Hyperball> hyperball_;
  Tensor own_control_;               // The factors of its own schedule, or else ones.
  std::vector<double> ramp_values_;  // Those that the device has.
};

}  // namespace rhea
