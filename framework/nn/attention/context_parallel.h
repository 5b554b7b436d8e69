// Attention over sequences that several ranks share, without autograd. The problem's q, k and v are those of
// own_tokens(), and so are the results.
#pragma once

#include "rhea/framework/distributed/mesh.h"
#include "rhea/kernels/attention/attention.h"

namespace rhea {

kernels::AttentionOutputs shared_attention_forward(const kernels::AttentionProblem& own, const Mesh& cp);
kernels::AttentionGradients shared_attention_backward(const kernels::AttentionProblem& own,
                                                      const kernels::AttentionUpstream& upstream, const Mesh& cp);

}  // namespace rhea
