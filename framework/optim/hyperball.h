#pragma once

#include "rhea/framework/optim/updater.h"

namespace rhea {

/// Hyperball: each matrix P stays at its first norm, the radius R. For any rule's direction U,
///   P' = P - lr R U / |U|        P <- R P' / |P'|
/// The norms are Frobenius norms of one whole logical matrix, so q, k, v and each expert have their own.
class Hyperball {
 public:
  /// Takes the cohorts that are on the ball.
  Hyperball(Cohorts& cohorts, Mesh world);

  /// Takes the radii from the weights. Throws InputError if one is zero.
  void start() const;

  /// Around the rule's step, which leaves -lr U in the cohorts' `updates`.
  void before_rule() const;
  void after_rule(const Tensor& control) const;

  void list_state(std::vector<StateTensor>& all) const;

 private:
  struct Member {
    Cohort* cohort;
    Parameter* parameter;
    int64_t first, count;              // Of its matrices, among all of the job's.
    int64_t first_local, local_count;  // Likewise, among those in which this rank has a part.

    Tensor matrices(const Tensor& shard) const { return shard.view({local_count, shard.numel() / local_count}); }
    Tensor own(const Tensor& locals) const { return locals.narrow(0, first_local, local_count).unsqueeze(1); }
  };

  /// The norms of all the job's matrices, from a tensor for each member.
  Tensor norms(const std::function<Tensor(const Member&)>& shard_of) const;

  Mesh world_;
  std::vector<Member> members_;
  Tensor radii_;                     // For all of the job's matrices.
  Tensor numbers_, shares_, rates_;  // For each local one: which that is, 1 / its copies, and its cohort's lr.
};

}  // namespace rhea
