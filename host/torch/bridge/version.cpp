// Refuses a libtorch of another version, whose classes would be laid out differently.
#include <dlfcn.h>
#include <torch/version.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

// It runs before any other initializer can call libtorch. For the loader to come this far with a
// libtorch that lacks a function, the bridge must be linked with `-z lazy`.
__attribute__((constructor(101))) static void refuse_another_libtorch() {
  void* abi = dlsym(RTLD_DEFAULT, "aoti_torch_abi_version");
  uint64_t version = abi ? reinterpret_cast<uint64_t (*)()>(abi)() : 0;
  int major = version >> 56, minor = version >> 48 & 0xff;
  if (major == TORCH_VERSION_MAJOR && minor == TORCH_VERSION_MINOR) return;

  char found[32] = "an older one";
  if (abi) snprintf(found, sizeof found, "%d.%d", major, minor);
  Dl_info library{};
  dladdr(abi ? abi : dlsym(RTLD_DEFAULT, "aoti_torch_device_type_cpu"), &library);
  fprintf(stderr,
          "error: roundpen is built for libtorch %d.%d, but %s is %s; install that version of "
          "torch, or put its lib folder first in LD_LIBRARY_PATH\n",
          TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR,
          library.dli_fname ? library.dli_fname : "the one that loaded", found);
  _Exit(2);
}

extern "C" const char* rp_torch_version() { return TORCH_VERSION; }
