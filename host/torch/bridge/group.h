// What the store, the process group and the reducer share.
#pragma once

#include <condition_variable>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "guarded.h"

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;
using Future = c10::intrusive_ptr<c10::ivalue::Future>;

Backend make_nccl(Store store, int rank, int ranks, std::chrono::milliseconds timeout);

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
  Backend nccl;  // Null where Gloo carries all tensors.
  c10::intrusive_ptr<c10d::ProcessGroup> whole;
  std::shared_ptr<Waiter> waiter = std::make_shared<Waiter>();

  bool uses_nccl(const at::Tensor& tensor) const { return nccl && tensor.is_cuda(); }

  const Backend& backend_for(const at::Tensor& tensor) const {
    return uses_nccl(tensor) ? nccl : gloo;
  }
};
