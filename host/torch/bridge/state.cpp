// libtorch's global and thread-local state.
#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/Logging.h>
#include <dlfcn.h>

#include "guarded.h"

// Declared here because ATen/autocast_mode.h brings in every operator's header.
namespace at::autocast {
TORCH_API void set_autocast_enabled(DeviceType, bool);
TORCH_API void set_autocast_dtype(DeviceType, ScalarType);
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API void clear_cache();
}  // namespace at::autocast

struct Switches {
  bool deterministic, matmul_tf32, cudnn_tf32, cudnn_benchmark, warn_on_sync;
};

using Warn = void (*)(const char* file, uint32_t line, const char* message);

class ForwardedWarnings final : public c10::WarningHandler {
 public:
  explicit ForwardedWarnings(Warn warn) : warn_(warn) {}

  void process(const c10::Warning& warning) override {
    const auto& source = warning.source_location();
    warn_(source.file ? source.file : "", source.line, warning.msg().c_str());
  }

 private:
  Warn warn_;
};

// What `torch.cuda.set_sync_debug_mode("warn")` does. The switch is the one member of the variable
// in `c10::cuda::warning_state()`, whose header needs CUDA's.
static void warn_on_sync() {
  void* mode = dlsym(RTLD_DEFAULT, "_ZZN3c104cuda13warning_stateEvE14warning_state_");
  TORCH_CHECK(mode, "this libtorch cannot report synchronizations; remove trainer.warn_on_sync");
  *static_cast<int*>(mode) = 1;
}

extern "C" {

// This thread's warnings go to `warn`, which must be the same in every call.
char* rp_configure(int gpu, Switches switches, Warn warn) {
  return guarded([&] {
    static auto* warnings = new ForwardedWarnings(warn);
    c10::WarningUtils::set_warning_handler(warnings);
    c10::SetStackTraceFetcher([] { return std::string(); });
    auto& context = at::globalContext();
    context.setDeterministicAlgorithms(switches.deterministic, /*warn_only=*/false);
    context.setDeterministicFillUninitializedMemory(false);
    context.setDeterministicCuDNN(switches.deterministic);
    context.setBenchmarkCuDNN(switches.cudnn_benchmark);
    if (gpu < 0) return;
    context.setAllowTF32CuBLAS(switches.matmul_tf32);
    context.setAllowTF32CuDNN(switches.cudnn_tf32);
    context.lazyInitDevice(c10::kCUDA);
    c10::impl::VirtualGuardImpl(c10::kCUDA).setDevice(device_of(gpu));
    if (switches.warn_on_sync) warn_on_sync();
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
