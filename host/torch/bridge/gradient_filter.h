// Changes gradients on their way into parameters.
#pragma once

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>

// It hooks into the nodes that accumulate gradients, and keeps those alive. A hook on the parameter
// itself would erase those that Python has registered, and would outlast the run.
class GradientFilter {
 public:
  using Filter = std::function<at::Tensor(const at::Tensor&)>;

  GradientFilter(const std::vector<at::Tensor>& parameters, Filter filter)
      : filter_(std::make_shared<Filter>(std::move(filter))) {
    for (const auto& parameter : parameters) {
      nodes_.push_back(torch::autograd::impl::grad_accumulator(parameter));
      nodes_.back()->add_pre_hook(std::make_unique<Hook>(filter_));
    }
  }

 private:
  // A graph that the user has kept can keep the node, and so the hook, after the run.
  struct Hook : torch::autograd::FunctionPreHook {
    explicit Hook(std::weak_ptr<Filter> filter) : filter(std::move(filter)) {}

    std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& gradients) override {
      auto live = filter.lock();
      if (!live || !gradients[0].defined()) return gradients;
      return {(*live)(gradients[0])};
    }

    std::weak_ptr<Filter> filter;
  };

  std::shared_ptr<Filter> filter_;
  std::vector<decltype(torch::autograd::impl::grad_accumulator(at::Tensor()))> nodes_;
};
