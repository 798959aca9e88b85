// The part of cuDNN's C interface that the route calls.
#pragma once

#include "nvidia.h"

namespace {

enum : int {
  kFloat = 0, kChannelsFirst = 0, kChannelsLast = 1, kCrossCorrelation = 1,
  kAllowTf32 = 0, kTensorCores = 1, kOnlyFma = 3, kRelu = 1, kKeepNan = 1, kBilinear = 0,
  kSoftmax = 1, kLogSoftmax = 2, kAlongChannels = 1,
  kFirstTransformingAlgorithm = 4, kAlgorithms = 8,  // Those from 4 on are FFTs and Winograd.
};

struct Measured {
  int algorithm, status;
  float milliseconds;
  size_t workspace;
  int determinism, math, reserved[3];
};

struct Cudnn : Library {
  Cudnn()
      : Library("TVM_EXT_CUDNN_LIBRARY", {"libcudnn.so.9", "libcudnn.so.8"},
                "cuDNN (libcudnn.so.9) was not found. Install it, or name its file in "
                "TVM_EXT_CUDNN_LIBRARY.") {}
#define TVM_EXT_CUDNN(name, ...) TVM_EXT_FUNCTION(int, cudnn##name, __VA_ARGS__)
  TVM_EXT_FUNCTION(const char*, cudnnGetErrorString, int);
  TVM_EXT_CUDNN(Create, Handle*);
  TVM_EXT_CUDNN(Destroy, Handle);
  TVM_EXT_CUDNN(SetStream, Handle, void*);
  TVM_EXT_CUDNN(CreateTensorDescriptor, Handle*);
  TVM_EXT_CUDNN(DestroyTensorDescriptor, Handle);
  TVM_EXT_CUDNN(SetTensor4dDescriptor, Handle, int, int, int, int, int, int);
  TVM_EXT_CUDNN(CreateFilterDescriptor, Handle*);
  TVM_EXT_CUDNN(DestroyFilterDescriptor, Handle);
  TVM_EXT_CUDNN(SetFilter4dDescriptor, Handle, int, int, int, int, int, int);
  TVM_EXT_CUDNN(CreateConvolutionDescriptor, Handle*);
  TVM_EXT_CUDNN(DestroyConvolutionDescriptor, Handle);
  TVM_EXT_CUDNN(SetConvolution2dDescriptor, Handle, int, int, int, int, int, int, int, int);
  TVM_EXT_CUDNN(SetConvolutionGroupCount, Handle, int);
  TVM_EXT_CUDNN(SetConvolutionMathType, Handle, int);
  TVM_EXT_CUDNN(GetConvolutionForwardWorkspaceSize, Handle, Handle, Handle, Handle, Handle, int,
                size_t*);
  TVM_EXT_CUDNN(FindConvolutionForwardAlgorithmEx, Handle, Handle, void*, Handle, void*, Handle,
                Handle, void*, int, int*, Measured*, void*, size_t);
  TVM_EXT_CUDNN(ConvolutionForward, Handle, Scalar, Handle, void*, Handle, void*, Handle, int,
                void*, size_t, Scalar, Handle, void*);
  TVM_EXT_CUDNN(ConvolutionBiasActivationForward, Handle, Scalar, Handle, void*, Handle, void*,
                Handle, int, void*, size_t, Scalar, Handle, void*, Handle, void*, Handle, Handle,
                void*);
  TVM_EXT_CUDNN(AddTensor, Handle, Scalar, Handle, void*, Scalar, Handle, void*);
  TVM_EXT_CUDNN(CreateActivationDescriptor, Handle*);
  TVM_EXT_CUDNN(DestroyActivationDescriptor, Handle);
  TVM_EXT_CUDNN(SetActivationDescriptor, Handle, int, int, double);
  TVM_EXT_CUDNN(ActivationForward, Handle, Handle, Scalar, Handle, void*, Scalar, Handle, void*);
  TVM_EXT_CUDNN(SoftmaxForward, Handle, int, int, Scalar, Handle, void*, Scalar, Handle, void*);
  TVM_EXT_CUDNN(CreateSpatialTransformerDescriptor, Handle*);
  TVM_EXT_CUDNN(DestroySpatialTransformerDescriptor, Handle);
  TVM_EXT_CUDNN(SetSpatialTransformerNdDescriptor, Handle, int, int, int, const int*);
  TVM_EXT_CUDNN(SpatialTfSamplerForward, Handle, Handle, Scalar, Handle, void*, void*, Scalar,
                Handle, void*);
#undef TVM_EXT_CUDNN
};

}  // namespace
