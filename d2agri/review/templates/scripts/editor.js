// The tools and commands that edit the open image.

import { postJson } from "d2agri/api.js";
import { getCategoryColor, UNCOUNTED_COLOR } from "d2agri/colors.js";
import { getElement, renderLegend } from "d2agri/dom.js";
import { clearErrorMessage, showErrorMessage } from "d2agri/error-message.js";
import { GestureRecorder } from "d2agri/gesture-recorder.js";
import { boxesIntersect, computeBoundingBox, decodePolygon } from "d2agri/shapes.js";
import { clearSidebar, renderFlaggedList, renderImageCorrections, renderMeasurements } from "d2agri/sidebar.js";
import { Viewer } from "d2agri/viewer.js";

/** @import { ImageDocument } from "d2agri/image-document.js" */
/** @import { Shape } from "d2agri/shapes.js" */
/** @import { ViewerImage } from "d2agri/viewer.js" */

// The prompt model takes seconds to encode each new window of the image, so requests wait until the view is stable.
const PREPARE_DEBOUNCE_MS = 400;

// A command's button is enabled while the number of selected objects is in this range.
const SELECTION_RANGES_BY_BUTTON_ID = {
  remove: { min: 1, max: Infinity },
  reclassify: { min: 1, max: Infinity },
  refine: { min: 1, max: Infinity },
  merge: { min: 2, max: Infinity },
  redraw: { min: 1, max: 1 },
};

function getToolInput(tool) {
  return document.querySelector(`#tools [value=${tool}]`);
}

/** Return the entered class name. If it is blank, prompt the user for one and return null. */
function requireClassName() {
  const input = getElement("class-name");
  const className = input.value.trim();
  if (className) return className;
  showErrorMessage("Type a class first.");
  input.focus();
  return null;
}

/** Converts user input into edits of the open image, and renders their results. */
export class Editor {
  /** @type {ImageDocument | null} */
  imageDocument = null;

  #onEditFinished;
  #viewer = new Viewer();
  #gestureRecorder = new GestureRecorder(this.#viewer, (points) => this.#handleGesture(points));
  #tool = "select";
  /** Only ever appended to, so that each class keeps its color. */
  #classNames = [];
  /** Id of the object whose mask the next gesture replaces, or null if it adds an object. */
  #redrawId = null;
  #prepareTimerId = 0;
  #isPreparing = false;

  /** @param {() => void} onEditFinished Called when an edit has succeeded or failed. */
  constructor(onEditFinished) {
    this.#onEditFinished = onEditFinished;
    this.#viewer.onHover = (shape) => this.#renderDetails(shape);
    this.#viewer.onSelect = (shape, event) => this.#handleSelect(shape, event);
    this.#viewer.map.on("moveend", () => this.#schedulePrepare());
    this.#addCommandListeners();
    this.#addInputListeners();
    this.#setTool("select");
  }

  /**
   * @param {ImageDocument} imageDocument A loaded document.
   * @param {ViewerImage} image The result of its `load`. `closeImage` revokes the URL.
   */
  openImage(imageDocument, image) {
    this.imageDocument = imageDocument;
    this.#viewer.showImage(image, []);
    this.#setTool(this.#tool);
    this.render();
  }

  /** Empty the viewer. Commands are ignored until the next `openImage`. */
  closeImage() {
    if (this.#viewer.image) URL.revokeObjectURL(this.#viewer.image.url);
    this.imageDocument = null;
    this.#viewer.showImage(null, []);
    this.#setSelection([]);
    getElement("image-checked").checked = false;
    getElement("undo").disabled = true;
    getElement("redo").disabled = true;
    renderLegend([]);
    clearSidebar();
  }

  /** Render the open image after its objects have been reloaded, which may have reassigned their ids. */
  renderReloadedImage() {
    if (this.#redrawId !== null) this.#setTool(this.#tool);
    this.render();
  }

  /** @param {string[]} classNames Those that are new are assigned the next colors, in order. */
  registerClassNames(classNames) {
    this.#classNames = [...new Set([...this.#classNames, ...classNames])];
  }

  /**
   * Render the open image's objects, corrections and measurements.
   *
   * @param {Shape[]} [selectedShapes] Those that still exist become the selection.
   *     Defaults to the current selection.
   */
  render(selectedShapes = this.#viewer.selectedShapes) {
    if (!this.imageDocument) return;
    const { state, shapesById, orderedShapes } = this.imageDocument;

    this.#applyClassColors(orderedShapes);
    this.#viewer.setShapes(orderedShapes);
    this.#viewer.setHighlight("excluded-region", state.excluded_regions.map(decodePolygon));
    this.#viewer.setHighlight("scale-line", state.scale ? [state.scale.points] : [], { isClosed: false });

    renderImageCorrections(state, (edit) => this.#submitEdit(edit));
    getElement("image-checked").checked = state.is_checked;
    getElement("undo").disabled = !state.can_undo;
    getElement("redo").disabled = !state.can_redo;

    this.#setSelection(selectedShapes.filter((shape) => shapesById.get(shape.instance.id) === shape));
    this.renderMeasurementPanels();
  }

  /** Render the flagged list and the details panel, without redrawing the shapes. */
  renderMeasurementPanels() {
    // New flags change the order in which "Next object" visits the shapes.
    this.#viewer.shapes = this.imageDocument.orderedShapes;
    renderFlaggedList(this.imageDocument, this.#viewer.shapes, (shape) => {
      this.#viewer.zoomToShape(shape);
      this.#setSelection([shape]);
    });
    this.#renderDetails(this.#viewer.hoveredShape);
  }

  #addCommandListeners() {
    const commandsByElementId = {
      remove: () => this.#editSelection({ kind: "remove" }),
      reclassify: () => this.#reclassifySelection(),
      refine: () => this.#editSelection({ kind: "refine" }),
      merge: () => this.#editSelection({ kind: "merge" }),
      redraw: () => this.#startRedraw(),
      undo: () => this.#submitEdit({ kind: "undo" }),
      redo: () => this.#submitEdit({ kind: "redo" }),
      "image-checked": () => this.#submitEdit({ kind: "set_checked", is_checked: getElement("image-checked").checked }),
      "select-all": () => this.#setSelection(this.#viewer.shapes),
    };
    for (const [elementId, command] of Object.entries(commandsByElementId)) {
      getElement(elementId).addEventListener("click", () => {
        if (this.imageDocument) command();
      });
    }
  }

  #addInputListeners() {
    // A click, unlike a change event, also resets a tool that is already active.
    getElement("tools").addEventListener("click", (event) => {
      if (event.target.name === "tool") this.#setTool(event.target.value);
    });
    getElement("class-name").addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.#viewer.element.focus();
    });
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape") this.#handleEscape();
    });
  }

  /** Set the color of each shape by its class, and update the legend. */
  #applyClassColors(shapes) {
    this.registerClassNames(shapes.map((shape) => shape.instance.class_name));
    const uncountedIds = new Set(this.imageDocument.measurements.uncounted_ids);
    // The key of uncounted objects is null.
    const shapesByClassName = Map.groupBy(shapes, ({ instance }) =>
      uncountedIds.has(instance.id) ? null : instance.class_name,
    );

    const legendEntries = [];
    for (const [className, classShapes] of shapesByClassName) {
      const color = className === null ? UNCOUNTED_COLOR : getCategoryColor(this.#classNames.indexOf(className));
      for (const shape of classShapes) shape.color = color;
      legendEntries.push({ color, name: className ?? "not counted", count: classShapes.length });
    }
    renderLegend(legendEntries);
  }

  #renderDetails(hoveredShape) {
    if (!this.imageDocument) return;
    renderMeasurements(this.imageDocument, hoveredShape ?? this.#viewer.selectedShapes.at(-1));
  }

  #renderToolHint() {
    const hint = getElement("tool-hint");
    if (this.#tool === "prompt" && this.#isPreparing) {
      hint.textContent = "Preparing the photo…";
      return;
    }
    const sentences = [];
    if (this.#redrawId !== null) sentences.push("Redrawing the chosen object.");
    sentences.push(getToolInput(this.#tool).dataset.hint);
    if (this.#tool !== "select") sentences.push("The right button pans.");
    hint.textContent = sentences.join(" ");
  }

  #setTool(tool, redrawId = null) {
    this.#tool = tool;
    this.#redrawId = redrawId;
    getToolInput(tool).checked = true;
    this.#gestureRecorder.setTool(tool);
    this.#renderToolHint();
    this.#schedulePrepare();
  }

  #setSelection(shapes) {
    this.#viewer.setSelection(shapes);
    getElement("selection-count").textContent = `${shapes.length || "None"} chosen`;
    for (const [buttonId, { min, max }] of Object.entries(SELECTION_RANGES_BY_BUTTON_ID)) {
      getElement(buttonId).disabled = shapes.length < min || shapes.length > max;
    }
    this.#renderDetails(null);
  }

  /** Handle a click in the viewport, or on "Next object" or "Previous object". */
  #handleSelect(shape, event) {
    const isViewportClick = this.#viewer.element.contains(event.target);
    if (isViewportClick && this.#tool !== "select") return;

    const isMultiSelect = event.shiftKey || event.ctrlKey || event.metaKey || getElement("multi-select").checked;
    const selection = new Set(isViewportClick && isMultiSelect ? this.#viewer.selectedShapes : []);
    if (selection.has(shape)) {
      selection.delete(shape);
    } else if (shape) {
      selection.add(shape);
    }
    this.#setSelection([...selection]);
  }

  /** Each press cancels one of the gesture, the tool and the selection, in that order. */
  #handleEscape() {
    clearErrorMessage();
    if (this.#gestureRecorder.isRecording) {
      this.#gestureRecorder.cancelGesture();
    } else if (this.#tool !== "select") {
      this.#setTool("select");
    } else {
      this.#setSelection([]);
    }
  }

  #handleGesture(points) {
    if (!this.imageDocument) return;
    switch (this.#tool) {
      case "scale":
        this.#openScaleDialog(points);
        break;
      case "exclude_region":
        this.#submitEdit({ kind: "exclude_region", points });
        break;
      case "split":
        this.#splitObjects(points);
        break;
      default:
        this.#createMask(points);
    }
  }

  async #submitEdit(edit) {
    const imageDocument = this.imageDocument;
    clearErrorMessage();
    getElement("save-status").value = "Saving…";

    let addedShapes = [];
    try {
      const result = imageDocument.submitEdit(edit);
      // Removed objects disappear before the server responds.
      if (edit.kind === "remove") this.#viewer.setShapes(imageDocument.orderedShapes);
      addedShapes = await result;
    } catch (error) {
      // Without a response, it is unknown whether the server has received the edit.
      const outcome = error.status === 0 ? "The edit may not have been saved." : "The edit was not made.";
      showErrorMessage(`${outcome} ${error.message}`);
    }

    if (imageDocument === this.imageDocument) {
      const selectsAddedShapes = addedShapes.length > 0 && edit.kind !== "discard";
      this.render(selectsAddedShapes ? addedShapes : this.#viewer.selectedShapes);
    }
    this.#onEditFinished();
  }

  #editSelection(edit) {
    const ids = this.#viewer.selectedShapes.map((shape) => shape.instance.id);
    this.#setSelection([]);
    this.#submitEdit({ ...edit, ids });
  }

  #reclassifySelection() {
    const className = requireClassName();
    if (className) this.#editSelection({ kind: "reclassify", class_name: className });
  }

  #startRedraw() {
    const tool = this.#tool === "prompt" ? "prompt" : "draw";
    this.#setTool(tool, this.#viewer.selectedShapes[0].instance.id);
  }

  #splitObjects(points) {
    const lineBox = computeBoundingBox(points);
    const candidates = this.#viewer.shapes.filter((shape) => boxesIntersect(shape.box, lineBox));
    this.#submitEdit({ kind: "split", points, ids: candidates.map((shape) => shape.instance.id) });
  }

  /** Add or redraw an object from a gesture of the draw or prompt tool. */
  #createMask(points) {
    const className = requireClassName();
    if (!className) return;
    const edit = {
      kind: this.#tool,
      points,
      class_name: className,
      redraw_id: this.#redrawId,
      refine: getElement("refine-new-masks").checked,
    };
    if (this.#tool === "prompt") edit.visible_box = this.#viewer.visibleBox;
    this.#submitEdit(edit);
    // A redraw applies to one gesture only.
    if (this.#redrawId !== null) this.#setTool(this.#tool);
  }

  #openScaleDialog(points) {
    const dialog = getElement("scale-dialog");
    const imageDocument = this.imageDocument;
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue !== "set") return;
      if (imageDocument !== this.imageDocument) {
        showErrorMessage("The scale was not set, because the image has changed since its two points were clicked.");
        return;
      }
      this.#submitEdit({
        kind: "set_scale",
        points,
        distance_mm: getElement("scale-distance").valueAsNumber,
        for_all: getElement("scale-for-all").checked,
      });
      this.#setTool("select");
    };
    dialog.showModal();
  }

  #schedulePrepare() {
    clearTimeout(this.#prepareTimerId);
    if (this.#tool !== "prompt" || !this.imageDocument) return;
    this.#prepareTimerId = setTimeout(() => this.#preparePromptWindow(), PREPARE_DEBOUNCE_MS);
  }

  /** Have the server encode the visible region in advance, so that a prompt is answered quickly. */
  async #preparePromptWindow() {
    if (this.#isPreparing || !this.imageDocument) {
      this.#schedulePrepare();
      return;
    }
    this.#isPreparing = true;
    this.#renderToolHint();
    try {
      await postJson(`${this.imageDocument.apiPath}/prepare`, { visible_box: this.#viewer.visibleBox });
    } catch (error) {
      showErrorMessage(error.message);
    }
    this.#isPreparing = false;
    this.#renderToolHint();
  }
}
