// The operators that tch lacks.
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/_foreach_norm.h>
#include <ATen/ops/_foreach_sub.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include "guarded.h"

// One update of parameters that share their type and their settings.
struct Update {
  Tensors parameters, gradients, steps;
  Tensors state[3];
  const at::Tensor* divisor;  // Of the gradients; may be null.
  const at::Tensor* skip;     // 1 if nothing may change; may be null.
  double lr, momentum, beta2, eps, weight_decay, dampening;
  int algorithm;  // 0: SGD, 1: Adam, 2: AdamW.
  bool amsgrad, nesterov, maximize, first;
};

static std::optional<at::Tensor> optional(const at::Tensor* tensor) {
  return tensor ? std::optional(*tensor) : std::nullopt;
}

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

// On the CPU `_foreach_add_` makes several tensors for each count, which costs a small step 3%.
static void count_step(const std::vector<at::Tensor>& steps) {
  if (!steps.front().is_cpu()) return at::_foreach_add_(steps, 1);
  for (const auto& step : steps) ++*step.mutable_data_ptr<float>();
}

extern "C" {

// A tensor over `data`, which calls `release(owner)` once it is no longer used.
char* rp_adopt(void* data, const int64_t* sizes, size_t dims, int kind, void* owner,
               void (*release)(void*), at::Tensor** out) {
  return guarded([&] {
    auto options = at::TensorOptions(static_cast<at::ScalarType>(kind));
    auto maker = at::for_blob(data, {sizes, dims});
    *out = new at::Tensor(maker.context(owner, release).options(options).make_tensor());
  });
}

// Queues a copy to a GPU. libtorch keeps the pinned staging memory until the copy is done.
char* rp_upload(const at::Tensor* tensor, int gpu, at::Tensor** out) {
  return guarded([&] {
    auto pinned = at::empty(tensor->sizes(), tensor->options().pinned_memory(true)).copy_(*tensor);
    *out = new at::Tensor(pinned.to(device_of(gpu), /*non_blocking=*/true));
  });
}

char* rp_copy_each(Tensors to, Tensors from) {
  return guarded([&] {
    c10::NoGradGuard no_grad;
    at::_foreach_copy_(to.list(), from.list());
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

char* rp_update(const Update* update) {
  return guarded([&] {
    c10::NoGradGuard no_grad;
    const auto& u = *update;
    auto parameters = u.parameters.list(), gradients = u.gradients.list(), steps = u.steps.list();
    auto first = u.state[0].list(), second = u.state[1].list(), third = u.state[2].list();
    auto divisor = optional(u.divisor), skip = optional(u.skip);
    if (u.algorithm == 0) {
      at::_fused_sgd_(parameters, gradients, first, u.weight_decay, u.momentum, u.lr, u.dampening,
                      u.nesterov, u.maximize, u.first, divisor, skip);
      return;
    }
    count_step(steps);
    if (u.algorithm == 1) {
      at::_fused_adam_(parameters, gradients, first, second, third, steps, u.lr, u.momentum,
                       u.beta2, u.weight_decay, u.eps, u.amsgrad, u.maximize, divisor, skip);
    } else {
      at::_fused_adamw_(parameters, gradients, first, second, third, steps, u.lr, u.momentum,
                        u.beta2, u.weight_decay, u.eps, u.amsgrad, u.maximize, divisor, skip);
    }
    if (skip) at::_foreach_sub_(steps, std::vector(steps.size(), *skip));
  });
}

// Adds the gradient of `loss`, times `factor`, to that of each of `only`; or of every leaf.
char* rp_backward(const at::Tensor* loss, const at::Tensor* factor, Tensors only) {
  return guarded([&] {
    auto inputs = only.list();
    auto chosen = inputs.empty() ? std::nullopt : std::optional<at::TensorList>(inputs);
    loss->backward(*factor, std::nullopt, false, chosen);
  });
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

// From now on, gradients that reach the parameter while `open` is false count as zero.
char* rp_gate(const at::Tensor* parameter, const at::Tensor* open) {
  return guarded([&] {
    parameter->register_hook([open = *open](at::Tensor gradient) {
      return gradient.defined() ? at::where(open, gradient, 0) : gradient;
    });
  });
}
}
