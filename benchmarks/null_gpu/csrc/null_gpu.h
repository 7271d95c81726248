/* What the parts of the null GPU share.

   Only NVIDIA's types are included, not its prototypes, so each function names just the arguments it reads. */
#pragma once
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>
#include <vector_types.h>

/* A function that succeeds and does nothing, one that gives a value, and one that gives a new handle. */
#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *out) { *out = (type)(value); return 0; }
#define CREATES(name) GIVES(name, void *, calloc(1, 64))

typedef struct { long launches; } Graph;
typedef struct { long capture; } Stream; /* the number of the last capture that it joined */

/* trace.c */
void note(const char *format, ...);
int fail(cudaError_t error);

/* streams.c */
int launch(Stream *stream, const char *format, ...);
int is_captured(Stream *stream);
int check_safe_during_capture(void);

/* memory.c */
void forget_small_values(void);

/* device.c */
extern __thread int current_device;
int compute_capability(void);
