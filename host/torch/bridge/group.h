// What the store, the process group, the reducer and the CUDA library share.
#pragma once

#include <condition_variable>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "guarded.h"

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;
using Future = c10::intrusive_ptr<c10::ivalue::Future>;

// The CUDA library's one function.
using MakeNccl = char* (*)(const Store*, int rank, int ranks, int64_t timeout_ms, Backend* out);

// Waits for collectives in a way that another thread can end, which Gloo's own waits do not allow.
class Waiter : public std::enable_shared_from_this<Waiter> {
 public:
  void wait(const Future& future);
  void abandon();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool abandoned_ = false;
};

struct Group {
  Backend gloo;
  Backend nccl;  // Null on the CPU.
  c10::intrusive_ptr<c10d::ProcessGroup> whole;
  std::shared_ptr<Waiter> waiter = std::make_shared<Waiter>();

  const Backend& backend_for(const at::Tensor& tensor) const {
    return tensor.is_cuda() ? nccl : gloo;
  }
};
