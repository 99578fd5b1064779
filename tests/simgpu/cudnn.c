/* cuDNN: convolutions by its graph interface, and batch normalization. */
#include "cards.h"
#include "device.h"
#include <cudnn_graph.h>
#include <stdlib.h>
#include <string.h>

#define ENGINES 2 /* the first uses tensor cores; PyTorch passes it over when TF32 is forbidden */

struct cudnnContext { cudaStream_t stream; };
typedef struct { int width, rank; int64_t dims[8], strides[8]; } Tensor;

/* Every descriptor carries all that the ones below it said, so none points to another. */
typedef struct { int type, engine; Tensor own, x, w, y; } Descriptor;

static int width_of(cudnnDataType_t type) {
  return type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16 ? 2 : type == CUDNN_DATA_DOUBLE ? 8 : 4;
}
static double count(const Tensor *tensor) {
  double elements = 1;
  for (int i = 0; i < tensor->rank; i++) elements *= tensor->dims[i];
  return elements;
}
static double bytes(const Tensor *tensor) { return count(tensor) * tensor->width; }

cudnnStatus_t cudnnCreate(cudnnHandle_t *out) { *out = calloc(1, sizeof **out); return 0; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t h, cudaStream_t stream) { h->stream = stream; return 0; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t h, cudaStream_t *stream) { *stream = h->stream; return 0; }

/* Convolutions */
cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *out) {
  Descriptor *descriptor = *out = calloc(1, sizeof *descriptor);
  descriptor->type = type;
  return 0;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) { free(descriptor); return 0; }
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) { return 0; }

static void inherit(Descriptor *to, const Descriptor *from) {
  if (from->w.rank) to->x = from->x, to->w = from->w, to->y = from->y, to->engine = from->engine;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t length, const void *values) {
  Descriptor *d = descriptor;
  Descriptor *const *others = values;
  switch (name) {
    case CUDNN_ATTR_TENSOR_DATA_TYPE: d->own.width = width_of(*(cudnnDataType_t *)values); break;
    case CUDNN_ATTR_TENSOR_DIMENSIONS: memcpy(d->own.dims, values, 8 * (d->own.rank = length)); break;
    case CUDNN_ATTR_TENSOR_STRIDES: memcpy(d->own.strides, values, 8 * length); break;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X: d->x = others[0]->own; break;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW: d->w = others[0]->own; break;
    case CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY:
    case CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY: d->y = others[0]->own; break;
    default:
      for (int i = 0; type == CUDNN_TYPE_BACKEND_DESCRIPTOR && i < length; i++) inherit(d, others[i]);
  }
  return 0;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t *length, void *values) {
  Descriptor *d = descriptor, **others = values;
  int64_t found = 0;
  if (!values) wanted = 0; /* the caller only counts them */
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    found = wanted && wanted < ENGINES ? wanted : ENGINES;
    for (int i = 0; wanted && i < found; i++) inherit(others[i], d), others[i]->engine = i;
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    found = 1;
    if (wanted) inherit(others[0], d);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    found = d->engine == 0;
    if (wanted && found) *(cudnnBackendNumericalNote_t *)values = CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
  } else if (type == CUDNN_TYPE_INT64) {
    found = 1;
    if (wanted) *(int64_t *)values = name == CUDNN_ATTR_ENGINE_GLOBAL_INDEX ? d->engine : 0;
  }
  if (length) *length = found;
  return 0;
}

/* Tensor cores want the channels last. In any other layout, a kernel transposes the tensor first. */
static void transpose(cudnnHandle_t h, const Tensor *tensor) {
  if (tensor->dims[1] > 1 && tensor->strides[1] != 1) run(h->stream, ELEMENTWISE, 2 * bytes(tensor));
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t h, cudnnBackendDescriptor_t plan, cudnnBackendDescriptor_t pointers) {
  Descriptor *d = plan;
  if (!d->w.rank) return CUDNN_STATUS_NOT_SUPPORTED;
  if (d->w.dims[1] == 1 && d->x.dims[1] > 1) { /* depthwise, and so bound by memory */
    run(h->stream, STRIDED, bytes(&d->x) + bytes(&d->y));
    return 0;
  }
  Kind kind = d->w.width == 2 ? CONVOLUTION_HALF : d->w.width == 4 && d->engine == 0 ? CONVOLUTION_TF32 : CONVOLUTION_FLOAT;
  if (kind == CONVOLUTION_HALF) transpose(h, &d->x), transpose(h, &d->w), transpose(h, &d->y);
  double operations = 2 * count(&d->y) * count(&d->w) / d->w.dims[0];
  run_product(h->stream, kind, operations, bytes(&d->x) + bytes(&d->w) + bytes(&d->y));
  return 0;
}

/* Batch normalization */
int cudnnCreateTensorDescriptor(Tensor **out) { *out = calloc(1, sizeof **out); return 0; }
int cudnnDestroyTensorDescriptor(Tensor *tensor) { free(tensor); return 0; }
int cudnnSetTensorNdDescriptor(Tensor *tensor, int type, int rank, int *dims) {
  tensor->width = width_of(type), tensor->rank = rank;
  for (int i = 0; i < rank; i++) tensor->dims[i] = dims[i];
  return 0;
}
static int normalize(cudnnHandle_t h, Tensor *x, int passes) { run(h->stream, BATCH_NORM, passes * bytes(x)); return 0; }
int cudnnBatchNormalizationForwardTrainingEx(cudnnHandle_t h, int mode, int ops, void *alpha, void *beta, Tensor *x) { return normalize(h, x, 3); }
int cudnnBatchNormalizationForwardInference(cudnnHandle_t h, int mode, void *alpha, void *beta, Tensor *x) { return normalize(h, x, 2); }
int cudnnBatchNormalizationBackwardEx(cudnnHandle_t h, int mode, int ops, void *a, void *b, void *c, void *d, Tensor *x) { return normalize(h, x, 5); }
#define NORMALIZATION_ARGUMENTS void *h, int mode, int ops, void *a, void *b
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(NORMALIZATION_ARGUMENTS, void *c, void *d, void *e, size_t *size) { *size = 0; return 0; }
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(NORMALIZATION_ARGUMENTS, void *c, void *d, void *e, void *f, void *g, size_t *size) { *size = 0; return 0; }
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(NORMALIZATION_ARGUMENTS, size_t *size) { *size = 0; return 0; }

int cudnnCreateRNNDescriptor(void) { return CUDNN_STATUS_NOT_SUPPORTED; /* turn cuDNN off for recurrent layers */ }
int cudnnCreateDropoutDescriptor(void) { return cudnnCreateRNNDescriptor(); }
