// Everything that a program which embeds rhea, a model or a matrix rule needs. This header, and those that it names,
// are the public interface. An elementwise rule includes only framework/optim/rule.h, so that nvcc can compile it.
#pragma once

#include <ATen/ATen.h>

#include "rhea/framework/compile/compile.h"
#include "rhea/framework/hugging_face/converter.h"
#include "rhea/framework/hugging_face/export.h"
#include "rhea/framework/inference/trained_model.h"
#include "rhea/framework/job/callback.h"
#include "rhea/framework/nn/attention.h"
#include "rhea/framework/nn/gated_delta_net.h"
#include "rhea/framework/nn/mixture_of_experts.h"
#include "rhea/framework/nn/mlp.h"
#include "rhea/framework/nn/model.h"
#include "rhea/framework/nn/norm.h"
#include "rhea/framework/nn/random.h"
#include "rhea/framework/nn/rope.h"
#include "rhea/framework/nn/sampling_cache.h"
#include "rhea/framework/nn/sequence_parallel.h"
#include "rhea/framework/nn/torch_module.h"
#include "rhea/framework/optim/matrix_rule.h"
#include "rhea/framework/optim/orthogonalizer.h"
#include "rhea/framework/runtime/autograd.h"
#include "rhea/framework/train/trainer.h"
