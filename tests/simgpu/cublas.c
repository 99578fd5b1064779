/* cuBLAS: each call lasts as long as its arithmetic would. */
#include "cards.h"
#include "device.h"
#include <stdlib.h>
#include <string.h>

typedef struct { void *stream; int math_mode; } Handle;
typedef struct { Kind kind; double rows, columns, batch; } Matrix;

#define DOUBLE_COST 16 /* a product in double precision counts as this many in single */

static int multiply(void *stream, double m, double n, double k, double batch, Kind kind) {
  int width = kind == MATRIX_HALF ? 2 : 4;
  run_product(stream, kind, 2 * m * n * k * batch, width * (m * k + k * n + m * n) * batch);
  return 0;
}

/* cuBLAS */
static Kind by_type(int type) { return type == 2 || type == 14 ? MATRIX_HALF : MATRIX_FLOAT; }
static Kind by_mode(Handle *h) { return (h->math_mode & 15) == 3 ? MATRIX_TF32 : MATRIX_FLOAT; }
int cublasCreate_v2(Handle **out) { *out = calloc(1, sizeof **out); return 0; }
int cublasSetStream_v2(Handle *h, void *stream) { h->stream = stream; return 0; }
int cublasSetMathMode(Handle *h, int mode) { h->math_mode = mode; return 0; }
int cublasGetMathMode(Handle *h, int *mode) { *mode = h->math_mode; return 0; }
int cublasGetPointerMode_v2(Handle *h, int *mode) { *mode = 0; return 0; }
#define GEMM Handle *h, int ta, int tb, int m, int n, int k, void *alpha, void *a
int cublasSgemm_v2(GEMM) { return multiply(h->stream, m, n, k, 1, by_mode(h)); }
int cublasDgemm_v2(GEMM) { return multiply(h->stream, m, n, k, DOUBLE_COST, MATRIX_FLOAT); }
int cublasGemmEx(GEMM, int type) { return multiply(h->stream, m, n, k, 1, by_type(type)); }
int cublasSgemmEx(GEMM, int type) { return multiply(h->stream, m, n, k, 1, by_type(type)); }
int cublasSgemmStridedBatched(GEMM, int lda, long sa, void *b, int ldb, long sb, void *beta, void *c, int ldc, long sc, int batch) {
  return multiply(h->stream, m, n, k, batch, by_mode(h));
}
int cublasGemmStridedBatchedEx(GEMM, int type, int lda, long sa, void *b, int bt, int ldb, long sb, void *beta, void *c, int ct, int ldc, long sc, int batch) {
  return multiply(h->stream, m, n, k, batch, by_type(type));
}
int cublasSgemv_v2(Handle *h, int t, int m, int n) { return multiply(h->stream, m, 1, n, 1, MATRIX_FLOAT); }
int cublasSdot_v2(Handle *h, int n) { return multiply(h->stream, 1, 1, n, 1, MATRIX_FLOAT); }
int cublasDotEx(Handle *h, int n) { return multiply(h->stream, 1, 1, n, 1, MATRIX_HALF); }
int cublasDdot_v2(Handle *h, int n) { return multiply(h->stream, 1, 1, n, DOUBLE_COST, MATRIX_FLOAT); }
int cublasDgemv_v2(Handle *h, int t, int m, int n) { return multiply(h->stream, m, 1, n, DOUBLE_COST, MATRIX_FLOAT); }
int cublasDgemmStridedBatched(GEMM, int lda, long sa, void *b, int ldb, long sb, void *beta, void *c, int ldc, long sc, int batch) {
  return multiply(h->stream, m, n, k, DOUBLE_COST * batch, MATRIX_FLOAT);
}
NOOP(cublasDestroy_v2) NOOP(cublasSetWorkspace_v2) NOOP(cublasSetPointerMode_v2) NOOP(cublasSetSmCountTarget)

/* cuBLASLt */
int cublasLtMatmulDescCreate(intptr_t *out, int compute_type) { *out = compute_type; return 0; }
int cublasLtMatmulPreferenceCreate(intptr_t *out) { *out = 1; return 0; }
int cublasLtMatrixLayoutCreate(Matrix **out, int type, uint64_t rows, uint64_t columns) {
  *out = malloc(sizeof **out);
  **out = (Matrix){by_type(type), rows, columns, 1};
  return 0;
}
int cublasLtMatrixLayoutSetAttribute(Matrix *m, int attribute, int *value) {
  if (attribute == 5) m->batch = *value; /* BATCH_COUNT */
  return 0;
}
int cublasLtMatrixLayoutDestroy(Matrix *m) { free(m); return 0; }
int cublasLtMatmulAlgoGetHeuristic(void *h, void *op, void *a, void *b, void *c, void *d, void *preference, int wanted, void *results, int *found) {
  memset(results, 0, 96);
  *found = 1;
  return 0;
}
int cublasLtMatmul(void *h, intptr_t compute_type, void *alpha, void *pa, Matrix *a, void *pb, Matrix *b, void *beta, void *pc, Matrix *c, void *pd, Matrix *d, void *algo, void *workspace, size_t size, void *stream) {
  double k = d->rows ? a->rows * a->columns / d->rows : 0;
  return multiply(stream, d->rows, d->columns, k, d->batch, compute_type == 77 /* FAST_TF32 */ ? MATRIX_TF32 : a->kind);
}
NOOP(cublasLtMatmulDescDestroy) NOOP(cublasLtMatmulDescSetAttribute)
NOOP(cublasLtMatmulPreferenceDestroy) NOOP(cublasLtMatmulPreferenceSetAttribute)
