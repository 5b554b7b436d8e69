// Forward and backward of one sparse layer with its routing.
#include <ATen/ATen.h>

#include "benchmarks.h"
#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/framework/runtime/autograd.h"

namespace rhea {

void time_experts() {
  constexpr int64_t kTokens = 16'384;
  for (const auto& [name, dim, experts, top_k, hidden] :
       {std::tuple{"745m", 1024, 32, 4, 512}, std::tuple{"30b-a3b", 2048, 128, 8, 768}}) {
    const Context context{.device = kGpu, .dtype = at::kBFloat16, .layers = {.matrix_gradient_dtype = at::kBFloat16}};
    const MixtureOptions options{.router = {.num_experts = experts, .top_k = top_k}, .moe_inter_dim = hidden};
    MixtureOfExperts layer({&context, "moe"}, dim, options, Init::normal(0.02), Init::normal(0.02));
    const Tensor x = at::randn({kTokens, dim}, context.options());
    const Tensor grad = at::randn_like(x);
    report(name, [&] {
      for (Weight* weight : layer.weights()) weight->forget_gradient();
      backpropagate({layer(x.detach().requires_grad_(), {})}, {grad});
    });
  }
}

}  // namespace rhea
