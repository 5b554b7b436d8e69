// cuDNN, through cudnn-frontend. It takes no documents here: its ragged batches cost time for every document that a
// captured step has room for, and a step needs room for one for each token.
#include "rhea/kernels/attention/backend.h"
#include "rhea/kernels/common/op.h"

#if RHEA_WITH_CUDNN
#include <ATen/cudnn/Handle.h>
#include <cudnn_frontend.h>

#include <bit>

namespace rhea::kernels {
namespace {

namespace fe = cudnn_frontend;

using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

/// The tensors of a call, by their ids in its graph.
enum Id : uint8_t { kQ, kK, kV, kMask, kOut, kLogSumExp, kMax, kGradOut, kGradQ, kGradK, kGradV, kIds };
using Arguments = std::array<Tensor, kIds>;

/// cuDNN's axes are [batch, heads, tokens, channels].
Tensor heads_first(const Tensor& x) { return x.dim() == 4 ? x.transpose(1, 2) : x.unsqueeze(3); }

fe::DataType_t data_type_of(const Tensor& x) {
  if (x.scalar_type() == at::kFloat) return fe::DataType_t::FLOAT;
  return x.scalar_type() == at::kHalf ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16;
}

class CudnnGraph {
 public:
  CudnnGraph(const AttentionProblem& p, const Arguments& arguments) {
    graph_.set_io_data_type(data_type_of(p.q))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    arguments[kGradOut].defined() ? add_backward(p, arguments) : add_forward(p, arguments);
    is_supported_ = graph_.build(at::native::getCudnnHandle(), {fe::HeurMode_t::A}).is_good();
  }

  /// Returns false if cuDNN has no kernel for it.
  bool run(const Arguments& arguments) const {
    if (!is_supported_) return false;
    std::unordered_map<int64_t, void*> addresses;
    for (int id = 0; id < kIds; ++id) {
      if (arguments[id].defined()) addresses[id + 1] = address(arguments[id]);
    }
    const Tensor workspace = arguments[kQ].new_empty({graph_.get_workspace_size()}, at::kByte);
    auto status = graph_.execute(at::native::getCudnnHandle(), addresses, address(workspace));
    TORCH_CHECK(status.is_good(), "cuDNN's attention failed: ", status.get_message());
    return true;
  }

 private:
  static Node describe(Node node, const Arguments& arguments, Id id) {
    const Tensor& x = arguments[id];
    node->set_uid(id + 1).set_dim(x.sizes().vec()).set_stride(x.strides().vec()).set_data_type(data_type_of(x));
    return node;
  }
  Node input(const Arguments& arguments, Id id) { return describe(graph_.tensor({}), arguments, id); }
  static Node output(const Node& node, const Arguments& arguments, Id id) {
    node->set_output(true);
    return describe(node, arguments, id);
  }

  template <class Attributes>
  Attributes attributes_of(const AttentionProblem& p, const Arguments& arguments) {
    Attributes attributes;
    attributes.set_attn_scale(static_cast<float>(p.scale));
    if (p.causal) attributes.set_diagonal_band_right_bound(0);
    if (p.causal && p.first_query > 0) attributes.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    if (p.window) attributes.set_diagonal_band_left_bound(static_cast<int>(*p.window));
    if (p.mask) attributes.set_bias(input(arguments, kMask));
    return attributes;
  }

  /// Beside the largest scores, cuDNN gives the sum of exp(score - largest) in place of the log-sum-exp.
  void add_forward(const AttentionProblem& p, const Arguments& a) {
    auto attributes = attributes_of<fe::graph::SDPA_attributes>(p, a);
    attributes.set_generate_stats(!p.wants_max_score);
    if (p.wants_max_score) {
      attributes.set_logit_max(output(graph_.tensor({}), a, kMax));
      attributes.set_score_sum_exp(output(graph_.tensor({}), a, kLogSumExp));
    }
    const auto [out, log_sum_exp] = graph_.sdpa(input(a, kQ), input(a, kK), input(a, kV), attributes);
    output(out, a, kOut);
    if (!p.wants_max_score) output(log_sum_exp, a, kLogSumExp);
  }

  void add_backward(const AttentionProblem& p, const Arguments& a) {
    const auto [q, k, v] =
        graph_.sdpa_backward(input(a, kQ), input(a, kK), input(a, kV), input(a, kOut), input(a, kGradOut),
                             input(a, kLogSumExp), attributes_of<fe::graph::SDPA_backward_attributes>(p, a));
    output(q, a, kGradQ);
    output(k, a, kGradK);
    output(v, a, kGradV);
  }

  fe::graph::Graph graph_;
  bool is_supported_ = false;
};

/// Building a graph compiles a kernel, so a thread keeps one for each kind of call.
bool run_cudnn(const AttentionProblem& p, Arguments arguments) {
  arguments[kQ] = p.q;
  arguments[kK] = p.k;
  arguments[kV] = p.v;
  for (Tensor& x : arguments) x = x.defined() ? heads_first(x) : x;
  arguments[kMask] = p.mask.value_or(Tensor());
  Shape kind{p.q.device().index(), static_cast<int64_t>(p.q.scalar_type()), std::bit_cast<int64_t>(p.scale),
             p.causal ? p.first_query : -1, p.window.value_or(0)};
  for (const Tensor& x : arguments) {
    for (int axis = 0; axis < 4; ++axis)
      kind.insert(kind.end(), {x.defined() ? x.size(axis) : 0, x.defined() ? x.stride(axis) : 0});
  }
  const c10::DeviceGuard guard(p.q.device());
  thread_local std::map<Shape, CudnnGraph> graphs;
  return graphs.try_emplace(kind, p, arguments).first->second.run(arguments);
}

bool cudnn_fits(const AttentionProblem& p) {
  // With a mask, cuDNN scores the unused half of a last tile of 128 keys as 0. If a row's own scores are all far below
  // that, its gradient is NaN (https://github.com/pytorch/pytorch/issues/196678).
  constexpr int64_t kMaskRows = 128;
  if (p.mask && (p.window || p.keys() % kMaskRows != 0 || !is_aligned(*p.mask) || p.mask->stride(3) != 1)) return false;
  return is_16_bit_on_gpu(p) && p.queries() > 1 && !p.starts && !p.softcap && (p.causal || !p.window) &&
         ends_together(p);
}

AttentionBackend::Forward cudnn_forward(const AttentionProblem& p) {
  if (!cudnn_fits(p)) return std::nullopt;
  AttentionOutputs outputs = blank_outputs(p);
  Arguments arguments;
  arguments[kOut] = outputs.out;
  arguments[kLogSumExp] = outputs.log_sum_exp;
  arguments[kMax] = outputs.max_score;
  if (!run_cudnn(p, arguments)) return std::nullopt;
  if (p.wants_max_score) outputs.log_sum_exp.log_().add_(outputs.max_score);
  return outputs;
}

AttentionBackend::Backward cudnn_backward(const AttentionProblem& p, const AttentionUpstream& u) {
  if (!cudnn_fits(p)) return std::nullopt;
  const AttentionGradients grads = blank_gradients(p);
  Arguments arguments;
  arguments[kOut] = u.out;
  arguments[kLogSumExp] = u.log_sum_exp;
  arguments[kGradOut] = u.grad_out;
  arguments[kGradQ] = grads.q;
  arguments[kGradK] = grads.k;
  arguments[kGradV] = grads.v;
  return run_cudnn(p, arguments) ? AttentionBackend::Backward(grads) : std::nullopt;
}

}  // namespace

const AttentionBackend kCudnnAttention{"cuDNN", cudnn_forward, cudnn_backward};

}  // namespace rhea::kernels
#else
const rhea::kernels::AttentionBackend rhea::kernels::kCudnnAttention{
    "cuDNN", [](const AttentionProblem&) { return AttentionBackend::Forward(); },
    [](const AttentionProblem&, const AttentionUpstream&) { return AttentionBackend::Backward(); }};
#endif
