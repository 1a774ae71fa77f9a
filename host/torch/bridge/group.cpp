// c10d's process group: Gloo for tensors on the CPU, and NCCL or Gloo for those on a GPU.
#include <c10/core/impl/VirtualGuardImpl.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "group.h"

void Waiter::wait(const Future& future) {
  future->addCallback([self = shared_from_this()](c10::ivalue::Future&) {
    { std::lock_guard lock(self->mutex_); }
    self->changed_.notify_all();
  });
  {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return future->completed() || abandoned_; });
  }
  if (!future->completed()) throw std::runtime_error("the collective was abandoned");
  future->waitAndThrow();
}

void Waiter::abandon() {
  std::lock_guard lock(mutex_);
  abandoned_ = true;
  changed_.notify_all();
}

static void finish(const Group* group, const at::Tensor& tensor,
                   const c10::intrusive_ptr<c10d::Work>& work) {
  if (group->uses_nccl(tensor)) {
    work->wait();  // Orders the stream behind the collective; the host goes on.
  } else {
    group->waiter->wait(work->getFuture());
  }
}

extern "C" {

// Gloo listens on `place`: the name of a network interface, or else an address.
char* rp_group_open(const Store* store, const char* prefix, int rank, int ranks, const char* place,
                    bool is_interface, int64_t timeout_ms, int gpu, bool use_nccl, Group** out) {
  return guarded([&] {
    using Gloo = c10d::ProcessGroupGloo;
    using Type = c10d::ProcessGroup::BackendType;
    auto section = [&](const char* name) -> Store {
      return c10::make_intrusive<c10d::PrefixStore>(std::string(prefix) + name, *store);
    };
    auto options = Gloo::Options::create(std::chrono::milliseconds(timeout_ms));
    options->devices.push_back(is_interface ? Gloo::createDeviceForInterface(place)
                                            : Gloo::createDeviceForHostname(place));
    auto group = std::make_unique<Group>();
    group->gloo = c10::make_intrusive<Gloo>(section("/gloo"), rank, ranks, options);
    group->whole = c10::make_intrusive<c10d::ProcessGroup>(section("/group"), rank, ranks);
    group->whole->setBackend(c10::kCPU, Type::GLOO, group->gloo);
    group->whole->setDefaultBackend(Type::GLOO);
    if (use_nccl) {
      auto device = device_of(gpu);
      c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device);
      // Our own timeout, which names the missing rank, comes first.
      auto timeout = std::chrono::milliseconds(timeout_ms) + std::chrono::minutes(1);
      group->nccl = make_nccl(section("/nccl"), rank, ranks, timeout);
      group->whole->setBoundDeviceId(device);
      group->whole->setBackend(c10::kCUDA, Type::NCCL, group->nccl);
      group->whole->setDefaultBackend(Type::NCCL);
      group->nccl->eagerConnectSingleDevice(device);
    } else if (gpu >= 0) {
      group->whole->setBackend(c10::kCUDA, Type::GLOO, group->gloo);
    }
    *out = group.release();
  });
}

// Waits for NCCL's collectives, and stops its threads.
char* rp_group_shut_down(const Group* group) {
  return guarded([&] {
    if (group->nccl) group->nccl->shutdown();
  });
}

// Fails once NCCL has given up on a collective, whose result is then meaningless.
char* rp_group_check(const Group* group) {
  return guarded([&] {
    TORCH_CHECK(!group->nccl || group->nccl->getError() == c10d::ErrorType::SUCCESS,
                "an NCCL collective failed or timed out; NCCL_DEBUG=WARN shows why");
  });
}

// Waits for unfinished collectives.
char* rp_group_close(Group* group) {
  return guarded([&] { delete group; });
}

// Ends every wait for a collective, now and later. Any thread may call it.
char* rp_group_abandon(const Group* group) {
  return guarded([&] {
    group->waiter->abandon();
    if (group->nccl) group->nccl->abort();
  });
}

char* rp_group_sum(const Group* group, const at::Tensor* tensor) {
  return guarded([&] {
    std::vector tensors{*tensor};
    finish(group, *tensor, group->backend_for(*tensor)->allreduce(tensors));
  });
}

char* rp_group_broadcast(const Group* group, const at::Tensor* tensor, int root) {
  return guarded([&] {
    std::vector tensors{*tensor};
    c10d::BroadcastOptions options;
    options.rootRank = root;
    finish(group, *tensor, group->backend_for(*tensor)->broadcast(tensors, options));
  });
}

// Fills `all`, which has one row for each rank, with each rank's `own`.
char* rp_group_gather(const Group* group, const at::Tensor* own, const at::Tensor* all) {
  return guarded([&] {
    std::vector inputs{*own};
    std::vector<std::vector<at::Tensor>> outputs{all->unbind()};
    finish(group, *own, group->backend_for(*own)->allgather(outputs, inputs));
  });
}
}
