// Checks a problem, and hands it to the fastest back end that can take it.
#include "rhea/kernels/attention/attention.h"

#include "rhea/kernels/attention/backend.h"
#include "rhea/kernels/common/op.h"
#include "rhea/kernels/common/slow_path.h"

namespace rhea::kernels {
namespace {

using Triple = std::tuple<Tensor, Tensor, Tensor>;

thread_local PreferredAttention* preferred_attention = nullptr;

void check_problem(const ArgCheck& check, const AttentionProblem& p) {
  check("q", p.q).floating().dims(4);
  check("k", p.k).like(p.q).dims(4).shape({p.q.size(0), p.keys(), p.k.size(2), p.q.size(3)});
  check("v", p.v).like(p.q).dims(4).shape({p.q.size(0), p.keys(), p.k.size(2), p.v.size(3)});
  check.that(p.q.numel() > 0 && p.v.numel() > 0, "q or v is empty");
  check.that(p.q.size(2) % p.k.size(2) == 0, p.k.size(2), " key heads do not divide ", p.q.size(2), " query heads");
  check.that(p.first_query >= 0 && p.first_query + p.queries() <= p.keys(), p.queries(), " queries from position ",
             p.first_query, " do not lie among ", p.keys(), " keys");
  const auto is_positive = [](double x) { return std::isnormal(static_cast<float>(x)) && x > 0; };
  check.that(is_positive(p.scale), "the scale is ", p.scale, "; expected a positive number");
  check.that(is_positive(p.softcap.value_or(1)), "the soft cap is ", p.softcap.value_or(1),
             "; expected a positive number");
  check.that(p.window.value_or(1) > 0, "the window is ", p.window.value_or(1), "; expected at least 1");
  check.that(p.starts.has_value() == p.ends.has_value(), "documents need their starts and their ends");
  if (p.starts && p.ends) {
    check("the documents' starts", *p.starts).beside(p.q).dtype(at::kInt).dims(2).contiguous();
    check("the documents' starts", *p.starts).shape({p.q.size(0), std::max(p.starts->size(1), p.keys())});
    check("the documents' ends", *p.ends).like(*p.starts).shape(p.starts->sizes()).contiguous();
  }
  if (p.mask) check("mask", *p.mask).like(p.q).shape({p.q.size(0), 1, p.queries(), p.queries()});
  check.that(!p.mask || p.queries() == p.keys(), "a mask needs as many queries as keys");
}

/// A copy, unless the back ends can read it as it lies.
Tensor readable(const Tensor& x) {
  const bool fits = x.stride(3) == 1 && (!x.is_cuda() || x.element_size() != 2 || is_aligned(x));
  return fits ? x : x.clone(at::MemoryFormat::Contiguous);
}

/// Brings a problem into the form that backend.h promises.
AttentionProblem normalised(AttentionProblem p) {
  constexpr int64_t kChannelMultiple = 8;
  if (p.window >= p.keys()) p.window.reset();
  if (is_16_bit_on_gpu(p))
    p = with_channels(p, round_up(p.q.size(3), kChannelMultiple), round_up(p.v.size(3), kChannelMultiple));
  for (Tensor* x : {&p.q, &p.k, &p.v}) *x = readable(*x);
  return p;
}

/// From the fastest to the slowest. The first two add up grad_q in no fixed order.
std::vector<const AttentionBackend*> candidates() {
  std::vector<const AttentionBackend*> order;
  if (preferred_attention != nullptr) order.push_back(&preferred_attention->backend);
  if (!at::globalContext().deterministicAlgorithms()) order.insert(order.end(), {&kHopperAttention, &kCudnnAttention});
  order.insert(order.end(),
               {&kFlashAttention, &kPackedAttention, &kEfficientAttention, &kCpuAttention, &kFormulaAttention});
  return order;
}

void report_if_slow(const AttentionProblem& p, const AttentionBackend& backend) {
  const bool is_deterministic = at::globalContext().deterministicAlgorithms();
  const bool is_second_best = &backend == &kPackedAttention || (&backend == &kFlashAttention && is_hopper(p.q));
  if (!p.q.is_cuda() || !(p.mask || &backend == &kFormulaAttention || (is_second_best && !is_deterministic))) return;
  std::string message = c10::str("attention on ", p.q.scalar_type(), " heads of ", p.q.size(3), " channels");
  for (const auto& [holds, words] :
       std::initializer_list<std::pair<bool, const char*>>{{p.starts.has_value(), "documents"},
                                                           {p.softcap.has_value(), "a soft cap"},
                                                           {p.wants_max_score, "the largest score"},
                                                           {p.mask.has_value(), "a dense mask"},
                                                           {is_deterministic, "deterministic algorithms"}}) {
    if (holds) message += c10::str(", with ", words);
  }
  SlowPathLog::report(
      c10::str(message, ", takes a slow path: ", backend.name, ". docs/attention.md lists the fast ones."));
}

template <class Attempt>
auto on_first_backend(const AttentionProblem& p, const Attempt& attempt) {
  for (const AttentionBackend* backend : candidates()) {
    const auto result = attempt(*backend);
    if (!result) continue;
    if (preferred_attention != nullptr && backend == &preferred_attention->backend) {
      ++preferred_attention->passes;
    } else {
      report_if_slow(p, *backend);
    }
    return *result;
  }
  throw std::logic_error("the plain formula takes every problem");
}

/// The log-sum-exp's gradient g adds p * g to the scores' gradient. So does a backward pass in which the values are 0,
/// and grad_out . out is -g.
AttentionBackend::Backward run_backward(const AttentionBackend& backend, AttentionProblem p,
                                        const AttentionUpstream& u) {
  AttentionBackend::Backward grads = backend.backward(p, u);
  if (!grads || !u.grad_log_sum_exp || backend.takes_grad_log_sum_exp) return grads;
  p.v = p.v.new_zeros(p.v.sizes());
  const Tensor grad_out = with_channels(u.grad_log_sum_exp->transpose(1, 2).unsqueeze(3).to(p.v.dtype()), p.v.size(3));
  const auto more = backend.backward(p, {at::full_like(u.out, -1), u.log_sum_exp, readable(grad_out)});
  if (!more) return std::nullopt;
  return AttentionGradients{grads->q + more->q, grads->k + more->k, grads->v};
}

// The dispatcher takes a problem field by field.
#define RHEA_PROBLEM_SCHEMA                                                                                        \
  "Tensor q, Tensor k, Tensor v, float scale, bool causal, int first_query, int? window, float? softcap, Tensor? " \
  "starts, Tensor? ends, Tensor? mask"

std::tuple<Tensor, Tensor, Tensor, Tensor> forward(const Tensor& q, const Tensor& k, const Tensor& v, double scale,
                                                   bool causal, int64_t first_query, std::optional<int64_t> window,
                                                   std::optional<double> softcap, const OptionalTensor& starts,
                                                   const OptionalTensor& ends, const OptionalTensor& mask,
                                                   bool wants_max_score, const OptionalTensor& range) {
  const AttentionProblem given{q,      k,       v,      scale, causal, first_query,
                               window, softcap, starts, ends,  mask,   wants_max_score};
  const ArgCheck check("attention");
  check_problem(check, given);
  AttentionProblem p = normalised(given);
  if (range) check("range", *range).beside(q).dtype(at::kFloat).shape({4}).contiguous();
  if (q.scalar_type() == at::kBFloat16 && p.v.size(3) == v.size(3)) p.out_range = range;
  const auto attempt = [&](const AttentionBackend& backend) { return backend.forward(p); };
  const auto [out, log_sum_exp, max_score, codes] =
      q.is_meta() ? blank_outputs(p) : cut_to(given, on_first_backend(p, attempt));
  return {out, log_sum_exp.contiguous(), max_score, codes};
}

Triple backward(const Tensor& q, const Tensor& k, const Tensor& v, double scale, bool causal, int64_t first_query,
                std::optional<int64_t> window, std::optional<double> softcap, const OptionalTensor& starts,
                const OptionalTensor& ends, const OptionalTensor& mask, const Tensor& out, const Tensor& log_sum_exp,
                const Tensor& grad_out, const OptionalTensor& grad_log_sum_exp) {
  const AttentionProblem given{q, k, v, scale, causal, first_query, window, softcap, starts, ends, mask};
  const ArgCheck check("attention_backward");
  check_problem(check, given);
  check("out", out).like(q).shape({q.size(0), q.size(1), q.size(2), v.size(3)});
  check("grad_out", grad_out).like(q).shape(out.sizes());
  check("log_sum_exp", log_sum_exp).beside(q).dtype(at::kFloat).shape({q.size(0), q.size(2), q.size(1)});
  if (grad_log_sum_exp) check("grad_log_sum_exp", *grad_log_sum_exp).like(log_sum_exp).shape(log_sum_exp.sizes());
  const AttentionProblem p = normalised(given);
  AttentionUpstream u = with_channels({out, log_sum_exp.contiguous(), grad_out}, p.v.size(3));
  for (Tensor* x : {&u.out, &u.grad_out}) *x = readable(x->contiguous());
  if (grad_log_sum_exp) u.grad_log_sum_exp = grad_log_sum_exp->contiguous();
  const auto attempt = [&](const AttentionBackend& backend) { return run_backward(backend, p, u); };
  const AttentionGradients grads = q.is_meta() ? blank_gradients(p) : cut_to(given, on_first_backend(p, attempt));
  return {grads.q, grads.k, grads.v};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(rhea, library) {
  define<forward>(library, "attention(" RHEA_PROBLEM_SCHEMA
                           ", bool wants_max_score, Tensor(a!)? range=None) -> (Tensor, Tensor, Tensor, Tensor)");
  define<backward>(library, "attention_backward(" RHEA_PROBLEM_SCHEMA
                            ", Tensor out, Tensor log_sum_exp, Tensor grad_out, Tensor? grad_log_sum_exp) -> "
                            "(Tensor, Tensor, Tensor)");
}

PreferredAttention::PreferredAttention(const AttentionBackend& backend)
    : backend(backend), outer_(std::exchange(preferred_attention, this)) {}

PreferredAttention::~PreferredAttention() { preferred_attention = outer_; }

AttentionOutputs attention_forward(const AttentionProblem& p) {
  const auto [out, log_sum_exp, max_score, codes] =
      call<forward>("rhea::attention", p.q, p.k, p.v, p.scale, p.causal, p.first_query, p.window, p.softcap, p.starts,
                    p.ends, p.mask, p.wants_max_score, p.out_range);
  return {out, log_sum_exp, max_score, codes};
}

AttentionGradients attention_backward(const AttentionProblem& p, const AttentionUpstream& u) {
  const auto [q, k, v] =
      call<backward>("rhea::attention_backward", p.q, p.k, p.v, p.scale, p.causal, p.first_query, p.window, p.softcap,
                     p.starts, p.ends, p.mask, u.out, u.log_sum_exp, u.grad_out, u.grad_log_sum_exp);
  return {q, k, v};
}

}  // namespace rhea::kernels
