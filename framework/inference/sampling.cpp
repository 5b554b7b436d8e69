#include "rhea/framework/inference/sampling.h"

#include <ATen/ATen.h>

#include <random>

#include "rhea/framework/nn/sampling_cache.h"
#include "rhea/framework/runtime/step_graph.h"
#include "rhea/kernels/attention/backend.h"

namespace rhea {
namespace {

void check_ids(Model& model, std::span<const int64_t> ids) {
  if (ids.empty() || std::ssize(ids) > model.context().max_length)
    throw InputError("the prompt has ", ids.size(), " tokens, and the model takes 1 to ", model.context().max_length);
  if (std::ranges::min(ids) < 0 || std::ranges::max(ids) >= model.head().vocab_size())
    throw InputError("the prompt has an id outside model.vocab_size ", model.head().vocab_size());
}

Tensor row_of_ids(std::span<const int64_t> ids, at::Device device) {
  return at::tensor(at::IntArrayRef(ids.data(), ids.size()), at::kLong).unsqueeze(0).to(device);
}

Tensor run_pass(Model& model, const Tensor& tokens, SamplingCache* cache) {
  const at::NoGradGuard no_grad;
  PassState sampling{.is_training = false, .cache = cache};
  const PassState::Scope running(sampling);
  return model.forward({.tokens = tokens, .cache = cache});
}

/// Prompts whose tokens lie on the device, and the cache of all but each one's last.
class Rows {
 public:
  Rows(Model& model, const std::vector<Shape>& prompts, int64_t most_tokens)
      : model_(model),
        cache_(std::ssize(prompts), most_tokens, model.context().device),
        tokens_(cache_.places().new_zeros({std::ssize(prompts), most_tokens})) {
    const kernels::PreferredAttention any_length(kernels::kFlashAttention);  // cuDNN would plan each new one.
    for (int64_t row = 0; const Shape& ids : prompts) {
      const Tensor own = tokens_.slice(0, row, row + 1).slice(1, 0, std::ssize(ids)).copy_(row_of_ids(ids, at::kCPU));
      cache_.places()[row].fill_(std::ssize(ids) - 1);
      if (ids.size() > 1) {
        cache_.start_prompt(row);
        run_pass(model, own.slice(1, 0, -1).contiguous(), &cache_);
      }
      ++row;
    }
  }

  /// The hidden states of each row's last token.
  Tensor step() {
    cache_.start_step();
    return run_pass(model_, tokens_, &cache_);
  }

  /// ids: [rows, 1]. A row that is full overwrites its last token, and its results mean nothing from then on.
  void append(const Tensor& ids) const {
    tokens_.scatter_(1, cache_.places().add_(1).clamp_max_(tokens_.size(1) - 1), ids);
  }

 private:
  Model& model_;
  SamplingCache cache_;
  Tensor tokens_;
};

/// One prompt and what has followed it.
struct Text {
  size_t number;
  Shape ids;
  std::mt19937_64 chance;
  int64_t left;
};

class Sampler {
 public:
  Sampler(Model& model, const SamplingOptions& options, int64_t limit, const EmitId& emit)
      : model_(model), options_(options), limit_(std::min(limit, model.head().vocab_size())), emit_(emit) {}

  /// Until each text has ended, or has outgrown the model.
  void take_together(const std::vector<Text*>& texts) const {
    const at::Device device = model_.context().device;
    std::vector<Shape> prompts;
    int64_t most_tokens = 0;
    for (const Text* text : texts)
      most_tokens =
          std::max(most_tokens, std::ssize(prompts.emplace_back(text->ids)) + std::min(text->left, longest()));
    Rows rows(model_, prompts, std::min(most_tokens, longest()));
    const Tensor on_host = at::zeros({std::ssize(texts), 1}, at::kDouble), uniforms = on_host.to(device);
    const Tensor drawn = at::empty_like(uniforms, at::kLong);
    Logger quiet;
    StepGraph step([&] { rows.append(drawn.copy_(draw(rows.step(), uniforms)).clamp_min(0)); }, Toggle::kAuto, device,
                   quiet);
    const auto goes_on = [&](const Text* text) { return fits(*text); };
    while (std::ranges::any_of(texts, goes_on)) {
      for (size_t i = 0; i < texts.size(); ++i)
        on_host.data_ptr<double>()[i] = fits(*texts[i]) ? uniform(*texts[i]) : 0;
      uniforms.copy_(on_host);
      step.run();
      const Tensor ids = drawn.cpu();
      for (size_t i = 0; i < texts.size(); ++i) {
        if (fits(*texts[i])) accept(*texts[i], ids.const_data_ptr<int64_t>()[i]);
      }
    }
  }

  /// Once the first ids drop out of sight, all others change their positions, so no cache can serve.
  void take_alone(Text& text) const {
    while (text.left > 0) {
      const Tensor last = hidden_states(model_, seen_part(text)).slice(0, -1);
      accept(text, draw(last, last.new_full({1, 1}, uniform(text), at::kDouble)).item<int64_t>());
    }
  }

  bool fits(const Text& text) const { return text.left > 0 && std::ssize(text.ids) <= longest(); }
  std::span<const int64_t> seen_part(const Text& text) const {
    return std::span(text.ids).last(std::min(std::ssize(text.ids), longest()));
  }

 private:
  int64_t longest() const { return model_.context().max_length; }
  static double uniform(Text& text) { return std::uniform_real_distribution<>()(text.chance); }

  /// For each row, the first id at which the probabilities add up to more than its uniform number. It is -1 if a logit
  /// is not finite.
  Tensor draw(const Tensor& hidden, const Tensor& uniforms) const {
    const Tensor logits = model_.head().logits(hidden).slice(1, 0, limit_);
    const Tensor is_broken = (logits * 0).sum(1, /*keepdim=*/true).isnan();
    if (options_.temperature == 0) return logits.argmax(1, /*keepdim=*/true).masked_fill(is_broken, -1);
    Tensor best = logits, ids;
    if (options_.top_k > 0 && options_.top_k < limit_) std::tie(best, ids) = logits.topk(options_.top_k);
    const Tensor sums =
        ((best - best.amax(1, /*keepdim=*/true)).to(at::kDouble) / options_.temperature).exp().cumsum(1);
    const Tensor place = at::searchsorted(sums, uniforms * sums.slice(1, -1), /*out_int32=*/false, /*right=*/true)
                             .clamp_max(sums.size(1) - 1);
    return (ids.defined() ? ids.gather(1, place) : place).masked_fill(is_broken, -1);
  }

  void accept(Text& text, int64_t id) const {
    if (id < 0) throw Error("the model's logits are not finite");
    emit_(text.number, text.ids.emplace_back(id));
    text.left = std::ranges::count(options_.stop, id) > 0 ? 0 : text.left - 1;
  }

  Model& model_;
  const SamplingOptions& options_;
  int64_t limit_;
  const EmitId& emit_;
};

}  // namespace

void SamplingOptions::describe(Schema& s) {
  s.field("max_new_tokens", max_new_tokens, "Tokens to generate").at_least(0);
  s.field("temperature", temperature, "Divides the logits; 0 takes the likeliest token").at_least(0);
  s.field("top_k", top_k, "Draw from this many of the likeliest tokens; 0 means all").at_least(0);
  s.field("stop", stop, "Ids with which sampling ends").at_least(0);
}

// cuDNN plans each new length, so on a GPU it sees only a few. The causal mask hides the padding.
Tensor hidden_states(Model& model, std::span<const int64_t> ids) {
  check_ids(model, ids);
  const Context& context = model.context();
  const int64_t count = std::ssize(ids);
  const int64_t length = context.device.is_cuda() ? std::min(round_up(count, 256), context.max_length) : count;
  return run_pass(model, at::constant_pad_nd(row_of_ids(ids, context.device), {0, length - count}), nullptr)
      .narrow(0, 0, count);
}

std::string try_cache(Model& model) {
  const int64_t count = std::min<int64_t>(8, model.context().max_length), start = (count + 2) / 3;
  Shape ids;
  for (int64_t i = 1; i <= count; ++i) ids.push_back(i * 37 % model.head().vocab_size());
  try {
    Rows rows(model, {Shape(ids.begin(), ids.begin() + start), {ids[0]}}, count);
    Tensors steps;
    for (int64_t next = start; next <= count; ++next) {
      steps.push_back(rows.step());
      if (next < count) rows.append(row_of_ids(Shape{ids[next], ids[next - start + 1]}, model.context().device).t());
    }
    const Tensor whole = hidden_states(model, ids).to(at::kFloat);
    const Tensor expected = at::stack({whole.slice(0, start - 1), whole.slice(0, 0, std::ssize(steps))}, 1);
    const double tolerance = model.context().dtype == at::kFloat ? 1e-4 : 2e-2;
    const Tensor found = at::stack(steps);
    if (found.sizes() == expected.sizes() && ((found - expected).norm() <= tolerance * expected.norm()).item<bool>())
      return "";
    return "it gives other results one token at a time";
  } catch (const std::exception& error) {
    return split(error.what(), '\n').at(0);
  }
}

void sample(Model& model, const std::vector<Shape>& prompts, const SamplingOptions& options, int64_t limit,
            bool uses_cache, const EmitId& emit) {
  constexpr size_t kMostRows = 64;
  const Sampler sampler(model, options, limit, emit);
  for (const Shape& ids : prompts)
    check_ids(model, std::span(ids).last(std::min<size_t>(ids.size(), model.context().max_length)));
  for (size_t first = 0; first < prompts.size(); first += kMostRows) {
    std::vector<Text> texts;
    for (size_t i = first; i < std::min(first + kMostRows, prompts.size()); ++i)
      texts.push_back({i, prompts[i], std::mt19937_64(model.context().seed + i), options.max_new_tokens});
    std::vector<Text*> cached;
    for (Text& text : texts) {
      if (uses_cache && sampler.fits(text)) cached.push_back(&text);
    }
    if (!cached.empty()) sampler.take_together(cached);
    for (Text& text : texts) sampler.take_alone(text);
  }
}

}  // namespace rhea
