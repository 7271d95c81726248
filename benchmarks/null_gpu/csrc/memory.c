/* Device memory is only addresses, and reads back as zeros. Pinned memory is real. */
#include "null_gpu.h"

#define FIRST_ADDRESS (1L << 45)
static long next_address = FIRST_ADDRESS;

static int on_device(const char *pointer) { return (long)pointer >= FIRST_ADDRESS && (long)pointer < next_address; }

int cudaMalloc(long *out, long size) {
  *out = __sync_fetch_and_add(&next_address, (size | 0x1fffff) + 1);
  return check_safe_during_capture();
}

int cudaFree() { return check_safe_during_capture(); }

int cudaMemGetInfo(long *left, long *all) {
  *left = *all = 80L << 30;
  return 0;
}

typedef struct Pinned { char *start; long size; struct Pinned *next; } Pinned;
static Pinned *pinned;

static Pinned *pinned_at(const char *pointer) {
  Pinned *range = pinned;
  while (range && !(pointer >= range->start && pointer < range->start + range->size)) range = range->next;
  return range;
}

int cudaHostRegister(char *start, long size) {
  if (pinned_at(start)) return fail(cudaErrorHostMemoryAlreadyRegistered);
  Pinned *range = malloc(sizeof *range);
  do *range = (Pinned){start, size, pinned};
  while (!__sync_bool_compare_and_swap(&pinned, range->next, range));
  return check_safe_during_capture();
}

int cudaHostUnregister(char *start) {
  Pinned *range = pinned_at(start);
  if (!range) return fail(cudaErrorHostMemoryNotRegistered);
  range->size = 0;
  return check_safe_during_capture();
}

int cudaHostAlloc(char **out, long size) {
  *out = aligned_alloc(4096, (size | 4095) + 1);
  return cudaHostRegister(*out, size);
}

int cudaFreeHost(char *start) {
  int error = cudaHostUnregister(start);
  free(start);
  return error;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *out, char *pointer) {
  enum cudaMemoryType on_host = pinned_at(pointer) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  *out = (struct cudaPointerAttributes){
      .type = on_device(pointer) ? cudaMemoryTypeDevice : on_host,
      .device = current_device,
      .devicePointer = pointer,
      .hostPointer = pointer,
  };
  return 0;
}

/* Triton asks this of each tensor that it is given. */
int cuPointerGetAttribute(char **out, int attribute, char *pointer) {
  *out = pointer;
  return on_device(pointer) ? 0 : cudaErrorInvalidValue;
}

SUCCEEDS(cuPointerGetAttributes)

/* The one exception to the zeros: the last small value sent up can be read back until something is computed.
   So a vote that is summed over the ranks comes out as rank 0 cast it. */
static struct { const char *address; long size; char bytes[256]; } small;

void forget_small_values(void) { small.size = 0; }

int cudaMemcpyAsync(char *to, const char *from, long size, int kind, Stream *stream) {
  const char *route = pinned_at(from) ? "from pinned" : "from pageable";
  if (!on_device(to)) {
    route = "to host";
    if (from == small.address && size <= small.size) memcpy(to, small.bytes, size);
    else memset(to, 0, size);
  } else if (on_device(from)) {
    route = "on device";
    forget_small_values();
  } else if (size <= sizeof small.bytes) {
    small.address = to, small.size = size;
    memcpy(small.bytes, from, size);
  } else {
    forget_small_values();
  }
  return launch(stream, "copy\t%s\t%ld", route, size);
}

int cudaMemcpy(char *to, const char *from, long size, int kind) {
  note("wait\tcopy\n");
  return check_safe_during_capture() ?: cudaMemcpyAsync(to, from, size, kind, NULL);
}

int cudaMemsetAsync(char *to, int value, long size, Stream *stream) {
  forget_small_values();
  return launch(stream, "copy\tfill\t%ld", size);
}
