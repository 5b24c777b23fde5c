// Pointer and keyboard input of the drawing tools.

import { getBoxCenter } from "d2agri/shapes.js";

/** @import { Point } from "d2agri/shapes.js" */
/** @import { Viewer } from "d2agri/viewer.js" */

const DRAG_THRESHOLD_CSS_PX = 5; // a press that moves no further is a click
const CLOSE_RADIUS_CSS_PX = 8; // a click this close to a polygon's first or last vertex completes it
const MIN_POLYGON_VERTEX_COUNT = 3;
const PRIMARY_BUTTON = 0; // in PointerEvent.button
const PRIMARY_BUTTON_MASK = 1; // in PointerEvent.buttons

// minPointCount: a gesture with fewer points is discarded.
// maxClickCount: the gesture completes after this many clicks.
// dragMode: a drag records every pointer position ("path"), or only its two ends ("box" and "line").
const GESTURES_BY_TOOL = {
  prompt: { minPointCount: 1, maxClickCount: 1, dragMode: "box" },
  draw: { minPointCount: MIN_POLYGON_VERTEX_COUNT, maxClickCount: Infinity, dragMode: "path" },
  exclude_region: { minPointCount: MIN_POLYGON_VERTEX_COUNT, maxClickCount: Infinity, dragMode: "path" },
  split: { minPointCount: 2, maxClickCount: 2, dragMode: "path" },
  scale: { minPointCount: 2, maxClickCount: 2, dragMode: "line" },
};

/** Converts drags, clicks and the space bar into the points of a line, a box or a polygon, and shows a preview. */
export class GestureRecorder {
  #viewer;
  #onComplete;
  /** Entry of GESTURES_BY_TOOL, or null if the active tool does not draw. */
  #gesture = null;
  /** @type {Point[]} Points of the gesture so far, without those of the current press. */
  #points = [];
  /** @type {{points: Point[], isDrag: boolean} | null} Set while the primary button is down. */
  #press = null;

  /**
   * @param {Viewer} viewer
   * @param {(points: Point[]) => void} onComplete Called with the points of a completed gesture, in image pixels.
   */
  constructor(viewer, onComplete) {
    this.#viewer = viewer;
    this.#onComplete = onComplete;
    viewer.element.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    viewer.element.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    viewer.element.addEventListener("pointerup", (event) => this.#handlePointerUp(event));
    viewer.element.addEventListener("pointercancel", () => this.cancelGesture());
    viewer.element.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    viewer.element.addEventListener("contextmenu", (event) => {
      if (this.#gesture) event.preventDefault();
    });
  }

  /** @returns {boolean} Whether a gesture has started and is not complete. */
  get isRecording() {
    return this.#points.length > 0 || this.#press !== null;
  }

  /**
   * Cancel the current gesture and switch tools. With a drawing tool, the right button pans instead of the left.
   *
   * @param {string} tool
   */
  setTool(tool) {
    this.#gesture = GESTURES_BY_TOOL[tool] ?? null;
    this.#viewer.element.classList.toggle("drawing", this.#gesture !== null);
    if (this.#gesture) {
      this.#viewer.map.dragging.disable();
    } else {
      this.#viewer.map.dragging.enable();
    }
    this.cancelGesture();
  }

  /** Discard the recorded points and remove the preview. */
  cancelGesture() {
    this.#points = [];
    this.#press = null;
    this.#viewer.setHighlight("preview", []);
  }

  /** Return the distance between two image points in CSS pixels. */
  #computeScreenDistance([x1, y1], [x2, y2]) {
    return Math.hypot(x2 - x1, y2 - y1) * this.#viewer.scale;
  }

  #renderPreview(points) {
    if (this.#gesture.dragMode !== "box") {
      this.#viewer.setHighlight("preview", [points], { isClosed: false });
      return;
    }
    const [x1, y1] = points[0];
    const [x2, y2] = points.at(-1);
    const corners = [
      [x1, y1],
      [x2, y1],
      [x2, y2],
      [x1, y2],
    ];
    this.#viewer.setHighlight("preview", [corners]);
  }

  #completeGesture(points) {
    this.cancelGesture();
    if (points.length >= this.#gesture.minPointCount) this.#onComplete(points);
  }

  #closesPolygon(point) {
    if (this.#points.length < MIN_POLYGON_VERTEX_COUNT) return false;
    const endpoints = [this.#points[0], this.#points.at(-1)];
    return endpoints.some((endpoint) => this.#computeScreenDistance(endpoint, point) < CLOSE_RADIUS_CSS_PX);
  }

  #addPoint(point) {
    if (this.#closesPolygon(point)) {
      this.#completeGesture(this.#points);
      return;
    }
    this.#points.push(point);
    if (this.#points.length === this.#gesture.maxClickCount) {
      this.#completeGesture(this.#points);
    } else {
      // The point is repeated so that a single point is drawn as a dot.
      this.#renderPreview([...this.#points, point]);
    }
  }

  #handlePointerDown(event) {
    if (!this.#gesture) return;
    if (!event.isPrimary) {
      // A second touch point starts a pinch zoom.
      this.cancelGesture();
      return;
    }
    this.#viewer.element.focus({ preventScroll: true });
    this.#viewer.element.setPointerCapture(event.pointerId);
    if (event.button === PRIMARY_BUTTON) {
      this.#press = { points: [this.#viewer.getImagePoint(event)], isDrag: false };
    }
  }

  #handlePointerMove(event) {
    if (!this.#gesture) return;
    if (event.buttons > PRIMARY_BUTTON_MASK) {
      this.#viewer.map.panBy([-event.movementX, -event.movementY], { animate: false });
      return;
    }
    const point = this.#viewer.getImagePoint(event);
    if (this.#press) {
      this.#extendPress(point);
      this.#renderPreview([...this.#points, ...this.#press.points]);
    } else if (this.isRecording) {
      this.#renderPreview([...this.#points, point]);
    }
  }

  #extendPress(point) {
    const startPoint = this.#press.points[0];
    if (this.#computeScreenDistance(startPoint, point) > DRAG_THRESHOLD_CSS_PX) this.#press.isDrag = true;
    if (this.#gesture.dragMode === "path") {
      this.#press.points.push(point);
    } else {
      this.#press.points = [startPoint, point];
    }
  }

  #handlePointerUp(event) {
    const press = this.#press;
    if (!press || event.button !== PRIMARY_BUTTON) return;
    this.#press = null;
    if (!press.isDrag) {
      this.#addPoint(press.points[0]);
    } else if (this.#points.length === 0) {
      // A drag without preceding clicks is a whole gesture.
      this.#completeGesture(press.points);
    } else if (this.#gesture.dragMode === "path") {
      this.#points.push(...press.points);
    } else {
      this.#addPoint(press.points.at(-1));
    }
  }

  /** The space bar adds a point at the center of the viewport, and Enter completes the gesture. */
  #handleKeyDown(event) {
    if (!this.#gesture) return;
    if (event.key === "Enter") {
      event.preventDefault();
      this.#completeGesture(this.#points);
    } else if (event.key === " ") {
      event.preventDefault();
      this.#addPoint(getBoxCenter(this.#viewer.visibleBox));
    }
  }
}
