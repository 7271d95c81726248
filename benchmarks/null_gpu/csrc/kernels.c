/* Kernels: torch's own come through the runtime, and Triton's through the driver. */
#include "null_gpu.h"
#include <dlfcn.h>

static int launch_kernel(const char *name, dim3 grid, Stream *stream) {
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535) return fail(cudaErrorInvalidConfiguration);
  forget_small_values();
  return launch(stream, "kernel\t%.300s\t0", name);
}

/* The runtime knows a kernel by the address of its stub on the host. This hash table holds their names. */
#define TABLE_SIZE (1 << 18)
static struct Entry { const void *stub; const char *mangled, *name; } table[TABLE_SIZE];

static struct Entry *entry_of(const void *stub) {
  long place = ((long)stub >> 4) % TABLE_SIZE;
  while (table[place].stub && table[place].stub != stub) place = (place + 1) % TABLE_SIZE;
  return &table[place];
}

static const char *name_of(const void *stub) {
  struct Entry *entry = entry_of(stub);
  if (!entry->name) {
    char *(*demangle)(const char *, char *, size_t *, int *) =
        dlsym(dlopen("libstdc++.so.6", RTLD_LAZY), "__cxa_demangle");
    entry->name = demangle(entry->mangled, NULL, NULL, NULL) ?: entry->mangled;
  }
  return entry->name;
}

void **__cudaRegisterFatBinary() {
  static void *binary;
  return &binary;
}

void __cudaRegisterFunction(void *binary, const void *stub, const char *name) {
  *entry_of(stub) = (struct Entry){stub, name};
}

int __cudaGetKernel(const void **out, const void *stub) {
  *out = stub;
  return 0;
}

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cudaFuncSetAttribute)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 4)

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  int version = compute_capability();
  *out = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return 0;
}

typedef struct { dim3 grid, block; size_t shared_bytes; Stream *stream; } RuntimeLaunch;
static __thread RuntimeLaunch pushed;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, Stream *stream) {
  pushed = (RuntimeLaunch){grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, Stream **stream) {
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *stream = pushed.stream;
  return 0;
}

int cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void *arguments, size_t shared, Stream *stream) {
  return launch_kernel(name_of(stub), grid, stream);
}

int __cudaLaunchKernel(const void *stub, dim3 grid, dim3 block, void *arguments, size_t shared, Stream *stream) {
  return launch_kernel(name_of(stub), grid, stream);
}

int cudaLaunchKernelExC(RuntimeLaunch *call, const void *stub) {
  return launch_kernel(name_of(stub), call->grid, call->stream);
}

/* To the driver, a kernel's handle is its name. Each is loaded once, whether just built or found in a cache. */
CREATES(cuModuleLoad)
CREATES(cuModuleLoadData)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuOccupancyMaxActiveClusters)
SUCCEEDS(cuTensorMapEncodeIm2col)
SUCCEEDS(cuTensorMapEncodeTiled)

int cuModuleGetFunction(char **out, void *module, const char *name) {
  note("compilation\t%s\n", name);
  *out = strdup(name);
  return 0;
}

int cuFuncGetAttribute(int *out, int which) {
  enum { MAX_THREADS = 0, REGISTERS = 4 };
  *out = which == MAX_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
  return 0;
}

typedef struct { dim3 grid, block; unsigned shared_bytes; Stream *stream; } DriverLaunch;

int cuLaunchKernelEx(DriverLaunch *call, const char *name) { return launch_kernel(name, call->grid, call->stream); }

int cuLaunchKernel(const char *name, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                   unsigned block_z, unsigned shared_bytes, Stream *stream) {
  return launch_kernel(name, (dim3){x, y, z}, stream);
}
