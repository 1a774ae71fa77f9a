// Copies of small tensors that the host can wait for without waiting for all of a GPU's work.
#pragma once

#include <c10/core/Event.h>

#include <optional>

#include "guarded.h"

struct Readback {
  at::Tensor host;
  std::optional<c10::Event> copied;  // None on the CPU, where `host` is the tensor itself.
};

// Points to the loss's weight during a backward pass, and is null otherwise.
using WeightSlot = std::shared_ptr<const Readback*>;
