/* What each kind of work costs on the chosen card. */
#pragma once

/* Work is counted in arithmetic operations, in bytes read and written, or in threads. */
typedef enum {
  MATRIX_FLOAT, MATRIX_TF32, MATRIX_HALF,                /* operations */
  CONVOLUTION_FLOAT, CONVOLUTION_TF32, CONVOLUTION_HALF, /* operations */
  ATTENTION_FLOAT, ATTENTION_HALF,                       /* operations */
  ELEMENTWISE,   /* bytes, in order */
  STRIDED,       /* bytes that are broadcast, transposed, gathered or converted on the way */
  REDUCTION,     /* bytes */
  NORMALIZATION, /* bytes; includes softmax */
  BATCH_NORM,    /* bytes */
  DEVICE_COPY,   /* bytes */
  OTHER,         /* threads */
  KINDS
} Kind;

typedef struct { double latency_ns, work_per_ns; } Cost;
typedef struct { const char *key, *name; int major, memory_mb; Cost costs[KINDS]; } Card;

#pragma GCC visibility push(hidden) /* a preloaded library must not capture such common names */
const Card *card(void);
void run(void *stream, Kind kind, double work); /* launches one kernel */
#pragma GCC visibility pop
