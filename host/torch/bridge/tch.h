// What the functions that tools/bridge.py takes from torch-sys need. It replaces that crate's own
// header, which includes all of libtorch and so takes three times as long to compile.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/grad_mode.h>
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/utils.h>

using std::vector;
using tensor = torch::Tensor*;
using scalar = torch::Scalar*;

static thread_local char* torch_last_err = nullptr;

#define PROTECT(...)                         \
  try {                                      \
    __VA_ARGS__                              \
  } catch (const std::exception& error) {    \
    torch_last_err = strdup(error.what());   \
  }
