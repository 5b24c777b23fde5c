// The list of images on the left of the page.

import { createElement, getElement } from "d2agri/dom.js";

/** Return the sort key of an image: issues first, then by descending flag count, then checked, then unavailable. */
function getSortKey(summary) {
  if (summary.unavailable_reason) return 2;
  if (summary.is_checked) return 1;
  if (summary.issue_text) return Number.MIN_SAFE_INTEGER;
  return -summary.flagged_count;
}

function formatSummary(summary) {
  if (summary.unavailable_reason) return summary.unavailable_reason;
  const parts = [`${summary.object_count ?? "no"} objects`];
  if (summary.is_checked) parts.push("✓ checked");
  if (summary.flagged_count) parts.push(`${summary.flagged_count} flagged`);
  if (summary.issue_text) parts.push(summary.issue_text);
  return parts.join(" · ");
}

function getStatusClass(summary) {
  if (summary.issue_text || summary.unavailable_reason) return "has-issue";
  if (summary.is_checked) return "checked";
  return "";
}

/** One button per image. An image keeps its initial position, so that no entry moves under the pointer. */
export class ImageList {
  #onOpen;
  /** In display order. */
  #buttonsByImageId = new Map();

  /** @param {(imageId: string) => void} onOpen Called when an entry is clicked. */
  constructor(onOpen) {
    this.#onOpen = onOpen;
  }

  /** @returns {string[]} Ids of the listed images, in display order. */
  get imageIds() {
    const visibleEntries = [...this.#buttonsByImageId].filter(([, button]) => !button.hidden);
    return visibleEntries.map(([imageId]) => imageId);
  }

  /**
   * Update the entries, append those of new images, and hide those of images that are not in the results.
   *
   * @param {object[]} summaries One per image, from /api/status.
   * @param {string | null} currentImageId The image to highlight.
   */
  render(summaries, currentImageId) {
    const sortedSummaries = summaries.toSorted((summaryA, summaryB) => getSortKey(summaryA) - getSortKey(summaryB));
    for (const summary of sortedSummaries) {
      const button = this.#buttonsByImageId.get(summary.id) ?? this.#appendButton(summary);
      button.lastChild.textContent = formatSummary(summary);
      button.className = getStatusClass(summary);
      button.ariaCurrent = summary.id === currentImageId ? "true" : null;
    }

    const existingIds = new Set(summaries.map((summary) => summary.id));
    for (const [imageId, button] of this.#buttonsByImageId) button.hidden = !existingIds.has(imageId);

    const checkedCount = summaries.filter((summary) => summary.is_checked).length;
    getElement("checked-count").textContent = `${checkedCount} of ${summaries.length} checked`;

    const unavailableCount = summaries.filter((summary) => summary.unavailable_reason).length;
    const unavailableElement = getElement("unavailable-count");
    unavailableElement.hidden = unavailableCount === 0;
    unavailableElement.textContent = `${unavailableCount} missing or replaced. The outputs keep the original rows.`;
  }

  #appendButton(summary) {
    const properties = { onclick: () => this.#onOpen(summary.id) };
    const button = createElement("button", properties, summary.name, createElement("small"));
    this.#buttonsByImageId.set(summary.id, button);
    getElement("image-list").append(createElement("li", {}, button));
    return button;
  }
}
