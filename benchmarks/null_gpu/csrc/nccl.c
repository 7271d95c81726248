/* Collectives, each with this rank's bytes and their alignment. No other rank is ever waited for. */
#include "null_gpu.h"

static const int ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}; /* by ncclDataType_t */

static int collective(Stream *stream, const char *name, long count, int type, long addresses) {
  long bits = addresses | 16;
  return launch(stream, "collective\t%s\t%ld\t%ld", name, count * ELEMENT_BYTES[type], bits & -bits);
}

/* The next rank's part begins `count` elements further on, so that distance must be aligned too. */
static int partitioned(Stream *stream, const char *name, long count, int type, long addresses) {
  return collective(stream, name, count, type, addresses | count * ELEMENT_BYTES[type]);
}

int ncclAllReduce(long in, long out, long count, int type, int operation, void *group, Stream *stream) {
  return collective(stream, "all_reduce", count, type, in | out);
}

int ncclReduce(long in, long out, long count, int type, int operation, int root, void *group, Stream *stream) {
  return collective(stream, "reduce", count, type, in | out);
}

int ncclReduceScatter(long in, long out, long count, int type, int operation, void *group, Stream *stream) {
  return partitioned(stream, "reduce_scatter", count, type, in | out);
}

int ncclAllGather(long in, long out, long count, int type, void *group, Stream *stream) {
  return partitioned(stream, "all_gather", count, type, in | out);
}

int ncclBroadcast(long in, long out, long count, int type, int root, void *group, Stream *stream) {
  return collective(stream, "broadcast", count, type, in | out);
}

int ncclBcast(long buffer, long count, int type, int root, void *group, Stream *stream) {
  return collective(stream, "broadcast", count, type, buffer);
}

int ncclGather(long in, long out, long count, int type, int root, void *group, Stream *stream) {
  return partitioned(stream, "gather", count, type, in | out);
}

int ncclSend(long buffer, long count, int type, int peer, void *group, Stream *stream) {
  return collective(stream, "send", count, type, buffer);
}

int ncclRecv(long buffer, long count, int type, int peer, void *group, Stream *stream) {
  return collective(stream, "receive", count, type, buffer);
}

typedef struct { int size; } Group;

int ncclCommInitRankConfig(Group **out, int size) {
  *out = malloc(sizeof(Group));
  (*out)->size = size;
  return 0;
}

int ncclCommInitRankScalable(Group **out, int size) { return ncclCommInitRankConfig(out, size); }
int ncclCommSplit(Group *parent, int colour, int key, Group **out) { return ncclCommInitRankConfig(out, parent->size); }
int ncclCommUserRank(Group *group, int *rank) { return *rank = 0; }
int ncclCommGetAsyncError(Group *group, int *error) { return *error = 0; }

int ncclCommCount(Group *group, int *size) {
  *size = group->size;
  return 0;
}

SUCCEEDS(ncclGetUniqueId)
SUCCEEDS(ncclGroupStart)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclCommAbort)
SUCCEEDS(ncclCommDestroy)
SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclCommRegister)
SUCCEEDS(ncclCommDeregister)
