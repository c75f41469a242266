#pragma once

// Everything that a recipe needs. The headers that this one reaches are the public interface.

#include "autograd/layer_ops.h"
#include "autograd/loss.h"
#include "autograd/ops.h"
#include "autograd/precision.h"
#include "autograd/recompute.h"
#include "autograd/tape.h"
#include "core/error.h"
#include "core/random_numbers.h"
#include "kernels/threads.h"
#include "nn/generate.h"
#include "nn/layers.h"
#include "nn/lora.h"
#include "nn/model_folder.h"
#include "nn/transformer.h"
#include "parallel/checkpoints.h"
#include "parallel/engine.h"
#include "quant/compress.h"
#include "quant/gguf.h"
#include "recipes/data/windows.h"
