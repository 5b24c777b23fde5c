// Sub-pixel contour fitting. A binary mask only constrains the edge to pass between certain pixel centers. Feret
// diameters depend on a contour's extreme points, so any residual noise biases them upward. The contour is therefore
// the simplest curve that is consistent with the mask: an ellipse with harmonics, a rounded rectangle, or, if neither
// fits, the smoothed pixel boundary.
#include <algorithm>
#include <numbers>

#include "contours/contours.h"

namespace d2agri {
namespace {

using std::numbers::pi;
constexpr Point kImaginaryUnit{0, 1};
constexpr int kHarmonicCounts[] = {2, 4, 6, 8, 12, 16};
constexpr double kMinCornerRadiusPx = 2;  // a mask cannot distinguish a smaller radius from a sharp corner
constexpr double kTolerancePx = 0.2;      // by which a pixel center may lie on the wrong side of a curve
constexpr double kSmoothingSigmaPx = 2;
constexpr size_t kMinBoundaryEdges = 14;  // the contour of a shorter boundary is its pixel corners

// The pixel edges between a connected component and the outside (its crack boundary), in tracing order.
struct Boundary {
  Points midpoints;
  Points outward_normals;

  explicit Boundary(const MaskView& mask) {
    const bool* end = mask.values + int64_t(mask.height) * mask.width;
    const int64_t first_pixel = std::find(mask.values, end, true) - mask.values;
    const int first_x = first_pixel % mask.width;
    const int first_y = first_pixel / mask.width;
    int x = first_x;
    int y = first_y;
    int dx = 1;  // the tracing direction
    int dy = 0;
    do {
      const int normal_x = dy;
      const int normal_y = -dx;
      outward_normals.emplace_back(normal_x, normal_y);
      midpoints.push_back(Point(x + 0.5, y + 0.5) + outward_normals.back() / 2.);
      if (mask.is_foreground(x + dx + normal_x, y + dy + normal_y)) {
        // A concave corner: step diagonally and turn outward.
        x += dx + normal_x;
        y += dy + normal_y;
        dx = normal_x;
        dy = normal_y;
      } else if (mask.is_foreground(x + dx, y + dy)) {
        x += dx;
        y += dy;
      } else {
        // A convex corner: turn inward on the same pixel.
        dx = -normal_x;
        dy = -normal_y;
      }
    } while (x != first_x || y != first_y || dx != 1);
  }

  size_t size() const { return midpoints.size(); }

  // Returns whether a curve separates the two pixel centers of `edge`, within kTolerancePx, if it passes the edge's
  // midpoint at `distance` with the unit normal `normal`.
  bool is_consistent(size_t edge, double distance, Point normal) const {
    return std::abs(distance) <= std::abs(dot(outward_normals[edge], normal)) / 2 + kTolerancePx;
  }
};

// Solves the normal equations of a least-squares fit by Gaussian elimination, with `damping` added to the diagonal.
// `matrix` is the row-major augmented matrix, (unknown_count, unknown_count + 1); only its upper triangle is read.
std::vector<double> solve_normal_equations(std::vector<double> matrix, int unknown_count, double damping) {
  const auto at = [&](int row, int column) -> double& { return matrix[row * (unknown_count + 1) + column]; };
  for (int pivot = 0; pivot < unknown_count; ++pivot) {
    at(pivot, pivot) += damping;
    for (int row = pivot + 1; row < unknown_count; ++row) {
      const double factor = at(pivot, row) / at(pivot, pivot);
      for (int column = row; column <= unknown_count; ++column) at(row, column) -= factor * at(pivot, column);
    }
  }
  std::vector<double> solution(unknown_count);
  for (int row = unknown_count - 1; row >= 0; --row) {
    for (int column = row + 1; column < unknown_count; ++column) {
      at(row, unknown_count) -= at(row, column) * solution[column];
    }
    solution[row] = at(row, unknown_count) / at(row, row);
  }
  return solution;
}

// Fits the mask's moment ellipse, with a radius that is a Fourier series of the polar angle.
class HarmonicEllipseFitter {
 public:
  HarmonicEllipseFitter(const MaskView& mask, const Boundary& boundary) : boundary_(boundary) {
    // The second moments, as their trace, xx + yy, and their anisotropy, (xx - yy) + 2i xy.
    Point anisotropy;
    double trace = 0;
    for (int y = 0; y < mask.height; ++y) {
      for (int x = 0; x < mask.width; ++x) {
        if (!mask.values[int64_t(y) * mask.width + x]) continue;
        const Point pixel_center(x + 0.5, y + 0.5);
        area_ += 1;
        centroid_ += pixel_center;
        anisotropy += pixel_center * pixel_center;
        trace += dot(pixel_center, pixel_center);
      }
    }
    centroid_ /= area_;
    anisotropy = anisotropy / area_ - centroid_ * centroid_;
    trace = trace / area_ - dot(centroid_, centroid_) + 1. / 6;  // 1 / 6 is the trace of a unit square
    ellipticity_ = anisotropy / (trace + std::sqrt(trace * trace - dot(anisotropy, anisotropy)));

    // The boundary's polar coordinates, in the frame where the ellipse is a circle.
    for (const Point midpoint : boundary.midpoints) {
      const Point centered = midpoint - centroid_;
      const Point normalized = (centered - ellipticity_ * std::conj(centered)) / (1 - dot(ellipticity_, ellipticity_));
      radii_.push_back(std::max(length(normalized), 1e-9));
      directions_.push_back(normalized / radii_.back());
    }

    // At a deep concavity, a ray from the centroid crosses the boundary more than once, and the polar angle reverses.
    double reversed_angle = 0;
    for (size_t edge = 1; edge < boundary.size(); ++edge) {
      if (cross(directions_[edge - 1], directions_[edge]) < 0) {
        reversed_angle -= std::arg(directions_[edge] * std::conj(directions_[edge - 1]));
      }
    }
    is_concave_ = reversed_angle > 0.05 * pi;
    phasors_.assign(boundary.size(), 1);
  }

  double area() const { return area_; }

  // Returns one point per boundary edge, or nothing if the curve with `harmonic_count` harmonics is inconsistent with
  // the mask.
  Points fit_curve(int harmonic_count) {
    if (is_concave_ || 6 * size_t(harmonic_count) >= boundary_.size()) return {};
    const Points coefficients = solve_coefficients(harmonic_count);
    Points contour;
    for (size_t edge = 0; edge < boundary_.size(); ++edge) {
      double radius = 0;
      double radius_derivative = 0;
      Point phasor = 1;
      for (int k = 0; k <= harmonic_count; ++k) {
        radius += dot(coefficients[k], phasor);
        radius_derivative += k * cross(phasor, coefficients[k]);
        phasor *= directions_[edge];
      }
      const Point tangent = map_to_ellipse(Point(radius_derivative, radius) * directions_[edge]);
      const Point normal = kImaginaryUnit * tangent / std::max(length(tangent), 1e-9);
      contour.push_back(centroid_ + map_to_ellipse(radius * directions_[edge]));
      if (!boundary_.is_consistent(edge, dot(contour.back() - boundary_.midpoints[edge], normal), normal)) return {};
    }

    // Insertion sort by polar angle: only a few points are out of order.
    for (size_t next = 1; next < contour.size(); ++next) {
      for (size_t i = next; i > 0 && cross(contour[i - 1] - centroid_, contour[i] - centroid_) < 0; --i) {
        std::swap(contour[i - 1], contour[i]);
      }
    }
    return contour;
  }

 private:
  // The linear map that takes a circle to the ellipse.
  Point map_to_ellipse(Point z) const { return z + ellipticity_ * std::conj(z); }

  // Returns the least-squares Fourier coefficients, with that of cos(kt) in the real part and that of sin(kt) in the
  // imaginary part of element k. By the product-to-sum identities, the normal equations need only one sum over the
  // boundary per frequency. The sums are cached between calls.
  Points solve_coefficients(int harmonic_count) {
    while (phasor_sums_.size() <= size_t(2 * harmonic_count)) {
      Point phasor_sum;
      Point radial_sum;
      for (size_t edge = 0; edge < boundary_.size(); ++edge) {
        phasor_sum += phasors_[edge];
        radial_sum += radii_[edge] * phasors_[edge];
        phasors_[edge] *= directions_[edge];
      }
      phasor_sums_.push_back(phasor_sum);
      radial_sums_.push_back(radial_sum);
    }

    // Unknown 2k is the coefficient of cos(kt), and unknown 2k - 1 that of sin(kt).
    const int unknown_count = 2 * harmonic_count + 1;
    const auto get_phase = [](int unknown) { return unknown % 2 ? -kImaginaryUnit : Point(1); };
    std::vector<double> matrix(unknown_count * (unknown_count + 1));
    for (int row = 0; row < unknown_count; ++row) {
      const int j = (row + 1) / 2;
      for (int column = row; column < unknown_count; ++column) {
        const int k = (column + 1) / 2;
        const Point product = get_phase(column) *
                              (get_phase(row) * phasor_sums_[k + j] + std::conj(get_phase(row)) * phasor_sums_[k - j]);
        matrix[row * (unknown_count + 1) + column] = product.real() / 2;
      }
      matrix[row * (unknown_count + 1) + unknown_count] = (get_phase(row) * radial_sums_[j]).real();
    }
    const auto solution = solve_normal_equations(std::move(matrix), unknown_count, 1e-9);
    Points coefficients{solution[0]};
    for (int k = 1; k <= harmonic_count; ++k) coefficients.emplace_back(solution[2 * k], solution[2 * k - 1]);
    return coefficients;
  }

  const Boundary& boundary_;
  double area_ = 0;
  Point centroid_;
  Point ellipticity_;
  bool is_concave_;
  // Per boundary edge: r, exp(it), and exp(ikt) for the next frequency k to be summed.
  std::vector<double> radii_;
  Points directions_;
  Points phasors_;
  // Per frequency k: the sums of exp(ikt) and of r exp(ikt) over the boundary.
  Points phasor_sums_;
  Points radial_sums_;
};

struct RotatedRectangle {
  Point center;
  Point rotation;  // a unit vector along the local x axis
  Point half_size{INFINITY, INFINITY};
};

// Returns the minimum-area rectangle around a convex `hull`. One of its sides is collinear with an edge of the hull.
RotatedRectangle find_min_area_rectangle(const Points& hull) {
  RotatedRectangle smallest;
  for (size_t index = 0; index < hull.size(); ++index) {
    const Point edge = hull[(index + 1) % hull.size()] - hull[index];
    const Point rotation = edge / length(edge);
    double min_x = 0;
    double max_x = 0;
    double max_y = 0;
    for (const Point point : hull) {
      const Point local = (point - hull[index]) * std::conj(rotation);
      min_x = std::min(min_x, local.real());
      max_x = std::max(max_x, local.real());
      max_y = std::max(max_y, local.imag());
    }
    if ((max_x - min_x) * max_y < 4 * smallest.half_size.real() * smallest.half_size.imag()) {
      smallest.center = hull[index] + rotation * Point(min_x + max_x, max_y) / 2.;
      smallest.rotation = rotation;
      smallest.half_size = Point(max_x - min_x, max_y) / 2.;
    }
  }
  return smallest;
}

Points sample_rounded_rectangle(const RotatedRectangle& rectangle, double corner_radius) {
  constexpr int kArcPointCount = 24;
  const int points_per_corner = corner_radius != 0 ? kArcPointCount : 1;
  Points contour;
  for (int quadrant = 0; quadrant < 4; ++quadrant) {
    const int sign_x = (quadrant == 1 || quadrant == 2) ? -1 : 1;
    const int sign_y = quadrant < 2 ? 1 : -1;
    const Point arc_center((rectangle.half_size.real() - corner_radius) * sign_x,
                           (rectangle.half_size.imag() - corner_radius) * sign_y);
    for (int i = 0; i < points_per_corner; ++i) {
      const double angle = pi / 2 * (quadrant + i / (kArcPointCount - 1.));
      contour.push_back(rectangle.center + rectangle.rotation * (arc_center + std::polar(corner_radius, angle)));
    }
  }
  return contour;
}

// Fits a rounded rectangle, from sharp corners to a capsule, on whose straight sides a Fourier series would ring.
// Returns nothing if it is inconsistent with the mask, whose pixel count is `area`.
Points fit_rounded_rectangle(const Boundary& boundary, double area) {
  constexpr int kIterationCount = 4;
  constexpr int kUnknownCount = 6;  // the center's x and y, the angle, the half width and height, and the corner radius

  RotatedRectangle rectangle = find_min_area_rectangle(compute_convex_hull(boundary.midpoints));
  auto& [center, rotation, half_size] = rectangle;
  half_size -= Point(0.25, 0.25);
  const double corner_area = 4 * half_size.real() * half_size.imag() - area;
  if (corner_area > 0.25 * area || std::min(half_size.real(), half_size.imag()) < 2) return {};
  double radius = std::sqrt(std::max(corner_area, 0.) / (4 - pi));

  // Gauss-Newton on the signed distances of the boundary's midpoints. The last evaluation only tests consistency.
  bool is_consistent = true;
  for (int iteration = 0; iteration <= kIterationCount; ++iteration) {
    radius = std::max(std::min({radius, half_size.real(), half_size.imag()}), 0.);
    std::vector<double> matrix(kUnknownCount * (kUnknownCount + 1));
    is_consistent = true;
    for (size_t edge = 0; edge < boundary.size(); ++edge) {
      const Point local = (boundary.midpoints[edge] - center) * std::conj(rotation);
      // Reflected into the first quadrant, and relative to the center of the corner's arc.
      const Point offset = Point(std::abs(local.real()) + radius, std::abs(local.imag()) + radius) - half_size;
      // On the arc, the normal is radial. Elsewhere it is that of the nearer side.
      Point reflected_normal = offset.real() > offset.imag() ? Point(1) : kImaginaryUnit;
      if (offset.real() > 0 && offset.imag() > 0) reflected_normal = offset / length(offset);
      const Point local_normal(std::copysign(reflected_normal.real(), local.real()),
                               std::copysign(reflected_normal.imag(), local.imag()));
      const Point normal = local_normal * rotation;
      const double distance = dot(offset, reflected_normal) - radius;

      // The Jacobian's row, followed by the residual.
      const double terms[] = {
          normal.real(),
          normal.imag(),
          cross(local, local_normal),
          reflected_normal.real(),
          reflected_normal.imag(),
          1 - reflected_normal.real() - reflected_normal.imag(),
          distance,
      };
      for (int row = 0; row < kUnknownCount; ++row) {
        for (int column = row; column <= kUnknownCount; ++column) {
          matrix[row * (kUnknownCount + 1) + column] += terms[row] * terms[column];
        }
      }
      is_consistent &= boundary.is_consistent(edge, distance, normal);
    }
    if (iteration == kIterationCount) break;

    const auto update = solve_normal_equations(std::move(matrix), kUnknownCount, 1e-3);
    center += Point(update[0], update[1]);
    rotation *= std::polar(1., update[2]);
    half_size += Point(update[3], update[4]);
    radius += update[5];
  }
  if (!is_consistent) return {};
  return sample_rounded_rectangle(rectangle, radius > kMinCornerRadiusPx ? radius : 0);
}

// A circular convolution with a Gaussian of kSmoothingSigmaPx.
Points apply_gaussian_filter(const Points& points) {
  constexpr int kKernelRadius = 3 * kSmoothingSigmaPx;
  Points sums(points.size());
  double weight_sum = 0;
  for (int shift = -kKernelRadius; shift <= kKernelRadius; ++shift) {
    const double weight = std::exp(-shift * shift / (2 * kSmoothingSigmaPx * kSmoothingSigmaPx));
    size_t source = (points.size() + shift) % points.size();
    for (size_t i = 0; i < points.size(); ++i) {
      sums[i] += weight * points[source];
      source = source + 1 < points.size() ? source + 1 : 0;
    }
    weight_sum += weight;
  }
  for (Point& sum : sums) sum /= weight_sum;
  return sums;
}

// The fallback for irregular shapes: the filter 2G - G^2 ("twicing"), which unlike the Gaussian G does not shrink
// curves. Displacements are limited to half a pixel, so no point passes the pixel centers on either side of it.
Points smooth_boundary(Points midpoints) {
  const Points filtered_once = apply_gaussian_filter(midpoints);
  const Points filtered_twice = apply_gaussian_filter(filtered_once);
  for (size_t i = 0; i < midpoints.size(); ++i) {
    const Point displacement = 2. * filtered_once[i] - filtered_twice[i] - midpoints[i];
    midpoints[i] += displacement * 0.5 / std::max(length(displacement), 0.5);
  }
  return midpoints;
}

}  // namespace

Points fit_contour(const MaskView& mask) {
  const Boundary boundary(mask);
  if (boundary.size() < kMinBoundaryEdges) {
    Points corners = boundary.midpoints;
    for (size_t edge = 0; edge < boundary.size(); ++edge) {
      corners[edge] -= 0.5 * kImaginaryUnit * boundary.outward_normals[edge];
    }
    return corners;
  }

  // Try the models from the simplest to the most complex.
  HarmonicEllipseFitter ellipse_fitter(mask, boundary);
  for (const int harmonic_count : kHarmonicCounts) {
    Points contour = ellipse_fitter.fit_curve(harmonic_count);
    if (contour.empty() && harmonic_count == kHarmonicCounts[0]) {
      contour = fit_rounded_rectangle(boundary, ellipse_fitter.area());
    }
    if (!contour.empty()) return contour;
  }
  return smooth_boundary(boundary.midpoints);
}

}  // namespace d2agri
