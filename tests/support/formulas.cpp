#include "support/formulas.h"

#include <numbers>

namespace rhea::test::formula {

Tensor leaf(const Tensor& tensor) { return tensor.detach().to(at::kCPU, at::kDouble).clone().requires_grad_(); }

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  return x / (x.pow(2).mean(-1, true) + eps).sqrt() * weight;
}

Tensor gated(const Tensor& gate_up, Nonlinearity f) {
  const Tensors halves = gate_up.chunk(2, 1);
  return (f == Nonlinearity::kSilu ? at::silu(halves[0]) : at::gelu(halves[0], "tanh")) * halves[1];
}

Tensor rope_angles(int64_t length, int64_t size, const RopeOptions& options) {
  const auto& [factor, low, high, original] = options.scaling;
  std::vector<double> frequencies;
  for (int64_t i = 0; i < size; i += 2) {
    double frequency = std::pow(options.theta, -static_cast<double>(i) / static_cast<double>(size));
    const double wavelength = 2 * std::numbers::pi / frequency;
    const auto context = static_cast<double>(original);
    if (wavelength > context / low) {
      frequency /= factor;
    } else if (wavelength > context / high) {
      const double smooth = (context / wavelength - low) / (high - low);
      frequency = (1 - smooth) * frequency / factor + smooth * frequency;
    }
    frequencies.push_back(frequency);
  }
  return at::arange(length, at::kDouble).unsqueeze(1) * at::tensor(frequencies, at::kDouble);
}

Tensor rotate(const Tensor& x, const Tensor& angles) {
  const Tensors halves = x.chunk(2, -1);
  const Tensor turned = at::complex(halves[0], halves[1]) * at::polar(at::ones_like(angles), angles).unsqueeze(1);
  return at::cat({at::real(turned), at::imag(turned)}, -1);
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, int64_t window) {
  const int64_t group = q.size(2) / k.size(2);
  const Tensor scores = at::einsum("bihd,bjhd->bhij", {q, k.repeat_interleave(group, 2)}) / std::sqrt(q.size(3));
  const Tensor never = at::full({q.size(1), q.size(1)}, -INFINITY, q.options());
  const Tensor mask = never.triu(1) + never.tril(-window);
  return at::einsum("bhij,bjhd->bihd", {(scores + mask).softmax(-1), v.repeat_interleave(group, 2)});
}

Named enlarge_weights(const TestRun& run) {
  for (const Parameter* parameter : run.trainer->model().parameters()) {
    const Tensor noise = at::randn(parameter->master.global_shape());
    parameter->master.assign(
        (noise.dim() == 1 ? 1 + 0.3 * noise : 0.15 * noise).to(parameter->compute.local().dtype()));
    parameter->refresh();
  }
  Named weights = run.weights();
  for (auto& entry : weights) entry.second = leaf(entry.second);
  return weights;
}

Tensor llama_loss(const Named& weights, const llama::Options& o, const Tensor& tokens, const Tensor& labels,
                  const FeedForward& other) {
  const int64_t head_size = o.head_dim.value_or(o.dim / o.n_heads);
  const Tensor angles = rope_angles(tokens.size(1), head_size, o.rope);
  Tensor x = at::embedding(weights.at("tok_embeddings.weight"), tokens);
  for (int64_t layer = 0; layer < o.n_layers; ++layer) {
    const auto w = [&](const std::string& name) { return weights.at(str("layers.", layer, ".", name)); };
    const Tensor normed = rms_norm(x, w("attention_norm.weight"), o.norm_eps);
    const auto heads = [&](const std::string& name) {
      Tensor y = at::linear(normed, w("attention.w" + name + ".weight"));
      if (o.qkv_bias) y = y + w("attention.w" + name + ".bias");
      y = y.unflatten(-1, {-1, head_size});
      if (name == "v") return y;
      return rotate(o.qk_norm ? rms_norm(y, w("attention." + name + "_norm.weight"), o.norm_eps) : y, angles);
    };
    const bool is_full = std::ranges::count(o.full_attention_layers, layer) > 0;
    const int64_t window = is_full ? INT32_MAX : o.sliding_window.value_or(INT32_MAX);
    x = x + at::linear(attention(heads("q"), heads("k"), heads("v"), window).flatten(2), w("attention.wo.weight"));
    const Tensor h = rms_norm(x, w("ffn_norm.weight"), o.norm_eps);
    if (const Tensor y = other ? other(layer, h) : Tensor(); y.defined()) {
      x = x + y;
      continue;
    }
    const Tensor gate = at::linear(h, w("feed_forward.w1.weight"));
    x = x + at::linear(gate * gate.sigmoid() * at::linear(h, w("feed_forward.w3.weight")), w("feed_forward.w2.weight"));
  }
  const Tensor head = weights.at(o.tie_embeddings ? "tok_embeddings.weight" : "output.weight");
  return at::cross_entropy_loss(at::linear(rms_norm(x, weights.at("norm.weight"), o.norm_eps), head).flatten(0, 1),
                                labels.flatten());
}

}  // namespace rhea::test::formula
