// The calling convention of the bridge: a function returns null, or a message that the caller frees.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>
#include <vector>

template <class Body>
char* guarded(Body&& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    return strdup(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return strdup(error.what());
  } catch (...) {
    return strdup("libtorch threw an unknown exception");
  }
}

// Tensors that Rust lends for one call.
struct Tensors {
  const at::Tensor* const* items;
  size_t count;

  std::vector<at::Tensor> list() const {
    std::vector<at::Tensor> tensors;
    tensors.reserve(count);
    for (size_t i = 0; i < count; i++) tensors.push_back(*items[i]);
    return tensors;
  }
};

// A GPU's number, or -1 for the CPU.
inline c10::Device device_of(int gpu) {
  return gpu < 0 ? c10::Device(c10::kCPU) : c10::Device(c10::kCUDA, gpu);
}
