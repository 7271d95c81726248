/* Streams, events, waits and CUDA graphs. What a GPU forbids during a capture fails here too. */
#include "null_gpu.h"
#include <stdarg.h>
#include <stdio.h>

typedef struct { long capture, time, queries; } Event;

/* The device's clock: each launch takes a microsecond, so that timings repeat, and fewer launches win. */
static long launches;

/* The device is as slow as can be: it has done only what the host has waited for. So an event behind that is
   not ready when first asked, and code that would then wait is seen to. A loop that polls still ends. */
static long finished;

/* One capture at a time. */
static struct { Graph *graph; long number; enum cudaStreamCaptureMode mode; int failed; } capture;
static __thread enum cudaStreamCaptureMode thread_mode;
static __thread int began_capture;

static int is_created(Stream *stream) { return (long)stream > 2; } /* the others are default streams */
int is_captured(Stream *stream) { return capture.graph && is_created(stream) && stream->capture == capture.number; }

int launch(Stream *stream, const char *format, ...) {
  char line[400];
  va_list fields;
  va_start(fields, format);
  vsnprintf(line, sizeof line, format, fields);
  va_end(fields);
  int captured = is_captured(stream);
  if (captured && capture.failed) return fail(cudaErrorStreamCaptureInvalidated);
  __sync_fetch_and_add(captured ? &capture.graph->launches : &launches, 1);
  note("%s\t%s\n", captured ? "captured" : "issued", line);
  return 0;
}

static int spoil_capture(void) {
  capture.failed = 1;
  return fail(cudaErrorStreamCaptureUnsupported);
}

/* For the calls that CUDA names "potentially unsafe". A capture in global mode forbids them in every thread. */
int check_safe_during_capture(void) {
  if (!capture.graph || capture.mode == cudaStreamCaptureModeRelaxed) return 0;
  if (thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  int global = capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  return began_capture || global ? spoil_capture() : 0;
}

CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)
SUCCEEDS(cudaStreamDestroy)

int cudaEventDestroy(Event *event) {
  free(event);
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
  *lowest = 0, *highest = -5;
  return 0;
}

int cudaStreamGetPriority(Stream *stream, int *priority) { return *priority = 0; }

int cudaEventRecord(Event *event, Stream *stream) {
  *event = (Event){is_captured(stream) ? capture.number : 0, launches};
  return 0;
}

int cudaEventRecordWithFlags(Event *event, Stream *stream) { return cudaEventRecord(event, stream); }

static int is_captured_event(Event *event) { return capture.graph && event->capture == capture.number; }

int cudaStreamWaitEvent(Stream *stream, Event *event) {
  if (!is_captured_event(event)) return 0;
  if (!is_created(stream)) return spoil_capture();
  stream->capture = capture.number;
  return 0;
}

int cudaEventElapsedTime(float *milliseconds, Event *start, Event *end) {
  *milliseconds = 1e-3 * (1 + end->time - start->time);
  return 0;
}

static int check_event(Event *event) { return is_captured_event(event) ? spoil_capture() : check_safe_during_capture(); }

int cudaEventQuery(Event *event) {
  return check_event(event) ?: event->time > finished && !event->queries++ ? cudaErrorNotReady : 0;
}

int cudaStreamQuery(Stream *stream) { return is_captured(stream) ? spoil_capture() : check_safe_during_capture(); }

int cudaEventSynchronize(Event *event) {
  note("wait\tevent\n");
  if (event->time > finished) finished = event->time;
  return check_event(event);
}

int cudaStreamSynchronize(Stream *stream) {
  note("wait\tstream\n");
  finished = launches;
  return cudaStreamQuery(stream);
}

int cudaDeviceSynchronize() {
  note("wait\tdevice\n");
  finished = launches;
  return capture.graph ? spoil_capture() : 0;
}

int cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = thread_mode;
  thread_mode = *mode, *mode = before;
  return 0;
}

int cudaStreamBeginCapture(Stream *stream, enum cudaStreamCaptureMode mode) {
  if (capture.graph || !is_created(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  note("capture\n");
  stream->capture = ++capture.number;
  capture.mode = mode, capture.failed = 0, capture.graph = calloc(1, sizeof(Graph));
  began_capture = 1;
  return 0;
}

int cudaStreamEndCapture(Stream *stream, Graph **graph) {
  *graph = capture.failed ? NULL : capture.graph;
  capture.graph = NULL, began_capture = 0;
  return *graph ? 0 : fail(cudaErrorStreamCaptureInvalidated);
}

int cudaStreamIsCapturing(Stream *stream, enum cudaStreamCaptureStatus *status) {
  *status = !is_captured(stream) ? cudaStreamCaptureStatusNone
            : capture.failed     ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
  return 0;
}

int cudaStreamGetCaptureInfo(Stream *stream, enum cudaStreamCaptureStatus *status, long *number, Graph **graph) {
  if (number) *number = capture.number;
  if (graph) *graph = capture.graph;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(Graph *graph, void *nodes, long *count) {
  *count = graph->launches;
  return 0;
}

int cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) {
  *executable = graph;
  return 0;
}

int cudaGraphLaunch(Graph *graph, Stream *stream) {
  forget_small_values();
  __sync_fetch_and_add(&launches, graph->launches);
  return launch(stream, "graph\treplay\t%ld", graph->launches);
}

SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
