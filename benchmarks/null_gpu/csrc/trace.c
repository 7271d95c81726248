/* The trace, a line of tab-separated fields for each event, and CUDA's errors. */
#include "null_gpu.h"
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

static FILE *trace;

void null_open_trace(const char *path) { trace = fopen(path, "we"); }

void note(const char *format, ...) {
  if (!trace) return;
  va_list fields;
  va_start(fields, format);
  vfprintf(trace, format, fields);
  va_end(fields);
}

void null_note_compilation(const char *name) { note("compilation\t%s\n", name); }

static double seconds(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Ends one span of the trace, and begins the next. */
void null_begin(const char *span) {
  note("begin\t%s\t%.6f\t%.6f\n", span, seconds(CLOCK_PROCESS_CPUTIME_ID), seconds(CLOCK_MONOTONIC));
  if (trace) fflush(trace);
}

static __thread cudaError_t last_error;

int fail(cudaError_t error) { return last_error = error; }
int cudaPeekAtLastError() { return last_error; }

int cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    default: return "an error of the null GPU";
  }
}

int cuGetErrorString(int error, const char **text) {
  *text = cudaGetErrorString(error);
  return 0;
}
