#include "rhea/framework/data/turns.h"

#include <numeric>
#include <random>

#include "support/support.h"

namespace rhea::test {
namespace {

/// The most by which an entry's count in any run of the first samples differs from its share.
double worst_run(const Turns& turns, const std::vector<double>& weights, int samples) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  Shape counts(weights.size());
  std::vector<double> ahead(weights.size());
  std::vector<double> behind(weights.size());
  for (int sample = 0; sample < samples; ++sample) {
    const auto [entry, number] = turns.of(sample);
    EXPECT_EQ(number, counts[entry]++);
    const double share = weights[entry] / total;
    behind[entry] = std::max(behind[entry], sample * share - static_cast<double>(number));
    ahead[entry] = std::max(ahead[entry], static_cast<double>(number + 1) - (sample + 1) * share);
  }
  EXPECT_EQ(turns.counts(samples), counts);
  std::ranges::transform(ahead, behind, ahead.begin(), std::plus());
  return std::ranges::max(ahead);
}

TEST(Turns, EachEntryKeepsItsShareOverAnyRunInAnyOrderOfListing) {
  std::vector<double> giant(100, 0.001);
  giant.push_back(0.9);
  EXPECT_GT(worst_run(Turns::chain(giant), giant, 3000), 50);

  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::vector<std::vector<double>> mixtures{giant, std::vector<double>(1000, 1), {1}, {1e-20, 1e20, 3}};
  for (const int size : {3, 5, 8, 30, 300}) {
    std::ranges::generate(mixtures.emplace_back(size), [&] { return std::lognormal_distribution(0.0, 2.0)(random); });
  }
  for (std::vector<double>& weights : mixtures) {
    for (int order = 0; order < 4; ++order) {
      EXPECT_LE(worst_run(Turns::even(weights), weights, 5000), 4) << weights.size() << " entries";
      order == 0 ? std::ranges::reverse(weights) : std::ranges::shuffle(weights, random);
    }
  }
}

TEST(Turns, SharesHoldAfterATrillionSamples) {
  std::vector<double> weights(200, 1);
  weights.push_back(800);
  const Shape counts = Turns::even(weights).counts(1'000'000'000'000);
  for (size_t i = 0; i < weights.size(); ++i) EXPECT_NEAR(static_cast<double>(counts[i]), weights[i] * 1e9, 2);
}

}  // namespace
}  // namespace rhea::test
