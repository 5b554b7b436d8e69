#pragma once

#include "rhea/framework/nn/matmul/expert_matmuls.h"
#include "rhea/framework/nn/router.h"

namespace rhea {

/// The gated experts that this rank holds. `w13` is [2 * experts, hidden, dim], each expert's gate matrix before its
/// up matrix, so that one grouped product serves both while optimizers still see them apart.
class Experts : public Module {
 public:
  Experts(const Scope& scope, int64_t count, int64_t dim, int64_t hidden, Init input_init, Init output_init,
          Nonlinearity activation = Nonlinearity::kSilu, bool bias = false);

  /// With weights of any names. `down` is [experts, dim, hidden], and `gate_up` has the elements of `w13`.
  Experts(const Scope& scope, const ParameterSpec& gate_up, const ParameterSpec& down, Nonlinearity activation);

  /// The weighted sum of each token's experts, leaving out those of other ranks. Ids are global.
  Tensor operator()(const Tensor& x, const Choices& choices) { return (*this)(x, choices, {choices.ids.numel()}); }

  /// Under expert parallelism, a rank usually gets far fewer choices than it could. So it takes them in rounds of one
  /// size. The first keeps its activations. The others run only if a choice is left for them, and are recomputed.
  struct Rounds {
    int64_t choices;  ///< In each.
    int64_t count = 1;
  };

  /// The weights' gradients go to `deferred`, if it is set and no schedule defers them anyway.
  Tensor operator()(const Tensor& x, const Choices& choices, Rounds rounds,
                    std::shared_ptr<DeferredGradients> deferred = {});

  /// int64 scalar: how many of the choices are for this rank's experts.
  Tensor load_of(const Choices& choices) const;

  int64_t local_count() const { return local_count_; }
  Weight& gate_up() const { return gate_up_; }
  Weight& down() const { return down_; }

 private:
  struct Rows;

  /// The functions below take `x` and `grad_y` in its form.
  const ExpertMatmuls& matmuls() const { return matmuls_->for_pass(); }

  Rows fill_rows(const Tensor& x, const Choices& choices, int64_t first, int64_t count) const;
  Tensor output_of(Rows& rows) const;
  Tensors gradients_of(const Rows& rows, const Tensor& grad_y);
  Tensors gradients_in_rounds(const Rows& first, const Tensor& x, const Choices& choices, Rounds rounds,
                              const Tensor& grad_y);
  void for_later_rounds(const Choices& choices, Rounds rounds, const std::function<void(int64_t first)>& work) const;
  kernels::Routing routing_of(const Rows& rows) const;
  Tensor with_down_biases(const Tensor& y, const Choices& choices);
  int64_t first_expert() const { return context().dims.ep.rank() * local_count_; }

  int64_t local_count_;
  Nonlinearity activation_;
  Weight &gate_up_, &down_;
  Weight *gate_up_bias_ = nullptr, *down_bias_ = nullptr;
  std::unique_ptr<ExpertMatmuls> matmuls_;
};

}  // namespace rhea
