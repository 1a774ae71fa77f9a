// Moves elements between Rust's memory and tensors on any device.
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "readback.h"

// Contiguous elements in host memory.
struct Elements {
  void* data;
  const int64_t* sizes;
  size_t dims;
  int kind;

  at::TensorOptions options() const { return static_cast<at::ScalarType>(kind); }
};

// The stream on which batches go to this process's GPU, beside the computation.
static c10::Stream upload_stream(c10::Device device) {
  static c10::Stream stream =
      c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
  return stream;
}

extern "C" {

// A tensor over `elements`, which calls `release(owner)` once it is no longer used.
char* rp_adopt(Elements elements, void* owner, void (*release)(void*), at::Tensor** out) {
  return guarded([&] {
    auto maker = at::for_blob(elements.data, {elements.sizes, elements.dims});
    *out = new at::Tensor(maker.context(owner, release).options(elements.options()).make_tensor());
  });
}

// Copies `count` arrays to a GPU through pinned memory. It waits for these copies, but not for the
// computation, so any thread may call it and hand the tensors on.
char* rp_upload(const Elements* arrays, size_t count, int gpu, at::Tensor** out) {
  return guarded([&] {
    auto device = device_of(gpu);
    c10::impl::VirtualGuardImpl cuda(device.type());
    cuda.setDevice(device);
    auto stream = upload_stream(device);
    c10::StreamGuard on_stream(stream);
    for (const Elements* array = arrays; array < arrays + count; array++) {
      auto pinned = at::empty({array->sizes, array->dims}, array->options().pinned_memory(true));
      if (pinned.numel() > 0) memcpy(pinned.data_ptr(), array->data, pinned.nbytes());
      auto uploaded = pinned.to(device, /*non_blocking=*/true);
      // Otherwise its memory could go to the next upload while kernels are still to read it.
      cuda.recordDataPtrOnStream(uploaded.storage().data_ptr(), cuda.getDefaultStream(device));
      *out++ = new at::Tensor(uploaded);
    }
    c10::Event copied(device.type());
    copied.record(stream);
    copied.synchronize();
  });
}

// Queues a copy of a tensor that nothing will change any more.
char* rp_readback_start(const at::Tensor* tensor, Readback** out) {
  return guarded([&] {
    auto readback = std::make_unique<Readback>(Readback{*tensor});
    if (auto device = tensor->device(); !device.is_cpu()) {
      auto pinned = at::TensorOptions(tensor->scalar_type()).pinned_memory(true);
      readback->host = at::empty(tensor->sizes(), pinned).copy_(*tensor, /*non_blocking=*/true);
      auto stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
      readback->copied.emplace(device.type()).record(stream);
    }
    *out = readback.release();
  });
}

// Leaves `out` null until the copy has arrived.
char* rp_readback_poll(const Readback* readback, at::Tensor** out) {
  return guarded([&] {
    if (!readback->copied || readback->copied->query()) *out = new at::Tensor(readback->host);
  });
}

void rp_readback_free(Readback* readback) { delete readback; }

// A contiguous copy on the CPU. A GPU writes it straight into pinned memory.
char* rp_download(const at::Tensor* tensor, at::Tensor** out) {
  return guarded([&] {
    c10::NoGradGuard no_grad;
    auto options = at::TensorOptions(tensor->scalar_type()).pinned_memory(tensor->is_cuda());
    *out = new at::Tensor(at::empty(tensor->sizes(), options).copy_(*tensor));
  });
}
}
