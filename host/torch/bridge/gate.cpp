// Keeps the gradient of a loss without weight, which may be NaN, from the parameters.
#include <ATen/ops/zeros_like.h>

#include "gradient_filter.h"
#include "readback.h"

extern "C" {

// The parameters' gradients count as zero while the slot has a weight of 0, until it is closed. The
// first hook waits for the forward pass alone, when the backward pass is already under way.
char* rp_gate_open(Tensors parameters, WeightSlot** out) {
  return guarded([&] {
    struct Gate {
      const Readback* weight = nullptr;
      std::optional<GradientFilter> filter;
    };
    auto gate = std::make_shared<Gate>();
    gate->filter.emplace(parameters.list(), [slot = &gate->weight](const at::Tensor& gradient) {
      const Readback* weight = *slot;
      if (!weight) return gradient;
      if (weight->copied) weight->copied->synchronize();
      return *weight->host.const_data_ptr<double>() == 0 ? at::zeros_like(gradient) : gradient;
    });
    *out = new WeightSlot(gate, &gate->weight);
  });
}

void rp_gate_close(WeightSlot* slot) { delete slot; }
}
