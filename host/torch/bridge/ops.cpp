// The operators that tch lacks.
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>

#include <map>

#include "readback.h"

// Adding 1 to an exponent of all ones, which only NaN and infinity have, carries into the top bit.
__attribute__((optimize("O3"), target_clones("avx2", "default"))) static bool all_finite(
    const float* values, int64_t count) {
  uint32_t carries = 0;
  for (int64_t i = 0; i < count; i++) {
    uint32_t bits;
    __builtin_memcpy(&bits, values + i, sizeof bits);
    carries |= (bits & 0x7f800000) + 0x00800000;
  }
  return carries >> 31 == 0;
}

extern "C" {

char* rp_copy_each(Tensors to, Tensors from) {
  return guarded([&] {
    TORCH_CHECK(to.count == from.count, "there are not as many copies as tensors");
    c10::NoGradGuard no_grad;
    // A GPU copies a whole list with one kernel only if its tensors are of one type.
    std::map<at::ScalarType, std::array<std::vector<at::Tensor>, 2>> by_type;
    for (size_t i = 0; i < to.count; i++) {
      auto& [targets, sources] = by_type[to.items[i]->scalar_type()];
      targets.push_back(*to.items[i]);
      sources.push_back(*from.items[i]);
    }
    for (auto& [type, lists] : by_type) at::_foreach_copy_(lists[0], lists[1]);
  });
}

// A copy of a tensor of four dimensions, with the channels last in memory.
char* rp_channels_last(const at::Tensor* tensor, at::Tensor** out) {
  return guarded([&] {
    *out = new at::Tensor(tensor->detach().clone(at::MemoryFormat::ChannelsLast));
  });
}

// Writes the 2-norm of each tensor to `out`.
char* rp_norms(Tensors tensors, at::Tensor** out) {
  return guarded([&] {
    auto list = tensors.list();
    bool half = list[0].scalar_type() == at::kHalf;
    for (auto& tensor : list) half = half && tensor.scalar_type() == at::kHalf;
    auto kind = half ? std::optional(at::kFloat) : std::nullopt;
    for (auto& norm : at::_foreach_norm(list, 2, kind)) *out++ = new at::Tensor(norm);
  });
}

// Whether dense tensors hold no NaN and no infinity. A norm would cost a small step 5%.
char* rp_all_finite(Tensors tensors, bool* out) {
  return guarded([&] {
    *out = true;
    for (const auto& tensor : tensors.list()) {
      auto kind = tensor.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
      bool is_small = tensor.numel() < 1 << 20;  // Otherwise threads pay.
      *out &= is_small && tensor.is_cpu() && tensor.scalar_type() == at::kFloat
                  ? all_finite(tensor.const_data_ptr<float>(), tensor.numel())
                  : std::isfinite(tensor.sum(kind).item<double>());
    }
  });
}

// Adds the gradient of `loss`, times `factor`, to that of each of `only`; or of every leaf.
// `slot` and `weight` are both null, or else the former has the latter for this pass.
char* rp_backward(const at::Tensor* loss, const at::Tensor* factor, Tensors only,
                  const WeightSlot* slot, const Readback* weight) {
  if (slot) **slot = weight;
  char* error = guarded([&] {
    auto inputs = only.list();
    auto chosen = inputs.empty() ? std::nullopt : std::optional<at::TensorList>(inputs);
    loss->backward(*factor, std::nullopt, false, chosen);
  });
  if (slot) **slot = nullptr;
  return error;
}

// The parameter's gradient, laid out like the parameter as the fused kernels assume; or null.
char* rp_gradient(const at::Tensor* parameter, at::Tensor** out) {
  return guarded([&] {
    auto& gradient = parameter->mutable_grad();
    if (!gradient.defined()) return;
    if (gradient.is_sparse() || gradient.strides() != parameter->strides()) {
      c10::NoGradGuard no_grad;
      gradient = at::empty_like(*parameter).copy_(gradient.to_dense());
    }
    *out = new at::Tensor(gradient);
  });
}

char* rp_clear_gradient(const at::Tensor* parameter) {
  return guarded([&] { parameter->mutable_grad().reset(); });
}
}
