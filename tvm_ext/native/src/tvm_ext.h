/* Runs a model that tvm_ext compiled, from C or C++. Link with -ltvm_ext.
 *
 * Threads may run models at once, also the same one, and share one pool of workers. A forked child
 * may go on using a model for the CPU.
 */
#ifndef TVM_EXT_H_
#define TVM_EXT_H_

#include <stddef.h>
#include <stdint.h>

#define TVM_EXT_API_VERSION 2
#define TVM_EXT_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct TvmExtModel TvmExtModel;

/* An input or output: dense and row-major. It belongs to the model and lasts until that closes.
 * Named sizes have their typical values here. */
typedef struct TvmExtTensorInfo {
  const char* name;
  const char* dtype; /* As NumPy spells it: "float32", "uint8", ... */
  int ndim;
  const int64_t* shape;
  size_t bytes;
} TvmExtTensorInfo;

/* NULL on failure, as when this CPU lacks instructions that the model uses.
 * A model is native code: open only those that you trust. */
TVM_EXT_API TvmExtModel* tvm_ext_open(const char* path);

/* "cpu", or the name of the GPU. The variable TVM_EXT_OPENCL_DEVICE chooses an OpenCL device, by
 * its number or a part of its name; CUDA takes its first. NULL if the model is NULL. */
TVM_EXT_API const char* tvm_ext_device_name(const TvmExtModel* model);

/* -1 if the model is NULL. */
TVM_EXT_API int tvm_ext_num_inputs(const TvmExtModel* model);
TVM_EXT_API int tvm_ext_num_outputs(const TvmExtModel* model);

/* NULL if there is no such tensor. */
TVM_EXT_API const TvmExtTensorInfo* tvm_ext_input(const TvmExtModel* model, int index);
TVM_EXT_API const TvmExtTensorInfo* tvm_ext_output(const TvmExtModel* model, int index);

/* Takes one buffer of `bytes` bytes, aligned in any way, for each input and each output.
 * Returns 0, or -1 on failure. Only runs that overlap need new memory for their tensors. */
TVM_EXT_API int tvm_ext_run(TvmExtModel* model, const void* const* inputs, void* const* outputs);

/* For a model with named sizes; one without takes just its own shapes. `input_shapes` has `ndim`
 * sizes for each input. Both keep no state, so threads may use other shapes at once, and both
 * return 0, or -1 on failure, as when the shapes break one of the model's rules.
 *
 * The first writes `ndim` sizes for each output. The second is tvm_ext_run for buffers of those
 * shapes. It keeps the memory of the largest run so far. */
TVM_EXT_API int tvm_ext_output_shapes(const TvmExtModel* model, const int64_t* const* input_shapes,
                                      int64_t* const* output_shapes);
TVM_EXT_API int tvm_ext_run_shaped(TvmExtModel* model, const int64_t* const* input_shapes,
                                   const void* const* inputs, void* const* outputs);

/* Accepts NULL. */
TVM_EXT_API void tvm_ext_close(TvmExtModel* model);

/* Why this thread's latest failed call failed. Valid until the next one fails; never NULL. */
TVM_EXT_API const char* tvm_ext_last_error(void);

#ifdef __cplusplus
}
#endif

#endif /* TVM_EXT_H_ */
