#pragma once

#include "rhea/framework/config/config.h"
#include "rhea/framework/config/schema.h"
#include "rhea/framework/job/options.h"

namespace rhea::cli {

void train(const Config& config);
void plan(Config config);
void rehearse(Config config);
void print_default_ranks(const Config& config);
void check(Config config);
void check_cluster(const Config& config);
void export_model(Config config);
void generate(Config config);
void evaluate(Config config);
void show_data(Config config);
void inspect(const Config& config);

/// Reads a command's own arguments: the top-level keys that `describe` declares. They leave the config.
void take_arguments(Config& config, const Schema::Describe& describe);

/// For a command that only reads weights. It passes over the section `optimizer`, whose rule may not be registered
/// here.
Options options_without_optimizer(Config config);

}  // namespace rhea::cli
