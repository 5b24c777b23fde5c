// The convex hull, Feret diameters and moments of a polygon.
#include <algorithm>
#include <numbers>

#include "contours/contours.h"

namespace d2agri {
namespace {

// Returns the maximum and minimum Feret diameters of a convex `hull`, by rotating calipers.
std::pair<double, double> compute_feret_diameters(const Points& hull) {
  const size_t vertex_count = hull.size();
  if (vertex_count < 3) return {length(hull.back() - hull.front()), 0};
  const auto get_vertex = [&](size_t index) { return hull[index % vertex_count]; };
  double max_feret = 0;
  double min_feret = INFINITY;
  size_t antipode = 1;
  for (size_t index = 0; index < vertex_count; ++index) {
    const Point start = get_vertex(index);
    const Point end = get_vertex(index + 1);
    const Point edge = end - start;
    while (cross(edge, get_vertex(antipode + 1) - get_vertex(antipode)) > 0) ++antipode;
    min_feret = std::min(min_feret, cross(edge, get_vertex(antipode) - start) / length(edge));
    for (const Point opposite : {get_vertex(antipode), get_vertex(antipode + 1)}) {
      max_feret = std::max({max_feret, length(opposite - start), length(opposite - end)});
    }
  }
  return {max_feret, min_feret};
}

}  // namespace

// Andrew's monotone chain algorithm.
Points compute_convex_hull(Points points) {
  std::ranges::sort(points, {}, [](Point point) { return std::pair(point.real(), point.imag()); });
  points.erase(std::unique(points.begin(), points.end()), points.end());
  if (points.size() < 3) return points;
  Points hull;
  for (int chain = 0; chain < 2; ++chain) {
    const size_t chain_start = hull.size();
    for (const Point point : points) {
      while (hull.size() >= chain_start + 2 &&
             cross(hull.back() - hull[hull.size() - 2], point - hull.back()) <= 1e-12) {
        hull.pop_back();
      }
      hull.push_back(point);
    }
    hull.pop_back();
    std::ranges::reverse(points);
  }
  return hull;
}

ShapeMeasurements measure_contour(const Points& contour) {
  // Sum the moments of a triangle fan from contour[0]. The second moments are stored as their trace, xx + yy, and their
  // anisotropy, the complex number (xx - yy) + 2i xy.
  double area = 0;
  double perimeter = 0;
  double trace = 0;
  Point centroid;
  Point anisotropy;
  for (size_t index = 0; index < contour.size(); ++index) {
    const Point a = contour[index] - contour[0];
    const Point b = contour[(index + 1) % contour.size()] - contour[0];
    const double triangle_area = cross(a, b) / 2;
    area += triangle_area;
    perimeter += length(b - a);
    centroid += triangle_area * (a + b) / 3.;
    trace += triangle_area * (dot(a, a) + dot(a, b) + dot(b, b)) / 6;
    anisotropy += triangle_area * (a * a + a * b + b * b) / 6.;
  }

  // Convert to normalized central moments.
  area = std::copysign(std::max(std::abs(area), 1e-12), area);
  centroid /= area;
  trace = trace / area - dot(centroid, centroid);
  anisotropy = anisotropy / area - centroid * centroid;

  // The covariance's eigenvalues are (trace +- |anisotropy|) / 2.
  const auto get_axis_length = [&](double sign) {
    return 4 * std::sqrt(std::max((trace + sign * length(anisotropy)) / 2, 0.));
  };
  const auto [max_feret, min_feret] = compute_feret_diameters(compute_convex_hull(contour));
  return {
      .max_feret = max_feret,
      .min_feret = min_feret,
      .area = std::abs(area),
      .perimeter = perimeter,
      .major_axis = get_axis_length(1),
      .minor_axis = get_axis_length(-1),
      .angle_degrees = std::fmod(std::arg(anisotropy) * 90 / std::numbers::pi + 180, 180),
      .centroid = centroid + contour[0],
  };
}

}  // namespace d2agri
