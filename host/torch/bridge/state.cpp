// libtorch's global and thread-local state.
#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/Logging.h>

#include "guarded.h"

// Declared here because ATen/autocast_mode.h brings in every operator's header.
namespace at::autocast {
TORCH_API void set_autocast_enabled(DeviceType, bool);
TORCH_API void set_autocast_dtype(DeviceType, ScalarType);
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API void clear_cache();
}  // namespace at::autocast

extern "C" {

char* rp_configure(int gpu, bool deterministic, bool tf32) {
  return guarded([&] {
    c10::SetStackTraceFetcher([] { return std::string(); });
    auto& context = at::globalContext();
    context.setDeterministicAlgorithms(deterministic, /*warn_only=*/false);
    context.setDeterministicFillUninitializedMemory(false);
    context.setDeterministicCuDNN(deterministic);
    if (gpu < 0) return;
    context.setAllowTF32CuBLAS(tf32);
    context.setAllowTF32CuDNN(tf32);
    context.lazyInitDevice(c10::kCUDA);
    c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device_of(gpu));
  });
}

// libtorch writes only messages of this severity or above to stderr: 2 is errors, 3 fatal ones.
void rp_set_log_level(int level) { FLAGS_caffe2_log_level = level; }

char* rp_seed(int gpu, uint64_t seed) {
  return guarded([&] {
    auto reseed = [&](c10::Device device) {
      auto generator = at::globalContext().defaultGenerator(device);
      std::lock_guard lock(generator.mutex());
      generator.set_current_seed(seed);
    };
    reseed(c10::kCPU);
    if (gpu >= 0) reseed(device_of(gpu));
  });
}

char* rp_autocast(int gpu, bool enabled, bool bfloat16) {
  return guarded([&] {
    auto type = device_of(gpu).type();
    at::autocast::set_autocast_enabled(type, enabled);
    if (enabled) {
      at::autocast::set_autocast_dtype(type, bfloat16 ? at::kBFloat16 : at::kHalf);
      at::autocast::increment_nesting();
    } else {
      at::autocast::decrement_nesting();
      at::autocast::clear_cache();
    }
  });
}
}
