// Contour refinement: an active contour, optimized by dynamic programming. The image is sampled along each vertex's
// normal, and the contour moves to the smooth path of minimum cost. The search radius shrinks over three passes.
#include "contours/edge_profile.h"

namespace d2agri {
namespace {

using std::numbers::pi;
constexpr Point kTangentToNormal{0, -1};  // rotates a tangent to the outward normal
constexpr int kPassCount = 3;

// The search radius is this fraction of the object's extent along the normal, as a network's error grows with that.
// It is at least one network pixel, and at least kMinSearchRadiusPx.
constexpr double kSearchRadiusFraction = 0.143;
constexpr double kMinSearchRadiusPx = 2;
constexpr double kSearchRadiusDecay = 0.6;  // per pass
constexpr float kSmoothnessCost = 6;        // of a jump by the whole search radius between adjacent vertices

// An edge must be this many times as strong as the marks and highlights in the object's interior.
constexpr float kMinEdgeToTextureRatio = 2.8;
constexpr double kEdgeWidthPx = 3.5;
// If more than this fraction of the perimeter looks like background, it is an object part of another color.
constexpr double kMaxBackgroundFraction = 0.15;

// A slender object's mask is coarse relative to its width, and may end far short of its tips. It gets extra passes,
// and the search radius is at least a fraction of an object's length.
constexpr double kSlenderAspectRatio = 6;
constexpr double kMinRadiusToLengthRatio = 0.03;

constexpr double kVertexSpacingPx = 4;
constexpr double kMinVertexSpacingPx = 0.3;
constexpr size_t kMinVertices = 24;
constexpr size_t kMaxVertices = 192;

// In multiples of the blur's standard deviation.
constexpr double kMaxTipExtension = 1.15;
constexpr double kTipChordLength = 0.8;

// Returns the central difference at vertex `i`.
Point get_tangent(const Points& contour, size_t i) {
  return contour[(i + 1) % contour.size()] - contour[(i ? i : contour.size()) - 1];
}

// Returns the vector from vertex `i` to the next.
Point get_segment(const Points& contour, size_t i) { return contour[(i + 1) % contour.size()] - contour[i]; }

// Returns the angle, in radians, by which the tangent turns along segment `i`.
double get_turning_angle(const Points& contour, size_t i) {
  return std::arg(get_tangent(contour, (i + 1) % contour.size()) * std::conj(get_tangent(contour, i)));
}

// Filters the vertices with the kernel [1, 2, 1] / 4.
Points smooth_contour(const Points& contour) {
  Points smoothed(contour.size());
  for (size_t i = 0; i < contour.size(); ++i) {
    smoothed[i] = contour[i] + get_segment(contour, i) / 2. - get_tangent(contour, i) / 4.;
  }
  return smoothed;
}

// Applies the filter 2S - S^2 ("twicing") for S = smooth_contour. Unlike S, it does not shrink curves.
Points denoise_contour(Points contour) {
  const Points smoothed_once = smooth_contour(contour);
  const Points smoothed_twice = smooth_contour(smoothed_once);
  for (size_t i = 0; i < contour.size(); ++i) contour[i] = 2. * smoothed_once[i] - smoothed_twice[i];
  return contour;
}

// Inserts the midpoint of the arc over each segment, because straight segments underestimate a curved shape.
Points subdivide_contour(const Points& contour) {
  Points subdivided;
  for (size_t i = 0; i < contour.size(); ++i) {
    const Point midpoint = contour[i] + get_segment(contour, i) * Point(0.5, -get_turning_angle(contour, i) / 8);
    subdivided.insert(subdivided.end(), {contour[i], midpoint});
  }
  return subdivided;
}

// Resamples uniformly in arc length plus turning angle, so that tips and corners get more vertices.
Points resample_contour(const Points& contour, double perimeter) {
  const size_t vertex_count = std::clamp(size_t(perimeter / kVertexSpacingPx), kMinVertices, kMaxVertices);
  const Points smoothed = smooth_contour(smooth_contour(contour));
  std::vector<double> cumulative_weights{0};
  for (size_t i = 0; i < contour.size(); ++i) {
    const double segment_length = length(get_segment(contour, i));
    const double turning_weight = std::abs(get_turning_angle(smoothed, i)) * perimeter / (4 * pi);
    const double max_weight = segment_length * perimeter / vertex_count / kMinVertexSpacingPx;
    cumulative_weights.push_back(cumulative_weights.back() + std::min(segment_length + turning_weight, max_weight));
  }

  Points resampled;
  size_t segment = 0;
  while (resampled.size() < vertex_count) {
    const double position = cumulative_weights.back() * resampled.size() / vertex_count;
    while (cumulative_weights[segment + 1] <= position) ++segment;
    const double start = cumulative_weights[segment];
    const double end = cumulative_weights[segment + 1];
    resampled.push_back(contour[segment] + get_segment(contour, segment) * (position - start) / (end - start));
  }
  return resampled;
}

// Blur shortens a tip, and more so the sharper the tip is. Moves convex vertices outward to compensate.
Points restore_tips(const Points& contour, double blur_px) {
  const size_t vertex_count = contour.size();
  Points restored = contour;
  for (size_t i = 0; i < vertex_count; ++i) {
    // Returns the first vertex in the direction of `stride` that is at least a chord length from vertex i.
    const auto find_neighbor = [&](size_t stride) {
      size_t j = (i + stride) % vertex_count;
      for (size_t step = 0; step < vertex_count / 8 && length(contour[j] - contour[i]) < kTipChordLength * blur_px;
           ++step) {
        j = (j + stride) % vertex_count;
      }
      return contour[j];
    };
    const Point incoming = contour[i] - find_neighbor(vertex_count - 1);
    const Point outgoing = find_neighbor(1) - contour[i];
    const Point chord = incoming + outgoing;
    // The curvature of the circle through the three points, in units of 1 / blur_px.
    const double curvature =
        blur_px * 2 * cross(incoming, outgoing) / (length(incoming) * length(outgoing) * length(chord) + 1e-9);
    const double sharpness = std::min(curvature, 1.);
    if (sharpness > 0) {
      restored[i] += kTangentToNormal * chord / length(chord) * (kMaxTipExtension * blur_px * sharpness * sharpness);
    }
  }
  return restored;
}

// Returns the sample of `target` that lies at the same fraction of the search radius as `sample` does in `source`.
int map_sample(int sample, const EdgeProfile& source, const EdgeProfile& target) {
  return source.radius == target.radius ? sample : (sample * target.radius + source.radius / 2) / source.radius;
}

// Returns one sample per profile, on the path of minimum cost, by the Viterbi algorithm. The sequence is padded
// circularly at both ends, so that the path closes.
std::vector<int> find_min_cost_path(const std::vector<EdgeProfile>& profiles) {
  const size_t profile_count = profiles.size();
  const size_t padding = profile_count / 8;
  const auto get_profile = [&](size_t stage) -> const EdgeProfile& {
    return profiles[(stage + profile_count - padding) % profile_count];
  };

  std::vector<EdgeProfile::Samples> path_costs(profile_count + 2 * padding);
  EdgeProfile::Samples min_costs{};  // of reaching each sample from the previous stage
  for (size_t stage = 0; stage < path_costs.size(); ++stage) {
    const EdgeProfile& profile = get_profile(stage);
    const EdgeProfile& previous_profile = get_profile(stage + profile_count - 1);
    for (int k = 0; k <= 2 * profile.radius; ++k) {
      path_costs[stage][k] = profile.costs[k] + min_costs[map_sample(k, profile, previous_profile)];
    }
    // The transition cost is linear in the jump, so a two-pass distance transform minimizes over all predecessors.
    min_costs = path_costs[stage];
    const float step_cost = kSmoothnessCost / profile.radius;
    for (int k = 1; k <= 2 * profile.radius; ++k) min_costs[k] = std::min(min_costs[k], min_costs[k - 1] + step_cost);
    for (int k = 2 * profile.radius; k > 0; --k)
      min_costs[k - 1] = std::min(min_costs[k - 1], min_costs[k] + step_cost);
  }

  // Backtrack.
  std::vector<int> samples(profile_count);
  int sample = get_profile(path_costs.size()).radius;
  for (size_t stage = path_costs.size(); stage-- > padding;) {
    const EdgeProfile& profile = get_profile(stage);
    const int successor = map_sample(sample, get_profile(stage + 1), profile);
    const auto costs = path_costs[stage].begin();
    for (int k = 0; k <= 2 * profile.radius; ++k)
      costs[k] += kSmoothnessCost / profile.radius * std::abs(k - successor);
    sample = std::min_element(costs, costs + 2 * profile.radius + 1) - costs;
    samples[(stage - padding) % profile_count] = sample;
  }
  return samples;
}

template <class Value>
Value compute_quantile(std::vector<Value> values, double fraction) {
  const auto element = values.begin() + size_t(fraction * values.size());
  std::ranges::nth_element(values, element);
  return *element;
}

bool is_slender(const ShapeMeasurements& shape) { return shape.max_feret > kSlenderAspectRatio * shape.min_feret; }

// Samples the edge profiles of one pass.
struct ProfileSampler {
  const ImageView& image;
  const ShapeMeasurements& shape;  // of the initial contour
  Point major_direction;           // a unit vector
  const Points& smoothed_contour;  // defines the normals
  double network_pixel_size;
  double radius_scale;

  // Returns the profile through `center`, along the normal of `vertex`.
  EdgeProfile sample_profile(Point center, size_t vertex, float noise_threshold) const {
    const Point tangent = get_tangent(smoothed_contour, vertex);
    const Point normal = kTangentToNormal * tangent / std::max(length(tangent), 1e-9);
    const double extent =
        length({shape.major_axis * dot(normal, major_direction), shape.minor_axis * cross(normal, major_direction)});
    const double radius_px = radius_scale * std::max({kSearchRadiusFraction * extent,
                                                      kMinRadiusToLengthRatio * shape.max_feret, network_pixel_size});
    return EdgeProfile(image, center, normal, std::max(radius_px, kMinSearchRadiusPx), noise_threshold);
  }
};

struct Appearance {
  EdgeProfile::Color color;
  float noise_threshold;  // the contrast that an edge must exceed
};

// Estimates the object's color and texture from about 12 profiles in its interior.
Appearance estimate_appearance(const ProfileSampler& sampler, const Points& contour) {
  const ShapeMeasurements& shape = sampler.shape;
  std::vector<float> texture_contrasts;
  std::vector<EdgeProfile::Color> colors;
  for (size_t i = 0; i < contour.size(); i += contour.size() / 12) {
    const Point center = shape.centroid + 0.4 * (contour[i] - shape.centroid);
    const EdgeProfile profile = sampler.sample_profile(center, i, INFINITY);
    colors.push_back(profile.center_color);

    // Only samples inside an inset ellipse count, so that the edge of a thin object is not mistaken for texture.
    const double margin = kEdgeWidthPx + length(profile.step);
    const double semi_major = shape.max_feret / 2 - margin;
    const double semi_minor = shape.min_feret / 2 - margin;
    float max_contrast = 0;
    if (semi_minor > 0 && !is_slender(shape)) {
      for (int k = 0; k <= 2 * profile.radius; ++k) {
        const Point position = center + profile.step * double(k - profile.radius);
        const Point local = (position - shape.centroid) * std::conj(sampler.major_direction);
        if (length({local.real() / semi_major, local.imag() / semi_minor}) < 1) {
          max_contrast = std::max(max_contrast, profile.contrasts[k]);
        }
      }
    }
    texture_contrasts.push_back(max_contrast);
  }
  return {
      .color = compute_quantile(colors, 0.5),
      .noise_threshold = EdgeProfile::kNoiseLevel + kMinEdgeToTextureRatio * compute_quantile(texture_contrasts, 0.6),
  };
}

// Returns one profile per vertex. A vertex within a pixel of the image border gets a zero step, which fixes it.
std::vector<EdgeProfile> sample_profiles(const ProfileSampler& sampler, const Points& contour, float noise_threshold) {
  std::vector<EdgeProfile> profiles;
  profiles.reserve(contour.size());
  for (size_t i = 0; i < contour.size(); ++i) {
    profiles.push_back(sampler.sample_profile(contour[i], i, noise_threshold));
    const Point to_corner = Point(sampler.image.width, sampler.image.height) - contour[i];
    const double border_distance = std::min({contour[i].real(), contour[i].imag(), to_corner.real(), to_corner.imag()});
    if (border_distance < 1) profiles.back().step = 0;
  }
  return profiles;
}

}  // namespace

Points refine_contour(const ImageView& image, Points contour, double network_pixel_size) {
  const ShapeMeasurements shape = measure_contour(contour);
  const Point major_direction = std::polar(1., shape.angle_degrees * pi / 180);
  double orientation = 0;  // twice the signed area
  for (size_t i = 0; i < contour.size(); ++i)
    orientation += cross(contour[i] - shape.centroid, get_segment(contour, i));
  if (orientation == 0) return {};
  if (orientation < 0) std::ranges::reverse(contour);

  double blur_px = 0;
  // The extra passes of a slender object have negative indices, and use the full search radius.
  for (int pass = is_slender(shape) ? -kPassCount : 0; pass < kPassCount; ++pass) {
    const double radius_scale = std::pow(kSearchRadiusDecay, std::max(pass, 0));
    contour = resample_contour(contour, shape.perimeter);
    const Points smoothed = smooth_contour(contour);
    const ProfileSampler sampler{image, shape, major_direction, smoothed, network_pixel_size, radius_scale};
    const Appearance appearance = estimate_appearance(sampler, contour);
    const std::vector<EdgeProfile> profiles = sample_profiles(sampler, contour, appearance.noise_threshold);
    const std::vector<int> samples = find_min_cost_path(profiles);

    Points edge_points;
    std::vector<double> blur_estimates;
    for (size_t i = 0; i < contour.size(); ++i) {
      edge_points.push_back(contour[i] + profiles[i].get_edge_offset(samples[i]));
      blur_estimates.push_back(profiles[i].estimate_blur(samples[i]));
    }
    blur_px = compute_quantile(blur_estimates, 0.5);
    if (pass == 0 && std::ranges::max(blur_estimates) == 0) return {};  // no sample is an edge

    std::vector<bool> is_background;
    double background_length = 0;
    for (size_t i = 0; i < contour.size(); ++i) {
      is_background.push_back(profiles[i].step != Point() && profiles[i].is_background(samples[i], appearance.color));
      if (is_background[i]) background_length += length(get_segment(contour, i));
    }
    const bool remove_background = background_length < kMaxBackgroundFraction * shape.perimeter;

    contour.clear();
    for (size_t i = 0; i < edge_points.size(); ++i) {
      // Normals intersect inside a tip. Vertices that have swapped their order there would form a loop.
      const bool is_in_order = dot(get_tangent(edge_points, i), get_tangent(smoothed, i)) > 0;
      if (is_in_order && !(is_background[i] && remove_background)) contour.push_back(edge_points[i]);
    }
    if (contour.size() < kMinVertices / 3) return {};
    contour = denoise_contour(contour);
  }
  return subdivide_contour(restore_tips(contour, blur_px));
}

}  // namespace d2agri
