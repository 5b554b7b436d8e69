#include "rhea/framework/metrics/norms.h"
#include "rhea/framework/optim/orthogonalizer.h"
#include "support/process.h"
#include "support/vectors.h"

namespace rhea::test {
namespace {

using nlohmann::json;

void check_case(const json& c, Context& context, const std::string& ns_dtype) {
  SCOPED_TRACE(str(c["name"], " ", ns_dtype, " on ", context.dims.to_string()));
  json settings = c["hyper"];
  settings["name"] = c["optimizer"];
  if (settings.contains("orthogonalizer")) settings["ns_dtype"] = ns_dtype;
  const Named vectors = load_vectors(c["file"]);
  const auto shape = c["shape"].get<Shape>();
  // TP cuts the last axis, so that both axes of a matrix are cut.
  const bool can_cut = shape.size() < 4;
  Weight weight(context,
                {{"p", shape, Role::kMatrix, {}, can_cut ? std::optional(std::ssize(shape) - 1) : std::nullopt}});
  Parameter& parameter = weight.parameters()[0];
  Optimizer optimizer({&parameter}, Options(Config::from_yaml(json{{"optimizer", settings}}.dump())).optimizer,
                      context.dims);

  const int steps = c["steps"];
  const Tensor& start = vectors.at("param0");
  parameter.master.assign(start);
  parameter.has_grad = true;
  for (int step = 0; step < steps; ++step) {
    parameter.grad.assign(vectors.at(str("grad.", step)));
    plain_step(optimizer, context.device);
  }
  EXPECT_TRUE(
      is_close(parameter.master.gather().cpu() - start, vectors.at(str("param.", steps)) - start, c["rel_tol"]));
  if (vectors.contains("evaluated")) {
    EXPECT_TRUE(
        is_close(optimizer.evaluated(parameter).gather().cpu() - start, vectors.at("evaluated") - start, c["rel_tol"]));
  }
}

void check_cases(World& world, bool on_gpu, const ParallelismOptions& degrees, bool only_own_world_size = false) {
  const Launch& launch = world.launch();
  Context context{ParallelDims(degrees, launch.world_size, launch.rank),
                  choose_device(on_gpu ? DeviceChoice::kCuda : DeviceChoice::kCpu, launch.local_rank)};
  const c10::DeviceGuard guard(context.device);
  Logger quiet;
  world.join({}, context.device, quiet);
  context.dims.connect([&](const Mesh& mesh) { return world.communicator(mesh, context.device); });
  int checked = 0;
  for (const json& c : vector_index()["cases"]) {
    const bool as_upstream = c["world_size"] == launch.world_size && context.dims.dp_shard.size() == launch.world_size;
    if (!as_upstream && (c["depends_on_world_size"] || only_own_world_size)) continue;
    for (const std::string ns_dtype : {"half", "float32"}) check_case(c, context, ns_dtype);
    ++checked;
  }
  EXPECT_GT(checked, 0);
}

ON_EACH_DEVICE(ReferenceVectors);

TEST_P(ReferenceVectors, OneRank) {
  World alone(Launch{});
  check_cases(alone, on_gpu(), {});
}

TEST_P(ReferenceVectors, ThreeRanks) {
  on_ranks(3, [&](const WorldPtr& world) { check_cases(*world, on_gpu(), {}); });
}

TEST_P(ReferenceVectors, FourRanks) {
  on_ranks(4, [&](const WorldPtr& world) {
    for (const ParallelismOptions& degrees : {ParallelismOptions{}, {.tensor = 2}, {.replicate = 2}})
      check_cases(*world, on_gpu(), degrees);
  });
}

TEST_P(ReferenceVectors, EightRanksWithEmptyShards) {
  on_ranks(8, [&](const WorldPtr& world) { check_cases(*world, on_gpu(), {}, /*only_own_world_size=*/on_gpu()); });
}

TEST_P(ReferenceVectors, OrthogonalizersInDoublePrecision) {
  if (!vector_index().contains("orthogonalizers")) GTEST_SKIP() << "this set of vectors has none";
  const json& set = vector_index()["orthogonalizers"];
  const Named vectors = load_vectors(set["file"]);
  ASSERT_FALSE(set["inputs"].empty());
  for (json c : set["inputs"]) {
    const Tensor input = vectors.at(c["input"]).to(device(), at::kDouble).unsqueeze(0);
    const std::string output = c["output"];
    c.erase("input");
    c.erase("output");
    Orthogonalizer orthogonalize;
    Schema::read(parse_yaml(c.dump(), output), [&](Schema& s) { orthogonalize.describe(s); });
    EXPECT_TRUE(is_close(orthogonalize(Matrices::whole(input))[0], vectors.at(output), set["rel_tol"])) << output;
  }
}

TEST_P(ReferenceVectors, Norms) {
  if (!vector_index().contains("norms")) GTEST_SKIP() << "this set of vectors has none";
  const json& set = vector_index()["norms"];
  const Named vectors = load_vectors(set["file"]);
  ASSERT_FALSE(set["inputs"].empty());
  for (const json& c : set["inputs"]) {
    const std::string name = c["name"];
    const Tensor input = vectors.at(name + ".input").to(device());
    const std::vector<double> values = matrix_norms(c["transpose"] ? input.t() : input, norm_names());
    for (size_t i = 0; i < values.size(); ++i) {
      const auto expected = vectors.at(name + "." + norm_names()[i]).item<double>();
      EXPECT_NEAR(values[i], expected, set["rel_tol"].get<double>() * expected) << name << " " << norm_names()[i];
    }
  }
}

}  // namespace
}  // namespace rhea::test
