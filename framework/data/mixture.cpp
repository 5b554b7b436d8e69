#include "rhea/framework/data/mixture.h"

#include <algorithm>
#include <numeric>

#include "rhea/framework/base/error.h"
#include "rhea/framework/data/turns.h"

namespace rhea {
namespace {

std::vector<double> weights_of(const std::vector<Ingredient>& ingredients) {
  std::vector<double> weights(ingredients.size());
  std::ranges::transform(ingredients, weights.begin(), &Ingredient::weight);
  return weights;
}

class Mixture final : public DataSource {
 public:
  explicit Mixture(std::vector<Ingredient> ingredients)
      : parts_(std::move(ingredients)), turns_(Turns::even(weights_of(parts_))) {}

  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    const auto [entry, number] = turns_.of(sample);
    parts_[entry].source->read(number, tokens, labels);
  }

  Origin origin_of(int64_t sample) const override {
    const auto [entry, number] = turns_.of(sample);
    return parts_[entry].source->origin_of(number);
  }

  std::string summary() const override {
    const std::vector<double> weights = weights_of(parts_);
    const double total = std::accumulate(weights.rbegin(), weights.rend(), 0.0);
    Strings parts;
    for (const Ingredient& part : parts_)
      parts.push_back(str(100 * part.weight / total, "% from ", part.source->summary()));
    return join(parts);
  }

  Strings restarts(int64_t first, int64_t end) const override {
    const std::vector<int64_t> firsts = turns_.counts(first);
    const std::vector<int64_t> ends = turns_.counts(end);
    Strings names;
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (!parts_[i].source->restarts(firsts[i], ends[i]).empty()) names.push_back(parts_[i].name);
    }
    return names;
  }

  std::vector<DataBookmark> bookmarks(int64_t sample) const override {
    const std::vector<int64_t> counts = turns_.counts(sample);
    std::vector<DataBookmark> all;
    for (size_t i = 0; i < parts_.size(); ++i)
      std::ranges::move(parts_[i].source->bookmarks(counts[i]), std::back_inserter(all));
    return all;
  }

  void seek(int64_t sample, std::span<const DataBookmark> bookmarks) override {
    const std::vector<int64_t> counts = turns_.counts(sample);
    for (size_t i = 0; i < parts_.size(); ++i) {
      const size_t own = parts_[i].source->bookmarks(0).size();
      parts_[i].source->seek(counts[i], bookmarks.first(own));
      bookmarks = bookmarks.subspan(own);
    }
  }

  std::vector<const CorpusSource*> corpora() const override {
    std::vector<const CorpusSource*> all;
    for (const Ingredient& part : parts_) std::ranges::copy(part.source->corpora(), std::back_inserter(all));
    return all;
  }

 private:
  std::vector<Ingredient> parts_;
  Turns turns_;
};

}  // namespace

std::shared_ptr<DataSource> mix(std::vector<Ingredient> ingredients) {
  if (ingredients.empty()) throw InputError("a mixture needs at least one source");
  return ingredients.size() == 1 ? ingredients[0].source : std::make_shared<Mixture>(std::move(ingredients));
}

}  // namespace rhea
