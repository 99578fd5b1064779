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

/* A kernel takes its latency, plus its work at one rate, plus the bytes of a product's operands at another.
   The last term is left out if its rate is zero. */
typedef struct { double latency_ns, work_per_ns, operand_bytes_per_ns; } Cost;
typedef struct { const char *key; int memory_mb; Cost costs[KINDS]; } Card;

#pragma GCC visibility push(hidden) /* a preloaded library must not capture such common names */
const Card *card(void);
void run(void *stream, Kind kind, double work); /* launches one kernel */
void run_product(void *stream, Kind kind, double operations, double operand_bytes);
#pragma GCC visibility pop
