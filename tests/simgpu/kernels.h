/* The kernels that PyTorch brings along, as opposed to those of cuBLAS and cuDNN. */
#pragma once
#include <vector_types.h>

void register_kernel(const void *function, const char *mangled_name);
void run_kernel(const void *function, dim3 grid, dim3 block, void **args, void *stream);
