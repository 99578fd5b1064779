/* How much work one of PyTorch's own kernels does, read from its name, grid and arguments. */
#define _GNU_SOURCE
#include "kernels.h"
#include "cards.h"
#include "device.h"
#include <dlfcn.h>
#include <fnmatch.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define BACKWARD_ATTENTION 2.5 /* five products, against the forward pass's two */

typedef struct Kernel Kernel;
typedef struct { const Kernel *kernel; dim3 grid, block; void **args; } Call;

/* Work is `passes` times the size, which `measure` gives or else `factors` does. Each character of
   `factors` is a number to multiply: a hexadecimal digit is the integer argument at that position,
   `x` the grid's width and `t` the number of threads. */
typedef struct {
  const char *pattern;
  Kind kind;
  double passes;
  const char *factors;
  double (*measure)(const Call *);
} Rule;

struct Kernel {
  const void *function;
  const char *name; /* demangled */
  const Rule *rule;
  int width;    /* bytes in an element */
  int operands; /* tensors read or written */
};

static int int_at(const void *start, size_t offset) { return *(int *)((char *)start + offset); }
static int number_after(const char *text, const char *prefix, int fallback) {
  const char *found = strstr(text, prefix);
  return found ? atoi(found + strlen(prefix)) : fallback;
}

static double product(const Call *call, const char *factors) {
  dim3 grid = call->grid, block = call->block;
  double result = 1;
  for (const char *c = factors; *c; c++) {
    if (*c == 'x') result *= grid.x;
    else if (*c == 't') result *= (double)grid.x * grid.y * grid.z * block.x * block.y * block.z;
    else result *= *(unsigned *)call->args[*c <= '9' ? *c - '0' : *c - 'a' + 10];
  }
  return result;
}

/* Sizes in bytes */
static double elementwise(const Call *call) { return product(call, "0") * call->kernel->operands * call->kernel->width; }
static double gathered(const Call *call) { return product(call, "34"); }

static double accessor(const Call *call, int rank) { /* a pointer, then the sizes */
  double bytes = call->kernel->width;
  for (int i = 0; i < rank; i++) bytes *= int_at(call->args[0], 8 + 4 * i);
  return bytes;
}
static double accessor_3d(const Call *call) { return accessor(call, 3); }
static double accessor_4d(const Call *call) { return accessor(call, 4); }

/* ReduceConfig follows a functor of unknown size, and is recognised by its copy of the block's shape. */
static double reduced(const Call *call) {
  enum { INPUTS = 1, OUTPUTS = 2, WIDTH = 11, HEIGHT = 12, THREADS = 13, LONGEST_FUNCTOR = 32 };
  dim3 block = call->block;
  const unsigned *first = call->args[0];
  for (const unsigned *config = first; config < first + LONGEST_FUNCTOR; config++)
    if (config[WIDTH] == block.x && config[HEIGHT] == block.y && config[THREADS] == block.x * block.y)
      return (config[INPUTS] + 1.0) * config[OUTPUTS] * call->kernel->width;
  return 0;
}

/* CatArrInputTensorMetadata holds arrays of pointers, offsets, sizes and element counts. */
static double concatenated(const Call *call) {
  int capacity = strstr(call->kernel->name, ", 64, 64>") ? 64 : 128;
  double elements = 0;
  for (unsigned i = 0; i < call->grid.y; i++) elements += int_at(call->args[1], 16 * capacity + 4 * i);
  return elements * call->kernel->width;
}

/* The metadata of MultiTensorApply.cuh: `depth` lists of pointers, the tensors' lengths, perhaps a
   scalar or a step counter for each, and then each block's tensor and chunk. */
static double tensor_lists(const Call *call) {
  enum { CHUNK = 65536, BLOCKS = 2240 };
  static const int CAPACITY[] = {0, 770, 448, 336, 252, 210};
  const char *name = call->kernel->name, *metadata = strstr(name, "Metadata<");
  int depth = strchr(metadata, '>')[-1] - '0';
  if (depth < 1 || depth > 5) return 0; /* complex scalars */
  int scalars = strstr(name, "ScalarListMetadata") != 0;
  int capacity = scalars && depth == 1 ? 672 : CAPACITY[depth];
  int extra = scalars ? (call->kernel->width == 8 ? 8 : 4) : strstr(name, "FusedOptimizerTensorList") ? 8 : 0;
  const int64_t *lengths = (int64_t *)call->args[0] + depth * capacity;
  const uint16_t *tensors = (void *)((char *)(lengths + capacity) + extra * capacity);
  const int32_t *chunks = (void *)(tensors + BLOCKS);
  double elements = 0;
  for (unsigned block = 0; block < call->grid.x; block++) {
    int64_t left = lengths[tensors[block] % capacity] - (int64_t)chunks[block] * CHUNK;
    elements += left < 0 || left > CHUNK ? CHUNK : left;
  }
  const char *functor = strstr(name, "Functor<");
  int in_place = functor && !strncmp(strchr(functor, '>') - 3, ", 0", 3); /* the result goes to list 0 */
  int passes = strstr(name, "MathFunctor") ? 2 * depth - 1 /* a fused optimizer writes all but the gradient */
             : strstr(name, "LpNormFunctor") ? 1 : depth + in_place;
  return elements * passes * call->kernel->width;
}

/* Sizes in operations. The offsets are those of each kernel's Params. */
static double attention(double heads, double queries, double keys, double head_width, int causal) {
  return 4 * heads * queries * keys * head_width / (causal ? 2 : 1);
}
static double flash(const Call *call) {
  enum { HEADS = 96, BATCH = 176, QUERIES = 180, KEYS = 184, WIDTH = 192, RIGHT_WINDOW = 392 };
  const void *p = call->args[0];
  double heads = (double)int_at(p, BATCH) * int_at(p, HEADS);
  return attention(heads, int_at(p, QUERIES), int_at(p, KEYS), int_at(p, WIDTH), int_at(p, RIGHT_WINDOW) == 0);
}
static double efficient(const Call *call, size_t sizes, size_t mask) {
  const int *size = (int *)((char *)call->args[0] + sizes); /* of a key, of a value, queries, keys */
  int causal = ((char *)call->args[0])[mask];
  return attention((double)call->grid.y * call->grid.z, size[2], size[3], (size[0] + size[1]) / 2.0, causal);
}
static double efficient_forward(const Call *call) { return efficient(call, 96, 116); }
static double efficient_backward(const Call *call) { return efficient(call, 144, 168); }

/* The first rule that matches applies. */
static const Rule RULES[] = {
    {"*::vectorized_elementwise_kernel<*float16_copy_kernel*", ELEMENTWISE, 1.5, "0"},
    {"*::vectorized*_elementwise_kernel<*", ELEMENTWISE, 1, .measure = elementwise},
    {"*distribution_elementwise*", STRIDED, 1, "0"},
    {"*::unrolled_elementwise_kernel*", STRIDED, 1, .measure = elementwise},
    {"*::elementwise_kernel<*", STRIDED, 1, .measure = elementwise},
    {"*fused_dropout_kernel*", ELEMENTWISE, 2.25, "3"},
    {"*multi_tensor_apply_kernel<*Metadata<*", ELEMENTWISE, 1, .measure = tensor_lists},
    {"*::reduce_kernel<*", REDUCTION, 1, .measure = reduced},
    {"*CatArrayBatchedCopy<*", STRIDED, 2, .measure = concatenated},
    {"*CatArrayBatchedCopy_*", ELEMENTWISE, 2, .measure = concatenated},

    {"*vectorized_layer_norm_kernel*", NORMALIZATION, 2, "x0"},
    {"*RowwiseMomentsCUDAKernel*(long, long,*", NORMALIZATION, 1, "01"},
    {"*RowwiseMomentsCUDAKernel*", NORMALIZATION, 1, "x0"},
    {"*LayerNormForwardCUDAKernel*", NORMALIZATION, 2, "01"},
    {"*layer_norm_grad_input_kernel*", NORMALIZATION, 3, "x6"},
    {"*GammaBetaBackwardCUDAKernelTemplate*", NORMALIZATION, 2, "01"},
    {"*ComputeInternalGradientsCUDAKernel*", NORMALIZATION, 2, "x0"},
    {"*softmax_warp_forward*", NORMALIZATION, 2, "24"},
    {"*softmax_warp_backward*", NORMALIZATION, 3, "35"},
    {"*cunn_SpatialSoftMaxForward*", NORMALIZATION, 2, "234"},
    {"*cunn_SpatialSoftMaxBackward*", NORMALIZATION, 3, "345"},
    {"*cunn_SoftMaxForward*", NORMALIZATION, 2, "x2"},
    {"*cunn_SoftMaxBackward*", NORMALIZATION, 3, "x3"},
    {"*batch_norm_collect_statistics_channels_last*", BATCH_NORM, 1, "56"},
    {"*batch_norm_transform_input_channels_last*", BATCH_NORM, 2, "78"},
    {"*batch_norm_backward_reduce_channels_last*", BATCH_NORM, 2, "ab"},
    {"*batch_norm_backward_elemt_channels_last*, float, int, int)", BATCH_NORM, 3, "9a"},
    {"*batch_norm_collect_statistics_kernel*", BATCH_NORM, 1, .measure = accessor_3d},
    {"*batch_norm_transform_input_kernel*", BATCH_NORM, 2, .measure = accessor_3d},
    {"*batch_norm_backward_kernel*", BATCH_NORM, 5, .measure = accessor_3d},

    {"*flash_fwd_kernel<*", ATTENTION_HALF, 1, .measure = flash},
    {"*flash_fwd_splitkv_kernel<*", ATTENTION_HALF, 1, .measure = flash},
    {"*flash_bwd_dq_dk_dv*", ATTENTION_HALF, BACKWARD_ATTENTION, .measure = flash},
    {"*fmha_cutlassF_f32*", ATTENTION_FLOAT, 1, .measure = efficient_forward},
    {"*fmha_cutlassF_*", ATTENTION_HALF, 1, .measure = efficient_forward},
    {"*fmha_cutlassB_f32*", ATTENTION_FLOAT, BACKWARD_ATTENTION, .measure = efficient_backward},
    {"*fmha_cutlassB_*", ATTENTION_HALF, BACKWARD_ATTENTION, .measure = efficient_backward},

    {"*vectorized_gather_kernel*", ELEMENTWISE, 2, .measure = gathered},
    {"*embedding_backward_feature_kernel*", STRIDED, 3, "34"},
    {"*compute_grad_weight<*", STRIDED, 1, "34"},
    {"*sum_and_scatter<*", STRIDED, 2, "x2"},
    {"*indexing_backward_kernel*", STRIDED, 3, "45"},
    /* Pooling by two: the large tensor, a quarter as many values, and their 64-bit indices. */
    {"*max_pool_forward_nhwc*", STRIDED, 1.75, "1234"},
    {"*max_pool_forward_nchw*", STRIDED, 4 * 1.75, "0"},
    {"*max_pool_backward_n*", STRIDED, 1.75, "2345"},
    {"*conv_depthwise2d_*", STRIDED, 2, .measure = accessor_4d},
    {"*", OTHER, 1, "t"},
};

/* The first type in a kernel's name is that of its elements, unless it applies a lambda that names its own. */
static int element_width(const char *name) {
  static const struct { const char *name; int width; } TYPES[] = {
      {"BFloat16", 2}, {"Half", 2}, {"float", 4}, {"double", 8}, {"long", 8}, {"<int", 4}, {"bool", 1},
      {"signed char", 1}, {"OpaqueType<1", 1}, {"OpaqueType<2", 2}, {"OpaqueType<4", 4}, {"OpaqueType<8", 8}};
  const char *start = strchr(name, '<') ?: name;
  if (strstr(name, "ScalarListMetadata<")) start = strstr(name, "Functor<") ?: start; /* past the scalars' type */
  if (strstr(name, "elementwise_kernel<"))
    for (const char *lambda = name; (lambda = strstr(lambda, "{lambda(")); lambda++)
      if (lambda[8] != ')' && strncmp(lambda + 8, "int", 3)) {
        if (!memmem(name, lambda - name, "Functor<", 8)) start = lambda;
        break;
      }
  for (; *start; start++)
    for (size_t i = 0; i < LENGTH(TYPES); i++)
      if (!strncmp(start, TYPES[i].name, strlen(TYPES[i].name))) return TYPES[i].width;
  return 4;
}

static struct { const void *function; const char *name; } registered[1 << 17];
static size_t registered_count;

void register_kernel(const void *function, const char *mangled_name) {
  if (registered_count < LENGTH(registered)) registered[registered_count++] = (typeof(*registered)){function, mangled_name};
}

static Kernel describe(const void *function) {
  char *(*demangle)(const char *, char *, size_t *, int *) = dlsym(dlopen("libstdc++.so.6", RTLD_LAZY), "__cxa_demangle");
  const char *name = "";
  for (size_t i = 0; i < registered_count; i++)
    if (registered[i].function == function) name = registered[i].name;
  name = demangle(name, 0, 0, 0) ?: name;
  const Rule *rule = RULES;
  while (fnmatch(rule->pattern, name, 0)) rule++;
  /* A strided kernel does not count its operands. Most have one full input, and broadcast the other. */
  return (Kernel){function, name, rule, element_width(name), number_after(name, "std::array<char*, ", 2)};
}

/* Kernels are described on their first launch, and kept in a hash table. */
static const Kernel *look_up(const void *function) {
  static Kernel known[8191];
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  size_t slot = (uintptr_t)function % LENGTH(known);
  while (known[slot].function && known[slot].function != function) slot = (slot + 1) % LENGTH(known);
  if (!known[slot].function) known[slot] = describe(function);
  pthread_mutex_unlock(&lock);
  return known + slot;
}

void run_kernel(const void *function, dim3 grid, dim3 block, void **args, void *stream) {
  Call call = {look_up(function), grid, block, args};
  const Rule *rule = call.kernel->rule;
  int unit = rule->kind == OTHER ? 1 : call.kernel->width;
  double size = rule->measure ? rule->measure(&call) : product(&call, rule->factors) * unit;
  run(stream, rule->kind, rule->passes * size);
}
