/* The device, as the CUDA runtime and driver describe it: an H100. */
#define _GNU_SOURCE
#include "null_gpu.h"
#include <dlfcn.h>

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
int compute_capability(void) { return setting("NULL_GPU_CAPABILITY", 90); }

__thread int current_device;

GIVES(cudaGetDeviceCount, int, setting("NULL_GPU_COUNT", 1))
GIVES(cuDeviceGetCount, int, setting("NULL_GPU_COUNT", 1))
GIVES(cudaGetDevice, int, current_device)
GIVES(cuCtxGetDevice, int, current_device)
GIVES(cuDeviceGet, int, 0)
GIVES(cuCtxGetCurrent, long, 64)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cuDriverGetVersion, int, 13000)
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)

int cudaSetDevice(int device) {
  current_device = device;
  return 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0, *active = 1;
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, long flags, int *missing) {
  *out = dlsym(RTLD_DEFAULT, name);
  if (missing) *missing = !*out;
  return 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .name = "NVIDIA H100 80GB HBM3",
      .major = compute_capability() / 10,
      .minor = compute_capability() % 10,
      .totalGlobalMem = 80L << 30,
      .l2CacheSize = 50 << 20,
      .memoryBusWidth = 5120,
      .multiProcessorCount = 132,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = compute_capability() < 80 ? 65536 : 232448,
      .sharedMemPerMultiprocessor = compute_capability() < 80 ? 65536 : 233472,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
  };
  return 0;
}

static int attribute(enum cudaDeviceAttr which) {
  struct cudaDeviceProp device;
  cudaGetDeviceProperties(&device);
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return device.major;
    case cudaDevAttrComputeCapabilityMinor: return device.minor;
    case cudaDevAttrMultiProcessorCount: return device.multiProcessorCount;
    case cudaDevAttrWarpSize: return device.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return device.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return device.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return device.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock: return device.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return device.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return device.sharedMemPerMultiprocessor;
    default: return 65536;
  }
}

int cudaDeviceGetAttribute(int *out, int which) {
  *out = attribute(which);
  return 0;
}

int cuDeviceGetAttribute(int *out, int which) { return cudaDeviceGetAttribute(out, which); }
