// The optimizers' updates, on torch's fused kernels.
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_sub.h>
#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>

#include "guarded.h"

// One update of parameters that share their type and their settings.
struct Update {
  Tensors parameters, gradients, steps;
  Tensors state[3];
  const at::Tensor* divisor;    // Of the gradients; may be null.
  const at::Tensor* found_inf;  // 1 if nothing may change, and otherwise 0.
  double lr, momentum, beta2, eps, weight_decay, dampening;
  int algorithm;  // 0: SGD, 1: Adam, 2: AdamW.
  bool amsgrad, nesterov, maximize, first;
};

static std::optional<at::Tensor> optional(const at::Tensor* tensor) {
  return tensor ? std::optional(*tensor) : std::nullopt;
}

// On the CPU `_foreach_add_` makes several tensors for each count, which costs a small step 3%.
static void count_step(const std::vector<at::Tensor>& steps) {
  if (!steps.front().is_cpu()) return at::_foreach_add_(steps, 1);
  for (const auto& step : steps) ++*step.mutable_data_ptr<float>();
}

// On the CPU, torch's fused SGD leaves most elements of a 16-bit weight unchanged.
static void unfused_sgd(const Update& u) {
  for (size_t i = 0; i < u.parameters.count; i++) {
    const at::Tensor& parameter = *u.parameters.items[i];
    at::Tensor direction = *u.gradients.items[i];
    if (u.divisor) direction = direction.div(u.divisor->item());
    if (u.maximize) direction = direction.neg();
    if (u.weight_decay != 0) direction = direction.add(parameter, u.weight_decay);
    if (u.momentum != 0) {
      const at::Tensor& velocity = *u.state[0].items[i];
      if (u.first) {
        velocity.copy_(direction);
      } else {
        // As a plain number, the momentum would be rounded to 16 bits first.
        velocity.mul_(at::scalar_tensor(u.momentum, at::kDouble)).add_(direction, 1 - u.dampening);
      }
      direction = u.nesterov ? direction.add(velocity, u.momentum) : velocity;
    }
    parameter.add_(direction, -u.lr);
  }
}

extern "C" char* rp_update(const Update* update) {
  return guarded([&] {
    c10::NoGradGuard no_grad;
    const auto& u = *update;
    auto parameters = u.parameters.list(), gradients = u.gradients.list(), steps = u.steps.list();
    auto first = u.state[0].list(), second = u.state[1].list(), third = u.state[2].list();
    // On the CPU this spares taking the counts of steps back, which is slow there.
    bool is_cpu = parameters[0].is_cpu();
    if (is_cpu && *u.found_inf->const_data_ptr<float>() == 1) return;
    auto divisor = optional(u.divisor), skip = optional(is_cpu ? nullptr : u.found_inf);
    if (u.algorithm == 0) {
      if (is_cpu && at::isReducedFloatingType(parameters[0].scalar_type())) {
        return unfused_sgd(u);
      }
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
