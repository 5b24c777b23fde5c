// The panels on the right of the page.

import { createElement, getElement, renderDetails } from "d2agri/dom.js";

/** @import { Edit, ImageDocument } from "d2agri/image-document.js" */
/** @import { Shape } from "d2agri/shapes.js" */

const MAX_FLAGGED_ENTRY_COUNT = 100;

/**
 * @param {ImageDocument} imageDocument
 * @param {Shape | null | undefined} shape The object whose measurements to show. Without one, those of the image.
 */
export function renderMeasurements(imageDocument, shape) {
  const { measurements } = imageDocument;
  if (!shape) {
    renderDetails("This photo", measurements.image_columns, measurements.image_values);
    return;
  }
  const values = imageDocument.getValues(shape);
  if (values) {
    const [objectNumber, ...otherValues] = values;
    renderDetails(`Object ${objectNumber}`, measurements.object_columns.slice(1), otherValues);
    return;
  }
  const reason = measurements.uncounted_ids.includes(shape.instance.id) ? "not counted" : "being measured";
  renderDetails(`${shape.instance.class_name}: ${reason}`, [], []);
}

/** Empty the panels that describe the open image. */
export function clearSidebar() {
  renderDetails("", [], []);
  getElement("flagged-section").hidden = true;
  getElement("image-corrections").replaceChildren();
}

/**
 * List the objects that have quality flags, or hide the list if there are none.
 *
 * @param {ImageDocument} imageDocument
 * @param {Shape[]} shapes All of the image's shapes, in display order.
 * @param {(shape: Shape) => void} onSelect Called when an entry is clicked.
 */
export function renderFlaggedList(imageDocument, shapes, onSelect) {
  const flaggedShapes = shapes.filter((shape) => imageDocument.getFlags(shape));
  const listItems = flaggedShapes.slice(0, MAX_FLAGGED_ENTRY_COUNT).map((shape) => {
    const [objectNumber] = imageDocument.getValues(shape);
    const text = `${objectNumber}: ${imageDocument.getFlags(shape)}`;
    const button = createElement("button", { onclick: () => onSelect(shape) }, text);
    return createElement("li", {}, button);
  });
  const omittedCount = flaggedShapes.length - listItems.length;
  if (omittedCount > 0) listItems.push(createElement("li", {}, `and ${omittedCount} more (N)`));
  getElement("flagged-list").replaceChildren(...listItems);
  getElement("flagged-section").hidden = flaggedShapes.length === 0;
}

/**
 * List the corrections that apply to the whole image, each with a button that reverts it.
 *
 * @param {object} state `ImageDocument.state`.
 * @param {(edit: Edit) => void} onRevert Called with the reverting edit when a button is clicked.
 */
export function renderImageCorrections(state, onRevert) {
  const listItems = [];
  function addEntry(description, buttonText, edit) {
    const button = createElement("button", { onclick: () => onRevert(edit) }, buttonText);
    listItems.push(createElement("li", {}, description, button));
  }

  for (const regionIndex of state.excluded_regions.keys()) {
    addEntry(`Region ${regionIndex + 1} is left out`, "Put back", {
      kind: "restore_region",
      region_index: regionIndex,
    });
  }
  if (state.scale) {
    const scope = state.scale.for_all ? ", for all" : "";
    addEntry(`Scale: ${state.scale.mm} mm${scope}`, "Clear", { kind: "clear_scale" });
  }
  if (state.is_corrected) {
    addEntry("Your objects replace the model's", "Discard", { kind: "discard" });
  }
  getElement("image-corrections").replaceChildren(...listItems);
}
