// The one call that the bare loop needs and tch does not wrap: AdamW with torch's defaults.
#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_fused_adamw.h>

// `tensors` holds `count` each of parameters, gradients, first and second moments, and steps.
extern "C" void fused_adamw(const at::Tensor* const* tensors, size_t count, double lr) {
  std::vector<at::Tensor> lists[5];
  for (size_t i = 0; i < 5 * count; ++i) lists[i / count].push_back(*tensors[i]);
  at::_foreach_add_(lists[4], 1);
  at::_fused_adamw_(lists[0], lists[1], lists[2], lists[3], {}, lists[4], lr, 0.9, 0.999, 0.01, 1e-8,
                    false, false);
}
