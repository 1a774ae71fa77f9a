// Makes c10d's NCCL backend by calling its constructors in libtorch_cuda.so by name.
//
// Its own header needs CUDA's, which torch's wheels do not bring, and the size of its classes
// depends on the NCCL that torch was built with. Everything else goes through `c10d::Backend`. So
// one bridge serves the CPU build and every CUDA build of a torch version.
#include <c10/util/env.h>
#include <dlfcn.h>

#include "group.h"

namespace {

using NcclOptions = c10::intrusive_ptr<c10d::Backend::Options>;

struct NcclConstructors {
  void (*options)(void* self, bool high_priority_stream);
  void (*backend)(void* self, Store, int rank, int ranks, NcclOptions);
};

NcclConstructors find_nccl_constructors() {
  static const char* names[][2] = {
      // c10d::ProcessGroupNCCL, up to torch 2.15.
      {"_ZN4c10d16ProcessGroupNCCL7OptionsC1Eb",
       "_ZN4c10d16ProcessGroupNCCLC1EN3c1013intrusive_ptrINS_5StoreENS1_6detail34intrusive_target_"
       "default_null_typeIS3_EEEEiiNS2_INS0_7OptionsENS5_IS8_EEEE"},
      // c10d::nccl2::ProcessGroupNCCL, which replaced it in 2.16.
      {"_ZN4c10d11NCCLOptionsC1Eb",
       "_ZN4c10d5nccl216ProcessGroupNCCLC1EN3c1013intrusive_ptrINS_5StoreENS2_6detail34intrusive_"
       "target_default_null_typeIS4_EEEEiiNS3_INS_11NCCLOptionsENS6_IS9_EEEE"},
  };
  for (auto [options_name, backend_name] : names) {
    void* options = dlsym(RTLD_DEFAULT, options_name);
    void* backend = dlsym(RTLD_DEFAULT, backend_name);
    if (options && backend) {
      return {reinterpret_cast<decltype(NcclConstructors::options)>(options),
              reinterpret_cast<decltype(NcclConstructors::backend)>(backend)};
    }
  }
  throw std::runtime_error(
      "this libtorch has no NCCL backend that roundpen knows; use a CUDA build of torch from PyPI, "
      "or set trainer.backend = \"gloo\"");
}

// Constructs an object whose only base class is `Base`, and whose size is unknown.
template <class Base, class Construct>
c10::intrusive_ptr<Base> construct(Construct constructor) {
  constexpr size_t room = 1 << 20;  // The real classes take a few kilobytes.
  std::unique_ptr<void, void (*)(void*)> memory(::operator new(room), ::operator delete);
  constructor(memory.get());
  return c10::intrusive_ptr<Base>::unsafe_steal_from_new(static_cast<Base*>(memory.release()));
}

NcclOptions make_nccl_options() {
  auto constructor = find_nccl_constructors().options;
  auto options = construct<c10d::Backend::Options>([&](void* self) { constructor(self, false); });
  TORCH_CHECK(options->backend == "nccl", "NCCL's options are not laid out as roundpen expects");
  return options;
}

}  // namespace

Backend make_nccl(Store store, int rank, int ranks, std::chrono::milliseconds timeout) {
  // By default an NCCL error kills the process, before it can say which rank is missing. With 2 it
  // only ends the collectives, and `rp_group_check` reports it.
  c10::utils::set_env("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2", /*overwrite=*/false);
  auto options = make_nccl_options();
  options->timeout = timeout;
  options->group_name = "roundpen";
  auto constructor = find_nccl_constructors().backend;
  return construct<c10d::Backend>(
      [&](void* self) { constructor(self, std::move(store), rank, ranks, std::move(options)); });
}

// Fails unless this libtorch's NCCL backend can be made. It needs no GPU.
extern "C" char* rp_find_nccl() {
  return guarded([] { make_nccl_options(); });
}
