#pragma once

#include "rhea/framework/optim/matrices.h"
#include "rhea/framework/optim/matrix_rule.h"
#include "rhea/framework/optim/updater.h"

namespace rhea {

/// A cohort's parameters of one role, shape and layout, with a matrix rule's state for them. Their matrices are
/// numbered through, and any run of them is a batch.
///
/// Without state of the kind kWhole, each batch is dealt out evenly to the ranks that transform it. With such state, a
/// parameter has one owner for good. The parameters then stand in rounds, each sorted by owner, so that a batch within
/// a round is again a run for each owner in turn.
class MatrixStack {
 public:
  struct Run {
    int64_t first, count;
  };

  /// Throws InputError if the rule cannot take the parameters.
  MatrixStack(Parameters parameters, const Cohort& cohort, const ParallelDims& dims);

  /// Of one parameter's kWhole state.
  int64_t whole_elements() const;

  /// Makes the state. `turns` counts, for each set of ranks, the parameters that have got an owner there so far.
  void allocate(std::map<std::string, int64_t>& turns);

  const Parameters& parameters() const { return parameters_; }
  const Cohort& cohort() const { return cohort_; }
  const MatrixRule& rule() const { return rule_; }
  const MatrixPlan& plan() const { return plan_; }
  const Layout& layout() const { return view_.matrix; }
  const std::optional<UpdateCounts>& counts() const { return counts_; }

  /// Whether the rule needs whole matrices, and the ranks that then share their transform. Otherwise it is this one
  /// alone.
  bool is_exchanged() const { return is_exchanged_; }
  const ExchangeGroup& exchange() const { return exchange_; }

  /// Cuts the matrices of the wanted parameters into batches whose scratch memory is bounded.
  std::vector<Run> batches(const std::function<bool(int64_t parameter)>& is_wanted) const;

  /// How many of a batch's matrices each owner takes.
  Shape runs_of_owners(Run run) const;

  /// On this rank's parts. State that is compact or offloaded is an fp32 copy on the device, until store().
  MatrixBatch batch(Run run, const GroupStep& group) const;
  void store(const MatrixBatch& batch) const;

  /// The matrices of a batch that this rank transforms.
  MatrixBatch owned(Run run, const MatrixBatch& batch) const;

  /// What an orthogonalizer needs beside one matrix: a second one and a small square, or five small squares.
  int64_t workspace_elements() const;

  void list_state(std::vector<StateTensor>& all) const;

 private:
  Mesh holders() const;
  void deal_out(int64_t& turn);
  int64_t owned_before(int64_t matrix) const;
  kernels::CompactTensor part_of_state(size_t state, Run run) const;
  Layout state_layout(const MatrixPlan::State& state, int64_t parameter) const;
  int64_t most_for_an_owner() const;
  int64_t most_in_parts() const;

  Parameters parameters_;
  const Cohort& cohort_;
  ParallelDims dims_;
  const MatrixRule& rule_;
  MatrixPlan plan_;
  MatrixView view_;
  bool is_exchanged_;
  ExchangeGroup exchange_;
  std::vector<int> owners_;    // Of each parameter, if it has one for good.
  int64_t round_ = INT32_MAX;  // Parameters in a round.
  std::vector<kernels::CompactTensor> states_;
  std::optional<UpdateCounts> counts_;
};

}  // namespace rhea
