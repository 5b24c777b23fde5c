// The image sampled along one normal of a contour, with the cost of placing the object's edge at each sample.
#pragma once

#include <algorithm>
#include <array>
#include <numbers>

#include "contours/contours.h"

namespace d2agri {

// The constants were tuned jointly, on the kinds of image that benchmarks/contour_refinement.py measures.
class EdgeProfile {
 public:
  static constexpr int kMaxRadius = 12;  // in steps
  static constexpr int kMaxSamples = 2 * kMaxRadius + 1;
  static constexpr float kNoiseLevel = 2.7;  // in gray levels
  using Color = std::array<float, 3>;
  using Samples = std::array<float, kMaxSamples>;

  Point step;  // from one sample to the next, pointing outward
  int radius;  // the samples are 0 to 2 * radius, and sample `radius` is on the contour
  Samples contrasts{};
  Samples costs{};
  Color center_color;

  // Samples `image` within `radius_px` of `center`, along the unit vector `normal`. A sample whose contrast is below
  // `noise_threshold` is not an edge.
  EdgeProfile(const ImageView& image, Point center, Point normal, double radius_px, float noise_threshold) {
    radius = std::clamp(int(radius_px / kMinStepPx + 0.5), 3, kMaxRadius);
    step = normal * std::max(radius_px / radius, kMinStepPx);
    sample_image(image, center);
    for (int k = 0; k <= 2 * radius; ++k) {
      // A shadow's boundary is a ramp, whose contrast is equally high three samples away. Subtracting that penalizes
      // it.
      const float ramp_contrast = (contrasts[std::max(k - 3, 0)] + contrasts[std::min(k + 3, 2 * radius)]) / 4;
      const float strength = std::min(contrasts[k] - ramp_contrast - noise_threshold, kMaxEdgeStrength);
      const float displacement = float(k - radius) / radius;
      is_edge_[k] = strength > 0;
      costs[k] =
          kDisplacementCost * displacement * displacement - (is_edge_[k] ? std::log(1 + strength / kWeakEdge) : 0);
    }
  }

  // Returns the vector from the contour to the centroid of the gradient peak at `sample`, or to `sample` itself if it
  // is not an edge.
  Point get_edge_offset(int sample) const {
    if (!is_edge_[sample]) return step * double(sample - radius);
    const float threshold = kPeakFraction * gradients_[sample];
    int first = sample;
    int last = sample;
    while (first > std::max(sample - 2, 0) && gradients_[first - 1] > threshold) --first;
    while (last < std::min(sample + 2, 2 * radius) && gradients_[last + 1] > threshold) ++last;
    double moment = 0;
    double mass = kNoiseLevel;
    for (int k = first; k <= last; ++k) {
      moment += (gradients_[k] - threshold) * (k - sample);
      mass += gradients_[k] - threshold;
    }
    return step * (sample - radius + moment / mass);
  }

  // Returns the standard deviation, in pixels, of the Gaussian blur that explains the gradient peak at `sample`, or 0
  // if it is not an edge.
  double estimate_blur(int sample) const {
    if (!is_edge_[sample]) return 0;
    double peak_area = 0;
    for (int k = std::max(sample - 3, 0); k <= std::min(sample + 3, 2 * radius); ++k) peak_area += gradients_[k];
    return length(step) * peak_area / gradients_[sample] / std::sqrt(2 * std::numbers::pi);
  }

  // Returns whether the whole profile lies in the background, as it does beyond a tip that the network predicted too
  // long.
  bool is_background(int sample, const Color& object_color) const {
    return !is_edge_[sample] && std::ranges::max(gradients_) < kWeakEdge &&
           compute_mean_squared_difference(center_color, object_color) > 4 * kWeakEdge * kWeakEdge;
  }

 private:
  // In gray levels.
  static constexpr float kWeakEdge = 16;
  static constexpr float kMaxEdgeStrength = 60;
  static constexpr float kBlackLevel = 37;

  static constexpr double kMinStepPx = 0.6;
  static constexpr float kDisplacementCost = 0.35;  // of a displacement by the whole radius
  static constexpr float kChromaWeight = 3.7;       // relative to luminance, because a shadow does not change the hue
  // The weight of a gradient that leads back toward the object's color, such as the outer side of a dark rim.
  static constexpr float kReverseGradientWeight = 0.75;
  static constexpr float kPeakFraction = 0.55;  // of a peak's height; lower samples are excluded from its centroid

  // Bilinear interpolation with a replicated border.
  static Color interpolate_color(const ImageView& image, Point position) {
    const float x = std::clamp(position.real() - 0.5, 0., image.width - 1.);
    const float y = std::clamp(position.imag() - 0.5, 0., image.height - 1.);
    const int left = std::min(int(x), image.width - 2);
    const int top = std::min(int(y), image.height - 2);
    const uint8_t* top_row = image.bgr + (int64_t(top) * image.width + left) * 3;
    const uint8_t* bottom_row = top_row + image.width * 3;
    Color color;
    for (int channel = 0; channel < 3; ++channel) {
      const float upper = top_row[channel] + (x - left) * (top_row[channel + 3] - top_row[channel]);
      const float lower = bottom_row[channel] + (x - left) * (bottom_row[channel + 3] - bottom_row[channel]);
      color[channel] = upper + (y - top) * (lower - upper);
    }
    return color;
  }

  static float compute_mean_squared_difference(const Color& a, const Color& b) {
    return ((a[0] - b[0]) * (a[0] - b[0]) + (a[1] - b[1]) * (a[1] - b[1]) + (a[2] - b[2]) * (a[2] - b[2])) / 3;
  }

  // The color difference relative to the intensity, so that an edge in shadow scores as high as one in full light.
  static float compute_contrast(const Color& a, const Color& b) {
    Color relative;
    for (int channel = 0; channel < 3; ++channel) {
      relative[channel] = 256 * (a[channel] - b[channel]) / (a[channel] + b[channel] + 2 * kBlackLevel);
    }
    const float luminance = (relative[0] + relative[1] + relative[2]) / 3;
    const float squared_chroma = compute_mean_squared_difference(relative, {luminance, luminance, luminance});
    return std::sqrt(luminance * luminance + kChromaWeight * kChromaWeight * squared_chroma);
  }

  // Fills center_color, and fills contrasts and gradients_ with central differences.
  void sample_image(const ImageView& image, Point center) {
    const int last = 2 * radius + 2;
    std::array<Color, kMaxSamples + 2> colors;
    for (int k = 0; k <= last; ++k) colors[k] = interpolate_color(image, center + step * double(k - radius - 1));
    center_color = colors[radius + 1];

    // The mean colors of the profile's two ends.
    const int end_sample_count = radius / 3 + 1;
    Color inner_color{};
    Color outer_color{};
    for (int k = 0; k < end_sample_count; ++k) {
      for (int channel = 0; channel < 3; ++channel) {
        inner_color[channel] += colors[k][channel] / end_sample_count;
        outer_color[channel] += colors[last - k][channel] / end_sample_count;
      }
    }

    for (int k = 0; k <= 2 * radius; ++k) {
      const Color& previous = colors[k];
      const Color& next = colors[k + 2];
      const bool leaves_inner_color =
          compute_mean_squared_difference(next, inner_color) > compute_mean_squared_difference(previous, inner_color);
      const bool approaches_outer_color =
          compute_mean_squared_difference(next, outer_color) < compute_mean_squared_difference(previous, outer_color);
      float weight = approaches_outer_color ? kReverseGradientWeight : 0;
      if (leaves_inner_color) weight = 1;
      contrasts[k] = weight * compute_contrast(next, previous);
      gradients_[k] = weight * std::sqrt(compute_mean_squared_difference(next, previous));
    }
  }

  Samples gradients_{};
  std::array<bool, kMaxSamples> is_edge_{};
};

}  // namespace d2agri
