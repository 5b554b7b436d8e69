// The parts of rhea_bench. Each prints lines of "name: milliseconds". Where there is a Python script of a part's
// name, it reads them, and times the peers. A second argument picks lines by their names.
#pragma once

#include <ATen/core/Tensor.h>

#include "rhea/framework/config/schema.h"

namespace rhea {

inline const c10::Device kGpu(c10::kCUDA, 0);

double milliseconds_for(int calls, const std::function<void()>& function);

/// Prints the median of five windows of graph replays, after one more that lets the power limit take hold.
void report(const std::string& name, const std::function<void()>& function, Toggle graph = Toggle::kOn);

/// bool [batch, length]. One token in `mean_length` starts a document.
at::Tensor first_tokens(int64_t batch, int64_t length, unsigned mean_length);

void time_optimizers();
void time_soap();
void time_attention();
void time_recurrent();
void time_experts();
void time_fusion();
void time_store();

}  // namespace rhea
