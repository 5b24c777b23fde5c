// The URL fragment (#photo-1, #photo-2, ...) stores the current image, so that Back and Reload restore it.

/** @returns {number | null} Zero-based image index in the URL fragment, or null if it has none. */
export function readImageIndexFromHash() {
  const match = location.hash.match(/^#photo-([1-9]\d*)$/);
  return match ? Number(match[1]) - 1 : null;
}

/**
 * Set the URL fragment without adding a history entry.
 *
 * @param {number} imageIndex Zero-based.
 */
export function writeImageIndexToHash(imageIndex) {
  history.replaceState(null, "", `#photo-${imageIndex + 1}`);
}
