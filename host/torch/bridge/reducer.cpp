// c10d's Reducer, which sums gradients over ranks in buckets while the backward pass runs.
//
// Its last parameter is the "tail", a stand-in whose gradient is whatever else must be summed. The
// tail is in the last bucket and is always the last to be ready, so it ends each reduction.
#include <algorithm>
#include <numeric>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <unordered_set>

#include "gradient_filter.h"
#include "group.h"

// Sums where DDP would average.
class SumHook : public c10d::CommHookInterface {
 public:
  explicit SumHook(const Group& group) : group_(group) {}

  Future runHook(c10d::GradBucket& bucket) override {
    std::vector tensors{bucket.getBufferRef()};
    if (bucket.getIndex() == 0 && bucket.isLast() && is_worth_swapping(tensors[0])) {
      return swap_and_add(tensors[0]);
    }
    auto future = group_.backend_for(tensors[0])->allreduce(tensors)->getFuture();
    if (group_.uses_nccl(tensors[0])) return future;
    started_.push_back(future);
    if (bucket.isLast()) {
      for (auto& started : std::exchange(started_, {})) group_.waiter->wait(started);
    }
    return future;
  }

  at::Tensor parseHookResult(const c10::IValue& result) override {
    return result.isTensor() ? result.toTensor() : result.toTensorVector()[0];
  }

 private:
  bool is_worth_swapping(const at::Tensor& own) const {
    return own.is_cpu() && group_.gloo->getSize() == 2 && own.nbytes() <= 4 << 20;
  }

  // The same sum as Gloo's ring gives two ranks, in one round of messages. A small bucket's time
  // goes into the rounds, not into the bytes.
  Future swap_and_add(at::Tensor& own) {
    if (!received_.defined()) received_ = at::empty_like(own);
    std::vector<int64_t> in(2, own.numel());
    in[group_.gloo->getRank()] = 0;
    auto out = in;  // c10d moves from both.
    group_.waiter->wait(group_.gloo->alltoall_base(received_, own, in, out)->getFuture());
    auto done = c10::make_intrusive<c10::ivalue::Future>(c10::TensorType::get());
    done->markCompleted(own.add_(received_));
    return done;
  }

  Group group_;
  at::Tensor received_;
  std::vector<Future> started_;
};

class Reducer : public c10d::Reducer {
 public:
  Reducer(const Group& group, std::vector<at::Tensor> parameters,
          std::vector<std::vector<size_t>> buckets)
      : c10d::Reducer(std::move(parameters), std::move(buckets), group.whole, {},
                      c10d::kDefaultBucketBytesCap, /*find_unused_parameters=*/false,
                      /*gradient_as_bucket_view=*/true, {}, c10d::kDefaultFirstBucketBytes,
                      /*skip_all_reduce_unused_params=*/false, /*use_python_reducer=*/false, {}),
        densify_(params_, [](const at::Tensor& gradient) {
          return gradient.is_sparse() ? gradient.to_dense() : gradient;
        }) {
    // Otherwise it records the order of gradients, without bound, for a rebuild that never comes.
    has_rebuilt_bucket_ = true;
    register_comm_hook(std::make_unique<SumHook>(group));
  }

  // DDP's own search for unused parameters would cost a second all-reduce.
  void begin(const at::Tensor* loss) {
    std::unordered_set<torch::autograd::Node*> reached;
    std::vector<torch::autograd::Node*> queue, in_python;
    if (loss) queue.push_back(torch::autograd::impl::gradient_edge(*loss).function.get());
    while (!queue.empty()) {
      auto* node = queue.back();
      queue.pop_back();
      if (!node || !reached.insert(node).second) continue;
      if (strstr(typeid(*node).name(), "PyNode")) in_python.push_back(node);
      for (const auto& edge : node->next_edges()) queue.push_back(edge.function.get());
    }
    std::vector<size_t> unreached;
    for (size_t i = 0; i + 1 < params_.size(); i++) {
      if (!reached.contains(grad_accumulators_[i].get())) unreached.push_back(i);
    }
    // A Python function may run a backward pass of its own, as reentrant checkpointing does. That
    // gives gradients to parameters outside this graph, or twice to one inside it.
    is_deferred_ = std::ranges::any_of(in_python, [&](auto* node) {
      return !unreached.empty() || node->name().starts_with("CheckpointFunction");
    });
    if (!is_deferred_) start(unreached);
  }

  // The Reducer can only finish inside a backward pass, so the tail gets one of its own.
  at::Tensor finish(const at::Tensor& values) {
    if (std::exchange(is_deferred_, false)) {
      std::vector<size_t> all(params_.size() - 1);
      std::iota(all.begin(), all.end(), 0);
      start(all);
    }
    const auto& tail = params_.back();
    tail.mutable_grad().reset();
    tail.backward(values);
    return tail.grad();
  }

 private:
  // The gradients of the parameters in `ready` are final already.
  void start(const std::vector<size_t>& ready) {
    prepare_for_backward({});
    c10::NoGradGuard no_grad;
    for (size_t i : ready) autograd_hook(i);
  }

  GradientFilter densify_;
  // Whether this reduction waits for the end of the backward pass.
  bool is_deferred_ = false;
};

extern "C" {

// `bucket_of` gives each parameter's bucket; buckets are reduced in the order of their numbers.
char* rp_reducer_open(const Group* group, Tensors parameters, const size_t* bucket_of,
                      Reducer** out) {
  return guarded([&] {
    std::vector<std::vector<size_t>> buckets(bucket_of[parameters.count - 1] + 1);
    for (size_t i = 0; i < parameters.count; i++) buckets.at(bucket_of[i]).push_back(i);
    *out = new Reducer(*group, parameters.list(), std::move(buckets));
  });
}

char* rp_reducer_close(Reducer* reducer) {
  return guarded([&] { delete reducer; });
}

// Comes before the backward pass of `loss`, which is null if there will be none.
char* rp_reducer_begin(Reducer* reducer, const at::Tensor* loss) {
  return guarded([&] { reducer->begin(loss); });
}

// Gives the sum of all ranks' `values`, which is valid until the next reduction.
char* rp_reducer_finish(Reducer* reducer, const at::Tensor* values, at::Tensor** out) {
  return guarded([&] { *out = new at::Tensor(reducer->finish(*values)); });
}
}
