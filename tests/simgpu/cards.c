/* The cards that SIMGPU_CARD chooses from. */
#include "cards.h"
#include "device.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const Card CARDS[] = {
    /* Round figures, in the proportions of a desktop card. The workloads rest on them. */
    {"default", 16384, {
        [MATRIX_FLOAT] = {2000, 8000}, [MATRIX_TF32] = {2000, 32000}, [MATRIX_HALF] = {2000, 32000},
        [CONVOLUTION_FLOAT] = {2000, 8000}, [CONVOLUTION_TF32] = {2000, 8000}, [CONVOLUTION_HALF] = {2000, 32000},
        [ATTENTION_FLOAT] = {2000, 6000}, [ATTENTION_HALF] = {2000, 24000},
        [ELEMENTWISE] = {2000, 450}, [STRIDED] = {2000, 250}, [REDUCTION] = {2000, 450},
        [NORMALIZATION] = {2000, 300}, [BATCH_NORM] = {2000, 300}, [DEVICE_COPY] = {2000, 600},
        [OTHER] = {2000, 1 / 0.15}}},

    /* `benchmarks/card_profiles.py --fit` prints the fitted costs, and README.md credits the recordings. The assumed
       costs are of kinds that the recordings lack: round figures, from the card's peak rates and its fitted kinds. */
    {"h100", 81079, {
        /* fitted */
        [MATRIX_HALF] = {5890, 989000, 3160}, [ATTENTION_HALF] = {7420, 105000}, [ELEMENTWISE] = {1500, 3110},
        [STRIDED] = {2780, 1920},
        /* assumed */
        [MATRIX_FLOAT] = {5000, 55000, 2000}, [MATRIX_TF32] = {5000, 490000, 2000},
        [CONVOLUTION_FLOAT] = {10000, 55000, 2000}, [CONVOLUTION_TF32] = {10000, 490000, 2000},
        [CONVOLUTION_HALF] = {10000, 980000, 2000}, [ATTENTION_FLOAT] = {7000, 25000},
        [REDUCTION] = {3000, 3000}, [NORMALIZATION] = {3000, 1500}, [BATCH_NORM] = {3000, 2400},
        [DEVICE_COPY] = {1500, 3000}, [OTHER] = {1500, 45}}},
    {"a100", 40536, {
        /* fitted */
        [MATRIX_FLOAT] = {10900, 12200, 3500}, [MATRIX_TF32] = {7760, 136000, 958}, [ELEMENTWISE] = {3420, 2200},
        [REDUCTION] = {6590, 1370}, [NORMALIZATION] = {5800, 1080},
        /* assumed */
        [MATRIX_HALF] = {8000, 280000, 1000}, [CONVOLUTION_FLOAT] = {15000, 19000, 1200},
        [CONVOLUTION_TF32] = {15000, 140000, 1200}, [CONVOLUTION_HALF] = {15000, 280000, 1200},
        [ATTENTION_FLOAT] = {8000, 15000}, [ATTENTION_HALF] = {8000, 65000},
        [STRIDED] = {3500, 1000}, [BATCH_NORM] = {3500, 1200}, [DEVICE_COPY] = {3500, 1500}, [OTHER] = {3500, 25}}},
    {"v100", 32505, {
        /* fitted */
        [CONVOLUTION_FLOAT] = {0, 15700, 859}, [ELEMENTWISE] = {842, 942}, [BATCH_NORM] = {0, 737},
        [CONVOLUTION_TF32] = {0, 15700, 859},
        /* assumed; this card has no TF32 */
        [MATRIX_FLOAT] = {8000, 15000, 900}, [MATRIX_TF32] = {8000, 15000, 900}, [MATRIX_HALF] = {8000, 110000, 900},
        [CONVOLUTION_HALF] = {30000, 90000, 900}, [ATTENTION_FLOAT] = {8000, 7000}, [ATTENTION_HALF] = {8000, 25000},
        [STRIDED] = {2000, 500}, [REDUCTION] = {4000, 750}, [NORMALIZATION] = {4000, 550},
        [DEVICE_COPY] = {2000, 800}, [OTHER] = {2000, 13}}},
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

static __thread struct { double launches, work, operand_bytes; } totals[KINDS];

/* For benchmarks/card_profiles.py: what a thread has launched of one kind since it last asked. */
void simgpu_take_work(Kind kind, double out[3]) {
  memcpy(out, totals + kind, sizeof *totals);
  memset(totals + kind, 0, sizeof *totals);
}

void run_product(void *stream, Kind kind, double work, double operand_bytes) {
  const Cost *costs = card()->costs;
  Cost cost = costs[kind];
  double tflops = kind <= ATTENTION_HALF ? setting("SIMGPU_TFLOPS", 0) : 0;
  if (tflops) cost.work_per_ns *= 1000 * tflops / costs[MATRIX_FLOAT].work_per_ns;
  double duration = cost.latency_ns + work / cost.work_per_ns;
  if (cost.operand_bytes_per_ns) duration += operand_bytes / cost.operand_bytes_per_ns;
  totals[kind].launches++, totals[kind].work += work, totals[kind].operand_bytes += operand_bytes;
  launch(stream, duration);
}

void run(void *stream, Kind kind, double work) { run_product(stream, kind, work, 0); }
