#include "rhea/framework/data/mixture.h"

#include <cmath>

namespace rhea {
namespace {

/// The first source takes its share of the samples, evenly spaced; the second its share of those that are left; and so
/// on. So what each has given before any sample follows from that sample's number.
class Mixture final : public DataSource {
 public:
  explicit Mixture(std::vector<Ingredient> ingredients) : parts_(std::move(ingredients)), shares_(parts_.size()) {
    for (size_t i = parts_.size(); i-- > 0;) {
      total_ += parts_[i].weight;
      shares_[i] = std::llround(std::ldexp(parts_[i].weight / total_, kShareBits));
    }
  }

  void read(int64_t sample, std::span<int64_t> tokens, std::span<int64_t> labels) const override {
    size_t part = 0;
    while (taken(part, sample + 1) == taken(part, sample)) sample -= taken(part++, sample);
    parts_[part].source->read(taken(part, sample), tokens, labels);
  }

  std::string summary() const override {
    Strings parts;
    for (const Ingredient& part : parts_)
      parts.push_back(str(100 * part.weight / total_, "% from ", part.source->summary()));
    return join(parts);
  }

  Strings restarts(int64_t first, int64_t end) const override {
    Strings names;
    for (size_t i = 0; i < parts_.size(); ++i) {
      if (!parts_[i].source->restarts(taken(i, first), taken(i, end)).empty()) names.push_back(parts_[i].name);
      first -= taken(i, first);
      end -= taken(i, end);
    }
    return names;
  }

 private:
  static constexpr int kShareBits = 60;

  /// How many of the first `count` samples that reach this part it takes.
  int64_t taken(size_t part, int64_t count) const {
    constexpr int64_t kHalf = int64_t{1} << (kShareBits - 1);
    return static_cast<int64_t>((static_cast<__int128_t>(count) * shares_[part] + kHalf) >> kShareBits);
  }

  std::vector<Ingredient> parts_;
  std::vector<int64_t> shares_;
  double total_ = 0;
};

}  // namespace

std::shared_ptr<DataSource> mix(std::vector<Ingredient> ingredients) {
  return ingredients.size() == 1 ? ingredients[0].source : std::make_shared<Mixture>(std::move(ingredients));
}

}  // namespace rhea
