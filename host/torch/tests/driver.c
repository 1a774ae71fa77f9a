// An NVIDIA driver with one GPU, which counts the references to that GPU's context.
#include <stddef.h>
#include <string.h>

int context_references;
static void* current;

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 13020, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device, int number) { return *device = number, 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = attribute == 75 ? 9 : 0, 0;  // 75 is the major compute capability.
}
int cuDeviceGetName(char* name, int length, int device) { return strcpy(name, "Mock"), 0; }
int cuDeviceGetUuid(unsigned char* uuid, int device) {
  for (int i = 0; i < 16; i++) uuid[i] = 17 * i;
  return 0;
}
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = 4096, 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) {
  return context_references++, *context = &context_references, 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { return context_references--, 0; }
int cuCtxGetCurrent(void** context) { return *context = current, 0; }
int cuCtxSetCurrent(void* context) { return current = context, 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = 1024, *total = 4096, 0; }
