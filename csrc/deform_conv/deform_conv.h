// Deformable convolution: the parameters, and the bilinear sampling that the CPU and CUDA kernels share.
//
// All feature maps are channels-last. A "pixel" is an output position, indexed over the whole batch. A "tap" is a
// kernel position, in row-major order. "Columns" are the sampled input values, as in im2col. Offsets, masks and all
// gradients are fp32, or fp64 if the input is.
#pragma once

#include "common/portable.h"

namespace d2agri {

// The geometry of a convolution along one spatial axis.
struct ConvAxis {
  int input_size, output_size, kernel_size, stride, padding, dilation;
};

// The parameters of the sampling step.
struct DeformConvParams {
  Dtype dtype;
  int batch_size;
  int channels;
  int groups;
  int offset_groups;
  ConvAxis y, x;
  const void* input;   // (batch_size, y.input_size, x.input_size, channels)
  const void* offset;  // (pixel_count, offset_groups, tap_count, 2), as (dy, dx)
  const void* mask;    // (pixel_count, offset_groups, tap_count), or null
  // Outputs of the backward pass, with the shapes above.
  void* grad_input;  // the caller zeroes it for the CUDA kernel
  void* grad_offset;
  void* grad_mask;

  HOST_DEVICE int tap_count() const { return y.kernel_size * x.kernel_size; }
  HOST_DEVICE int64_t pixel_count() const { return int64_t(batch_size) * y.output_size * x.output_size; }

  // Returns the flat index into `mask`, which is half of the index into `offset`.
  HOST_DEVICE int64_t get_sample_index(int64_t pixel, int offset_group, int tap) const {
    return (pixel * offset_groups + offset_group) * tap_count() + tap;
  }
};

// The parameters of the matrix multiplication, which the CPU kernels and the fused CUDA kernel perform tile by tile.
struct GemmParams {
  int out_channels;
  const void* weight;  // (out_channels, channels / groups, tap_count), with the strides below
  int64_t out_channel_stride;
  int64_t in_channel_stride;
  int64_t tap_stride;
  const void* bias;   // (out_channels), or null
  void* output;       // (pixel_count, out_channels); the backward pass reads the output's gradient from it
  void* grad_weight;  // with the strides of `weight`
};

// If true, deform_conv_forward_cpu also accepts bf16. That requires a channels-last weight, an even number of channels
// per group and per offset group, and addresses aligned to 4 bytes.
bool cpu_has_bf16();
void deform_conv_forward_cpu(const DeformConvParams& conv, const GemmParams& gemm);
void deform_conv_backward_cpu(const DeformConvParams& conv, const GemmParams& gemm);

// The forward pass as an implicit GEMM, for a channels-last weight. Returns false, and launches nothing, unless the
// dtype is fp16 or bf16, the kernel was compiled for compute_80 or later, groups and offset_groups are 1, and channels
// is a multiple of 4.
bool deform_conv_fused_cuda(const DeformConvParams& conv, const GemmParams& gemm, Stream stream);
// Writes `columns`, (pixel_count, groups, tap_count, channels / groups), which cuBLAS then multiplies by the weight.
void deform_conv_gather_cuda(const DeformConvParams& conv, void* columns, Stream stream);
// Reads the columns' gradient from `columns`, and computes grad_input, grad_offset and grad_mask. Overwrites `columns`
// with the columns themselves, which the weight's gradient needs.
void deform_conv_scatter_cuda(const DeformConvParams& conv, void* columns, Stream stream);

// Linear interpolation along one axis, with zero padding. A neighbor outside the input has zero weight and a clamped
// index, so that loads need no bounds check.
template <class T>
struct AxisInterpolation {
  int low, high;
  T low_weight, high_weight;
  T low_slope, high_slope;  // the derivatives of the weights with respect to the offset

  HOST_DEVICE AxisInterpolation(const ConvAxis& axis, int output_index, int kernel_index, T offset) {
    const T position = T(output_index * axis.stride - axis.padding + kernel_index * axis.dilation) + offset;
    const T floored = std::floor(position);
    const T fraction = position - floored;
    // Clamp before the conversion to int, which is undefined for NaN and for values out of range.
    const int index = int(clamp(floored, T(-2), T(axis.input_size)));
    low = clamp(index, 0, axis.input_size - 1);
    high = clamp(index + 1, 0, axis.input_size - 1);
    low_slope = low == index ? T(-1) : T(0);
    high_slope = high == index + 1 ? T(1) : T(0);
    low_weight = (fraction - 1) * low_slope;
    high_weight = fraction * high_slope;
  }
};

// The predicted offset and modulation of one tap of one pixel.
template <class T>
struct Deformation {
  T dy, dx, mask;

  static HOST_DEVICE Deformation load(const DeformConvParams& conv, int64_t sample_index) {
    const T* offset = static_cast<const T*>(conv.offset) + 2 * sample_index;
    return {offset[0], offset[1], conv.mask ? static_cast<const T*>(conv.mask)[sample_index] : T(1)};
  }
};

// The input positions and weights of one tap of one pixel, computed once for all channels. Corners 0 to 3 are top
// left, top right, bottom left and bottom right.
template <class T>
struct BilinearSample {
  AxisInterpolation<T> y, x;
  T mask;
  int64_t first_row;  // of the sample's image, among the input rows of the whole batch

  HOST_DEVICE BilinearSample(const DeformConvParams& conv, Deformation<T> deformation, int image_index, int output_y,
                             int output_x, int tap_y, int tap_x)
      : y(conv.y, output_y, tap_y, deformation.dy),
        x(conv.x, output_x, tap_x, deformation.dx),
        mask(deformation.mask),
        first_row(int64_t(image_index) * conv.y.input_size) {}

  // Returns the flat index of `corner` over (batch_size, y.input_size, x.input_size).
  HOST_DEVICE int64_t get_position(const DeformConvParams& conv, int corner) const {
    return (first_row + (corner / 2 ? y.high : y.low)) * conv.x.input_size + (corner % 2 ? x.high : x.low);
  }

  HOST_DEVICE T get_weight(int corner) const {
    return mask * (corner / 2 ? y.high_weight : y.low_weight) * (corner % 2 ? x.high_weight : x.low_weight);
  }

  // dots[corner] is the dot product, over channels, of the input at that corner and the column's gradient.
  HOST_DEVICE void compute_gradients(const T* dots, T& grad_dy, T& grad_dx, T& grad_mask) const {
    const T top = x.low_weight * dots[0] + x.high_weight * dots[1];
    const T bottom = x.low_weight * dots[2] + x.high_weight * dots[3];
    grad_dy = mask * (y.low_slope * top + y.high_slope * bottom);
    grad_dx = mask * (y.low_weight * (x.low_slope * dots[0] + x.high_slope * dots[1]) +
                      y.high_weight * (x.low_slope * dots[2] + x.high_slope * dots[3]));
    grad_mask = y.low_weight * top + y.high_weight * bottom;
  }
};

}  // namespace d2agri
