// libroundpen_cuda.so: all that must link against CUDA. tools/cuda.py builds it, and the binary
// loads it at run time.
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "group.h"

extern "C" char* roundpen_make_nccl_v1(const Store* store, int rank, int ranks, int64_t timeout_ms,
                                       Backend* out) {
  return guarded([&] {
    auto options = c10d::ProcessGroupNCCL::Options::create();
    options->timeout = std::chrono::milliseconds(timeout_ms);
    *out = c10::make_intrusive<c10d::ProcessGroupNCCL>(*store, rank, ranks, options);
  });
}
