// Sub-pixel contours: fitting one to a mask, refining it against the image, and measuring it. These functions have no
// CUDA version, because their inputs are in host memory.
#pragma once

#include <complex>
#include <cstdint>
#include <vector>

namespace d2agri {

using Point = std::complex<double>;  // x + iy, in pixels
using Points = std::vector<Point>;

inline double dot(Point a, Point b) { return a.real() * b.real() + a.imag() * b.imag(); }
inline double cross(Point a, Point b) { return a.real() * b.imag() - a.imag() * b.real(); }
inline double length(Point a) { return std::sqrt(dot(a, a)); }

struct MaskView {
  const bool* values;  // (height, width)
  int height, width;

  // False outside the mask's bounds.
  bool is_foreground(int x, int y) const {
    return x >= 0 && y >= 0 && x < width && y < height && values[int64_t(y) * width + x];
  }
};

struct ImageView {
  const uint8_t* bgr;  // (height, width, 3)
  int height, width;   // at least 2
};

// The fields of d2agri.measurement.geometry.ShapeMeasurements, in the contour's units.
struct ShapeMeasurements {
  double max_feret, min_feret;
  double area, perimeter;
  double major_axis, minor_axis;  // of the ellipse with the same second moments
  double angle_degrees;           // of the major axis, in [0, 180), from the x axis towards y
  Point centroid;
};

// Returns the outer contour of the connected component that contains the first foreground pixel of `mask`.
Points fit_contour(const MaskView& mask);

// Returns `contour` moved onto the object's edge in `image`. The result is empty if no edge is visible or the contour
// collapses. `network_pixel_size` is the size, in image pixels, of one input pixel of the network that predicted it.
Points refine_contour(const ImageView& image, Points contour, double network_pixel_size);

// Returns the hull's vertices with positive orientation, without collinear points.
Points compute_convex_hull(Points points);

ShapeMeasurements measure_contour(const Points& contour);

}  // namespace d2agri
