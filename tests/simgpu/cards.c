/* The cards that SIMGPU_CARD chooses from. */
#include "cards.h"
#include "device.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const Card CARDS[] = {
    /* Round figures, in the proportions of a desktop card. The workloads rest on them. */
    {"default", "Simulated GPU", 8, 16384, {
        [MATRIX_FLOAT] = {2000, 8000}, [MATRIX_TF32] = {2000, 32000}, [MATRIX_HALF] = {2000, 32000},
        [CONVOLUTION_FLOAT] = {2000, 8000}, [CONVOLUTION_TF32] = {2000, 8000}, [CONVOLUTION_HALF] = {2000, 32000},
        [ATTENTION_FLOAT] = {2000, 6000}, [ATTENTION_HALF] = {2000, 24000},
        [ELEMENTWISE] = {2000, 450}, [STRIDED] = {2000, 250}, [REDUCTION] = {2000, 450},
        [NORMALIZATION] = {2000, 300}, [BATCH_NORM] = {2000, 300}, [DEVICE_COPY] = {2000, 600},
        [OTHER] = {2000, 1 / 0.15}}},
};

const Card *card(void) {
  const char *key = getenv("SIMGPU_CARD") ?: CARDS[0].key;
  for (size_t i = 0; i < sizeof CARDS / sizeof *CARDS; i++)
    if (!strcmp(key, CARDS[i].key)) return CARDS + i;
  fprintf(stderr, "simgpu: SIMGPU_CARD=%s names no card. The cards are:", key);
  for (size_t i = 0; i < sizeof CARDS / sizeof *CARDS; i++) fprintf(stderr, " %s", CARDS[i].key);
  fputs("\n", stderr);
  exit(2);
}

void run(void *stream, Kind kind, double work) {
  const Cost *costs = card()->costs;
  double rate = costs[kind].work_per_ns;
  double tflops = kind <= ATTENTION_HALF ? setting("SIMGPU_TFLOPS", 0) : 0;
  if (tflops) rate *= 1000 * tflops / costs[MATRIX_FLOAT].work_per_ns;
  launch(stream, costs[kind].latency_ns + work / rate);
}
