/* Runs a model on raw tensors in files.
 *
 *   example MODEL                       lists the inputs and outputs
 *   example MODEL INPUT... OUTPUT...    reads one file for each input, writes one for each output
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "tvm_ext.h"

static void fail(const char* subject, const char* problem) {
  fprintf(stderr, "%s%s\n", subject, problem);
  exit(1);
}

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes ? bytes : 1);
  if (!memory) fail("", "Out of memory.");
  return memory;
}

static void describe(const char* role, const TvmExtTensorInfo* tensor) {
  printf("%s %s: %s [", role, tensor->name, tensor->dtype);
  for (int axis = 0; axis < tensor->ndim; ++axis) {
    printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
  }
  printf("], %zu bytes\n", tensor->bytes);
}

static void* read_file(const char* path, size_t bytes) {
  FILE* file = fopen(path, "rb");
  if (!file) fail(path, " cannot be read.");
  void* data = allocate(bytes);
  if (fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF) {
    fail(path, " is not the size of its input.");
  }
  fclose(file);
  return data;
}

static void write_file(const char* path, const void* data, size_t bytes) {
  FILE* file = fopen(path, "wb");
  if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file) != 0) {
    fail(path, " cannot be written.");
  }
}

static void run(TvmExtModel* model, char** input_paths, char** output_paths) {
  int num_inputs = tvm_ext_num_inputs(model), num_outputs = tvm_ext_num_outputs(model);
  const void** inputs = allocate(num_inputs * sizeof *inputs);
  void** outputs = allocate(num_outputs * sizeof *outputs);
  for (int i = 0; i < num_inputs; ++i) {
    inputs[i] = read_file(input_paths[i], tvm_ext_input(model, i)->bytes);
  }
  for (int i = 0; i < num_outputs; ++i) outputs[i] = allocate(tvm_ext_output(model, i)->bytes);

  if (tvm_ext_run(model, inputs, outputs) != 0) fail("", tvm_ext_last_error());

  for (int i = 0; i < num_outputs; ++i) {
    write_file(output_paths[i], outputs[i], tvm_ext_output(model, i)->bytes);
    free(outputs[i]);
  }
  for (int i = 0; i < num_inputs; ++i) free((void*)inputs[i]);
  free(inputs);
  free(outputs);
}

int main(int argc, char** argv) {
  if (argc < 2) fail("", "Usage: example MODEL [INPUT... OUTPUT...]");
  TvmExtModel* model = tvm_ext_open(argv[1]);
  if (!model) fail("", tvm_ext_last_error());

  int num_inputs = tvm_ext_num_inputs(model), num_outputs = tvm_ext_num_outputs(model);
  for (int i = 0; i < num_inputs; ++i) describe("input", tvm_ext_input(model, i));
  for (int i = 0; i < num_outputs; ++i) describe("output", tvm_ext_output(model, i));

  if (argc == 2 + num_inputs + num_outputs) {
    run(model, argv + 2, argv + 2 + num_inputs);
  } else if (argc != 2) {
    fail("", "Name one file for each input, then one for each output.");
  }
  tvm_ext_close(model);
  return 0;
}
