// The Python module d2agri._C. It does not link libtorch: d2agri.ops validates and allocates the tensors, and passes
// them as keyword arguments, from which only the data pointers are read.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "common/cpu.h"
#include "contours/contours.h"
#include "deform_conv/deform_conv.h"
#include "masks/masks.h"
#include "nms/nms.h"
#include "soft_nms/soft_nms.h"

namespace py = pybind11;
using namespace d2agri;

namespace {

// A Python value that converts implicitly to the type of the field that it initializes.
struct Argument {
  py::object value;

  template <class T>
  operator T() const {
    if constexpr (std::is_pointer_v<T>) {
      return reinterpret_cast<T>(get_address());
    } else if constexpr (std::is_enum_v<T>) {
      return T(value.cast<int>());
    } else if constexpr (std::is_same_v<T, ConvAxis>) {
      return {get_item(0), get_item(1), get_item(2), get_item(3), get_item(4), get_item(5)};
    } else if constexpr (std::is_same_v<T, Stream>) {
      return {get_item(0), get_item(1)};
    } else {
      return value.cast<T>();
    }
  }

  // Returns the data pointer of a tensor or NumPy array, or 0 for None.
  std::uintptr_t get_address() const {
    if (value.is_none()) return 0;
    if (py::isinstance<py::array>(value)) return reinterpret_cast<std::uintptr_t>(value.cast<py::array>().data());
    return value.attr("data_ptr")().cast<std::uintptr_t>();
  }

  Argument get_item(int index) const { return {value[py::int_(index)]}; }
};

struct KeywordArguments {
  py::kwargs values;

  Argument operator[](const char* name) const { return {values[name]}; }
  Argument get_optional(const char* name) const { return values.contains(name) ? (*this)[name] : Argument{py::none()}; }
};

BoxBatch parse_box_batch(const KeywordArguments& kwargs) {
  return {
      .dtype = kwargs["dtype"],
      .boxes = kwargs["boxes"],
      .scores = kwargs["scores"],
      .groups = kwargs["groups"],
      .keep = kwargs["keep"],
      .keep_counts = kwargs["keep_counts"],
      .batch_size = kwargs["batch_size"],
      .box_count = kwargs["box_count"],
      .max_out = kwargs["max_out"],
  };
}

NmsParams parse_nms_params(const KeywordArguments& kwargs) {
  return {
      .batch = parse_box_batch(kwargs),
      .threshold = kwargs["threshold"],
      .metric = kwargs["metric"],
      .greedy = kwargs["greedy"],
      .workspace = kwargs.get_optional("workspace"),
  };
}

SoftNmsParams parse_soft_nms_params(const KeywordArguments& kwargs) {
  return {
      .batch = parse_box_batch(kwargs),
      .gaussian = kwargs["gaussian"],
      .sigma = kwargs["sigma"],
      .threshold = kwargs["threshold"],
      .score_floor = kwargs["score_floor"],
      .fuse_threshold = kwargs["fuse_threshold"],
      .out_scores = kwargs["out_scores"],
      .out_boxes = kwargs["out_boxes"],
      .workspace = kwargs.get_optional("workspace"),
  };
}

DeformConvParams parse_deform_conv_params(const KeywordArguments& kwargs) {
  return {
      .dtype = kwargs["dtype"],
      .batch_size = kwargs["batch_size"],
      .channels = kwargs["channels"],
      .groups = kwargs["groups"],
      .offset_groups = kwargs["offset_groups"],
      .y = kwargs["y"],
      .x = kwargs["x"],
      .input = kwargs["input"],
      .offset = kwargs["offset"],
      .mask = kwargs["mask"],
      .grad_input = kwargs.get_optional("grad_input"),
      .grad_offset = kwargs.get_optional("grad_offset"),
      .grad_mask = kwargs.get_optional("grad_mask"),
  };
}

GemmParams parse_gemm_params(const KeywordArguments& kwargs) {
  const Argument weight_strides = kwargs["weight_strides"];
  return {
      .out_channels = kwargs["out_channels"],
      .weight = kwargs["weight"],
      .out_channel_stride = weight_strides.get_item(0),
      .in_channel_stride = weight_strides.get_item(1),
      .tap_stride = weight_strides.get_item(2),
      .bias = kwargs.get_optional("bias"),
      .output = kwargs["output"],
      .grad_weight = kwargs.get_optional("grad_weight"),
  };
}

MaskParams parse_mask_params(const KeywordArguments& kwargs) {
  return {
      .maps = kwargs["maps"],
      .coefficients = kwargs["coefficients"],
      .frames = kwargs["frames"],
      .windows = kwargs["windows"],
      .ends = kwargs["ends"],
      .pixels = kwargs["pixels"],
      .capacity = kwargs["capacity"],
      .mask_count = kwargs["mask_count"],
      .map_count = kwargs["map_count"],
      .height = kwargs["height"],
      .width = kwargs["width"],
      .threshold = kwargs["threshold"],
  };
}

#ifndef WITHOUT_CPU
template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

Array<double> convert_to_array(Points points) {
  return Array<double>({py::ssize_t(points.size()), py::ssize_t(2)}, reinterpret_cast<double*>(points.data()));
}

Points convert_to_points(const Array<double>& contour) {
  const auto is_finite = [](double value) { return std::isfinite(value); };
  const bool has_valid_shape = contour.ndim() == 2 && contour.shape(0) > 0 && contour.shape(1) == 2;
  if (!has_valid_shape || !std::all_of(contour.data(), contour.data() + contour.size(), is_finite)) {
    throw py::value_error("contour must be a non-empty (K, 2) array of finite numbers.");
  }
  const auto* points = reinterpret_cast<const Point*>(contour.data());
  return {points, points + contour.shape(0)};
}

// (x, y) is the position of the mask's top-left corner in the image.
Array<double> py_fit_contour(const Array<bool>& mask, double x, double y) {
  if (mask.ndim() != 2 || std::count(mask.data(), mask.data() + mask.size(), false) == mask.size()) {
    throw py::value_error("mask must be a two-dimensional array with at least one foreground pixel.");
  }
  Points contour;
  {
    const py::gil_scoped_release release;
    contour = fit_contour({mask.data(), int(mask.shape(0)), int(mask.shape(1))});
    for (Point& point : contour) point += Point(x, y);
  }
  return convert_to_array(std::move(contour));
}

Array<double> py_refine_contour(const Array<uint8_t>& image, const Array<double>& contour, double network_pixel_size) {
  if (image.ndim() != 3 || image.shape(0) < 2 || image.shape(1) < 2 || image.shape(2) != 3) {
    throw py::value_error("image must be a (height, width, 3) uint8 array of at least 2 x 2 pixels.");
  }
  Points points = convert_to_points(contour);
  {
    const py::gil_scoped_release release;
    const ImageView view{image.data(), int(image.shape(0)), int(image.shape(1))};
    points = refine_contour(view, std::move(points), network_pixel_size);
  }
  return convert_to_array(std::move(points));
}

std::array<double, 9> py_measure_contour(const Array<double>& contour) {
  const ShapeMeasurements shape = measure_contour(convert_to_points(contour));
  return {shape.max_feret,     shape.min_feret,       shape.area,
          shape.perimeter,     shape.major_axis,      shape.minor_axis,
          shape.angle_degrees, shape.centroid.real(), shape.centroid.imag()};
}
#endif

// Binds `kernel` as a function of keyword arguments. Each of `parsers` builds one of its parameters from them. The GIL
// is released while the kernel runs.
template <class Kernel, class... Parsers>
void bind_kernel(py::module_& module, const char* name, Kernel kernel, Parsers... parsers) {
  module.def(name, [=](const py::kwargs& kwargs) {
    const auto parameters = std::make_tuple(parsers(KeywordArguments{kwargs})...);
    const py::gil_scoped_release release;
    return std::apply(kernel, parameters);
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
#ifndef WITHOUT_CPU
  module.def("set_max_vector_bytes", [](int bytes) { max_vector_bytes = bytes; });
  module.def("cpu_has_bf16", cpu_has_bf16);
  module.def("fit_contour", py_fit_contour);
  module.def("refine_contour", py_refine_contour);
  module.def("measure_contour", py_measure_contour);
  bind_kernel(module, "nms_cpu", nms_cpu, parse_nms_params);
  bind_kernel(module, "soft_nms_cpu", soft_nms_cpu, parse_soft_nms_params);
  bind_kernel(module, "deform_conv_forward_cpu", deform_conv_forward_cpu, parse_deform_conv_params, parse_gemm_params);
  bind_kernel(module, "deform_conv_backward_cpu", deform_conv_backward_cpu, parse_deform_conv_params,
              parse_gemm_params);
  bind_kernel(module, "assemble_masks_cpu", assemble_masks_cpu, parse_mask_params);
#endif
#ifdef WITH_CUDA
  const auto parse_stream = [](const KeywordArguments& kwargs) -> Stream { return kwargs["stream"]; };
  const auto parse_columns = [](const KeywordArguments& kwargs) -> void* { return kwargs["columns"]; };
  bind_kernel(module, "nms_cuda", nms_cuda, parse_nms_params, parse_stream);
  bind_kernel(module, "soft_nms_cuda", soft_nms_cuda, parse_soft_nms_params, parse_stream);
  bind_kernel(module, "deform_conv_fused_cuda", deform_conv_fused_cuda, parse_deform_conv_params, parse_gemm_params,
              parse_stream);
  bind_kernel(module, "deform_conv_gather_cuda", deform_conv_gather_cuda, parse_deform_conv_params, parse_columns,
              parse_stream);
  bind_kernel(module, "deform_conv_scatter_cuda", deform_conv_scatter_cuda, parse_deform_conv_params, parse_columns,
              parse_stream);
  bind_kernel(module, "assemble_masks_cuda", assemble_masks_cuda, parse_mask_params, parse_stream);
#endif
}
