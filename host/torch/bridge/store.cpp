// c10d's key-value store, where ranks meet and watch each other.
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "group.h"

static std::vector<uint8_t> bytes_of(const char* text) { return {text, text + strlen(text)}; }

static char* text_of(const std::vector<uint8_t>& bytes) {
  return strdup(std::string(bytes.begin(), bytes.end()).c_str());
}

extern "C" {

// `listener` is a listening socket to serve on, or -1.
char* rp_store_open(const char* host, uint16_t port, bool serves, int listener, int64_t timeout_ms,
                    Store** out) {
  return guarded([&] {
    c10d::TCPStoreOptions options;
    options.port = port;
    options.isServer = serves;
    options.waitWorkers = false;
    options.timeout = std::chrono::milliseconds(timeout_ms);
    if (listener >= 0) options.masterListenFd = listener;
    *out = new Store(c10::make_intrusive<c10d::TCPStore>(host, options));
  });
}

char* rp_store_close(Store* store) {
  return guarded([&] { delete store; });
}

char* rp_store_set(const Store* store, const char* key, const char* value) {
  return guarded([&] { (*store)->set(key, bytes_of(value)); });
}

// Leaves `out` null if the key is not set.
char* rp_store_get(const Store* store, const char* key, char** out) {
  return guarded([&] {
    if ((*store)->check({key})) *out = text_of((*store)->get(key));
  });
}

// Sets the key unless it is set, and gives its value.
char* rp_store_claim(const Store* store, const char* key, const char* value, char** out) {
  return guarded([&] {
    *out = text_of((*store)->compareSet(key, std::vector<uint8_t>(), bytes_of(value)));
  });
}

char* rp_store_add(const Store* store, const char* key, int64_t amount, int64_t* out) {
  return guarded([&] { *out = (*store)->add(key, amount); });
}
}
