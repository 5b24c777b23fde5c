// Stroke colors of shapes.

// Bright, for contrast against images. The first five are also distinguishable with color vision deficiency.
const PALETTE = ["#19d3a2", "#ff5c39", "#ffd21f", "#4aa8ff", "#f57bff", "#a6f24b", "#ffffff", "#b08cff", "#ff9fae"];
const GOLDEN_ANGLE_DEGREES = 137;

/** CSS color of shapes that are not counted, such as reference objects. */
export const UNCOUNTED_COLOR = "#a0a0a0";

/**
 * @param {number} categoryIndex Zero-based, without an upper limit.
 * @returns {string} CSS color.
 */
export function getCategoryColor(categoryIndex) {
  return PALETTE[categoryIndex] ?? `hsl(${categoryIndex * GOLDEN_ANGLE_DEGREES} 90% 60%)`;
}
