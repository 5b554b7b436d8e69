#include "rhea/kernels/delta_rule/delta_rule.h"

#include "rhea/kernels/common/op.h"
#include "rhea/kernels/common/slow_path.h"
#include "rhea/kernels/delta_rule/chunked.h"
#include "rhea/kernels/delta_rule/launch.h"

namespace rhea::kernels {
namespace {

static_assert(kLargestFusedKeys == kDeltaKeys);

thread_local int avoids_hopper = 0;

void check_delta_rule(const ArgCheck& check, const DeltaRuleInputs& x, const OptionalTensor& starts) {
  check("q", x.q).floating().dims(4);
  check("k", x.k).like(x.q).shape(x.q.sizes());
  check("v", x.v).like(x.q).dims(4).shape({x.q.size(0), x.q.size(1), x.v.size(2), x.v.size(3)});
  const bool has_groups = x.q.size(2) > 0 ? x.v.size(2) % x.q.size(2) == 0 : x.v.size(2) == 0;
  check.that(has_groups && x.q.size(3) > 0, x.v.size(2), " value heads cannot share ", x.q.size(2), " key heads of ",
             x.q.size(3), " channels");
  check("g", x.g).beside(x.q).dtype(at::kFloat).shape(x.v.sizes().slice(0, 3));
  check("beta", x.beta).like(x.g).shape(x.g.sizes());
  if (starts) check("starts", *starts).beside(x.q).dtype(at::kInt).shape(x.q.sizes().slice(0, 2)).contiguous();
}

bool takes_fused_kernels(const DeltaRuleInputs& x) {
  const bool fits = x.q.element_size() == 2 && x.q.size(3) <= kDeltaKeys;
  if (x.q.is_cuda() && !fits) {
    SlowPathLog::report(c10::str("the gated delta rule on ", x.q.scalar_type(), " keys of ", x.q.size(3),
                                 " channels takes a slow path. Its kernels need 16 bits, and at most ", kDeltaKeys,
                                 "."));
  }
  return fits && !x.q.is_cpu();
}

/// The inputs as the kernels take them, and the launchers' arguments.
class FusedDeltaRule {
 public:
  FusedDeltaRule(const DeltaRuleInputs& x, const DeltaRuleForm& form)
      : given_(x),
        x_{readable(x.q), readable(x.k), readable(x.v), x.g.contiguous(), x.beta.contiguous()},
        out_(x_.v.new_empty(x_.v.sizes())) {
    const int64_t chunks = ceil_div(x.v.size(1), kDeltaChunk), slices = ceil_div(x.v.size(3), kDeltaSlice);
    const int64_t segment_chunks = delta_segment_chunks(x.v.size(0) * x.v.size(2) * slices, chunks);
    args_ = {.q = view_of(x_.q),
             .k = view_of(x_.k),
             .v = view_of(x_.v),
             .out = view_of(out_),
             .g = address<float>(x_.g),
             .beta = address<float>(x_.beta),
             .starts = address<int32_t>(form.starts),
             .scale = static_cast<float>(1 / std::sqrt(x.q.size(3))),
             .normalizes = form.normalizes,
             .chunks = static_cast<int>(chunks),
             .slices = static_cast<int>(slices),
             .segments = static_cast<int>(ceil_div(chunks, segment_chunks)),
             .segment_chunks = static_cast<int>(segment_chunks)};
  }

  DeltaRuleOutputs forward(const OptionalTensor& state) {
    const Tensor kept = bytes(solved_bytes() + summary_bytes());
    const Tensor first = state ? padded(padded(*state).mT()).mT().contiguous() : Tensor();
    const Tensor last = state ? at::empty_like(first) : Tensor();
    point_into(kept);
    args_.first_state = address<float>(first);
    args_.last_state = address<float>(last);
    if (is_on_hopper()) {
      RHEA_LAUNCH_ON_HOPPER(out_, launch_delta_rule_on_hopper, args_);
    } else if (out_.is_cuda()) {
      RHEA_LAUNCH(out_, launch_delta_rule, args_);
    }
    if (state) state->copy_(last.slice(2, 0, state->size(2)).slice(3, 0, state->size(3)));
    return {as_given(out_, given_.v).contiguous(), kept};
  }

  DeltaRuleGradients backward(const Tensor& kept, const Tensor& grad) {
    ArgCheck("gated_delta_rule_backward")("kept", kept).beside(grad).shape({solved_bytes() + summary_bytes()});
    point_into(kept);
    const Tensor grad_out = readable(grad);
    const int64_t key_heads = x_.k.size(2), channels = 2 * key_heads * x_.k.size(3) + x_.v.size(2) * x_.v.size(3);
    DeltaRuleGradients grads{out_.new_empty({out_.size(0), out_.size(1), channels}), at::empty_like(x_.g),
                             at::empty_like(x_.g)};
    const Tensors heads = split_qkv(grads.qkv, key_heads, x_.k.size(3), x_.v.size(3));
    const int64_t state_bytes = all_heads() * args_.chunks * args_.slices * int64_t{sizeof(DeltaState)};
    const Tensors scratch{bytes(state_bytes), bytes(state_bytes), bytes(summary_bytes())};
    const DeltaRuleBackwardArgs args{.forward = args_,
                                     .grad_out = view_of(grad_out),
                                     .grad_q = view_of(heads[0]),
                                     .grad_k = view_of(heads[1]),
                                     .grad_v = view_of(heads[2]),
                                     .grad_g = address<float>(grads.g),
                                     .grad_beta = address<float>(grads.beta),
                                     .states = address<DeltaState>(scratch[0]),
                                     .grad_states = address<DeltaState>(scratch[1]),
                                     .grad_summaries = address<DeltaState>(scratch[2])};
    if (is_on_hopper()) {
      RHEA_LAUNCH_ON_HOPPER(out_, launch_delta_rule_backward_on_hopper, args);
    } else if (out_.is_cuda()) {
      RHEA_LAUNCH(out_, launch_delta_rule_backward, args);
    }
    const bool is_padded = x_.k.size(3) != given_.k.size(3) || x_.v.size(3) != given_.v.size(3);
    grads.qkv = is_padded
                    ? joined({as_given(heads[0], given_.q), as_given(heads[1], given_.k), as_given(heads[2], given_.v)})
                    : grads.qkv.to(grad.dtype());
    return grads;
  }

  static Tensor joined(const Tensors& heads) {
    return at::cat({heads[0].flatten(2), heads[1].flatten(2), heads[2].flatten(2)}, 2);
  }

 private:
  /// Channels of zeros change no result, and make a head a whole number of 16 bytes.
  static Tensor padded(const Tensor& x) {
    constexpr int64_t kMultiple = 8;
    return x.size(3) % kMultiple == 0 ? x : at::constant_pad_nd(x, {0, kMultiple - x.size(3) % kMultiple});
  }
  static Tensor readable(const Tensor& x) {
    const Tensor heads = padded(x.to(at::kBFloat16));
    return heads.stride(3) == 1 && is_aligned(heads) ? heads : heads.clone(at::MemoryFormat::Contiguous);
  }
  static Tensor as_given(const Tensor& heads, const Tensor& like) {
    return heads.narrow(3, 0, like.size(3)).to(like.dtype());
  }

  bool is_on_hopper() const { return has_hopper_kernels(out_) && avoids_hopper == 0; }
  Tensor bytes(int64_t count) const { return out_.new_empty({count}, at::kByte); }
  int64_t all_heads() const { return out_.size(0) * out_.size(2); }
  int64_t solved_bytes() const { return all_heads() * args_.chunks * int64_t{sizeof(DeltaChunk)}; }
  int64_t summary_bytes() const {
    return all_heads() * (args_.segments - 1) * (args_.slices + kDeltaKeySlices) * int64_t{sizeof(DeltaState)};
  }
  void point_into(const Tensor& kept) {
    args_.solved = address<DeltaChunk>(kept);
    args_.summaries = address<DeltaState>(kept.slice(0, solved_bytes()));
  }

  DeltaRuleInputs given_, x_;
  Tensor out_;
  DeltaRuleArgs args_;
};

std::tuple<Tensor, Tensor> delta_forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                         const Tensor& beta, const OptionalTensor& starts, bool normalizes,
                                         const OptionalTensor& state) {
  const DeltaRuleInputs x{q, k, v, g, beta};
  const ArgCheck check("gated_delta_rule");
  check_delta_rule(check, x, starts);
  if (state) check("state", *state).like(g).shape({v.size(0), v.size(2), k.size(3), v.size(3)});
  check.that(!state || !starts, "a state does not go with documents");
  if (v.numel() > 0 && takes_fused_kernels(x)) {
    const auto [out, kept] = FusedDeltaRule(x, {starts, normalizes}).forward(state);
    return {out, kept};
  }
  const bool is_blank = v.is_meta() || v.numel() == 0;
  return {is_blank ? v.new_empty(v.sizes()) : delta_rule_in_chunks(x, {starts, normalizes}, state),
          v.new_empty({0}, at::kByte)};
}

std::tuple<Tensor, Tensor, Tensor> delta_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                                  const Tensor& beta, const OptionalTensor& starts, bool normalizes,
                                                  const Tensor& kept, const Tensor& grad) {
  const DeltaRuleInputs x{q, k, v, g, beta};
  const ArgCheck check("gated_delta_rule_backward");
  check_delta_rule(check, x, starts);
  check("grad", grad).like(v).shape(v.sizes());
  if (v.numel() > 0 && takes_fused_kernels(x)) {
    const DeltaRuleGradients grads = FusedDeltaRule(x, {starts, normalizes}).backward(kept, grad);
    return {grads.qkv, grads.g, grads.beta};
  }
  const auto zeros = [](const Tensor& like) { return like.new_zeros(like.sizes()); };
  const DeltaRuleInputs grads = v.is_meta() || v.numel() == 0
                                    ? DeltaRuleInputs{zeros(q), zeros(k), zeros(v), zeros(g), zeros(beta)}
                                    : delta_rule_backward_in_chunks(x, {starts, normalizes}, grad);
  return {FusedDeltaRule::joined({grads.q, grads.k, grads.v}), grads.g, grads.beta};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<delta_forward>(library,
                        "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? starts, "
                        "bool normalizes, Tensor(a!)? state=None) -> (Tensor, Tensor)");
  define<delta_backward>(library,
                         "gated_delta_rule_backward(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? "
                         "starts, bool normalizes, Tensor kept, Tensor grad) -> (Tensor, Tensor, Tensor)");
}

WithoutHopperDeltaRule::WithoutHopperDeltaRule() { ++avoids_hopper; }
WithoutHopperDeltaRule::~WithoutHopperDeltaRule() { --avoids_hopper; }

Tensors split_qkv(const Tensor& qkv, int64_t key_heads, int64_t key_size, int64_t value_size) {
  const int64_t keys = key_heads * key_size, value_heads = (qkv.size(2) - 2 * keys) / value_size;
  return {qkv.narrow(2, 0, keys).unflatten(2, {key_heads, key_size}),
          qkv.narrow(2, keys, keys).unflatten(2, {key_heads, key_size}),
          qkv.slice(2, 2 * keys).unflatten(2, {value_heads, value_size})};
}

DeltaRuleOutputs gated_delta_rule(const DeltaRuleInputs& x, const DeltaRuleForm& form, const OptionalTensor& state) {
  const auto [out, kept] =
      call<delta_forward>("rhea::gated_delta_rule", x.q, x.k, x.v, x.g, x.beta, form.starts, form.normalizes, state);
  return {out, kept};
}

DeltaRuleGradients gated_delta_rule_backward(const DeltaRuleInputs& x, const DeltaRuleForm& form, const Tensor& kept,
                                             const Tensor& grad) {
  const auto [qkv, g, beta] = call<delta_backward>("rhea::gated_delta_rule_backward", x.q, x.k, x.v, x.g, x.beta,
                                                   form.starts, form.normalizes, kept, grad);
  return {qkv, g, beta};
}

}  // namespace rhea::kernels
