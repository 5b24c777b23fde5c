// The zoomable image viewer of the report and the review page. Its elements are in viewer.html.

import { getElement, loadImage } from "d2agri/dom.js";
import { boundsToBox, boxToBounds, IMAGE_CRS, pointToLatLng } from "d2agri/leaflet-coordinates.js";
import { ShapeLayer } from "d2agri/shape-layer.js";

/** @import { Box, Point, Shape } from "d2agri/shapes.js" */

/**
 * @typedef {object} ViewerImage
 * @property {string} url The image, possibly downscaled.
 * @property {number} width At full resolution, in image pixels.
 * @property {number} height At full resolution, in image pixels.
 * @property {number} [share] Scale factor of `url` relative to full resolution, in (0, 1]. Defaults to 1.
 * @property {string} [original] URL of the full-resolution file, if `url` is downscaled.
 */

// A zoom level is log2 of the CSS pixels per image pixel.
const MIN_ZOOM = -10;
const MAX_ZOOM = 5;
const MIN_PIXELATED_ZOOM = 2; // from this level, the image is scaled with nearest-neighbor interpolation
const IMAGE_PANE_Z_INDEX = 200;
const ZOOMED_SHAPE_VIEWPORT_FRACTION = 0.35; // size of a shape after zoomToShape, over the viewport's shorter edge
const CLICK_JITTER_CSS_PX = 6; // pointer movement after a click that does not count as hovering

/** Shows one image with its shapes, and handles panning, zooming, hovering and selection. */
export class Viewer {
  /** @type {ViewerImage | null} */
  image = null;
  /** @type {Shape[]} In the order in which "Next object" visits them. */
  shapes = [];
  /** @type {Shape[]} */
  selectedShapes = [];
  /** @type {Shape | null} */
  hoveredShape = null;
  /** @type {(shape: Shape | null) => void} Called when the shape under the pointer changes. */
  onHover = () => {};
  /** @type {(shape: Shape | null, event: MouseEvent) => void} Called on a click or "Next object"/"Previous object". */
  onSelect = () => {};

  #shapeLayer;
  #layersByName = new Map();
  /** @type {Promise<HTMLImageElement | null> | null} The pending or finished load of `image.original`. */
  #originalImageRequest = null;
  /** Client coordinates of the last pointerdown, until the pointer has moved away from it. */
  #lastClickPosition = null;
  /** Whether the image is refitted when the viewport is resized. */
  #isFitted = true;
  /** Index among the selectable shapes of the last one that was selected alone. */
  #lastSelectedIndex = 0;

  constructor() {
    this.element = getElement("viewport");
    this.map = L.map(this.element, {
      crs: IMAGE_CRS,
      attributionControl: false,
      boxZoom: false,
      doubleClickZoom: false,
      zoomControl: false,
      zoomAnimation: false,
      trackResize: false,
      zoomSnap: 0,
      minZoom: MIN_ZOOM,
      maxZoom: MAX_ZOOM,
    });
    this.map.setView([0, 0], 0);
    this.map.createPane("image").style.zIndex = IMAGE_PANE_Z_INDEX;
    this.#shapeLayer = new ShapeLayer(this.map);

    this.#addMapListeners();
    this.#addHoverListeners();
    this.#addControlListeners();
  }

  /** @returns {Box} The region in the viewport. It may extend beyond the image. */
  get visibleBox() {
    return boundsToBox(this.map.getBounds());
  }

  /** @returns {number} CSS pixels per image pixel. */
  get scale() {
    return 2 ** this.map.getZoom();
  }

  /**
   * Show an image, fitted to the viewport, and clear the selection.
   *
   * @param {ViewerImage | null} image Null empties the viewer.
   * @param {Shape[]} shapes
   */
  showImage(image, shapes) {
    // A copy, since #loadOriginalIfNeeded changes its scale factor.
    this.image = image && { ...image };
    this.#originalImageRequest = null;
    this.#setLayer("image", image && L.imageOverlay(image.url, this.#imageBounds, { pane: "image" }));

    this.shapes = shapes;
    this.#shapeLayer.invalidate();
    this.#lastSelectedIndex = 0;
    this.setSelection([]);
    this.#setHoveredShape(null);
    this.zoomToFit();
    this.#handleViewChange();
  }

  /**
   * Replace the shapes, or redraw them after their colors have changed. The view and the selection are unchanged.
   *
   * @param {Shape[]} shapes
   */
  setShapes(shapes) {
    this.shapes = shapes;
    this.#setHoveredShape(null);
    this.#shapeLayer.renderChanges(shapes);
  }

  /**
   * Highlight shapes as selected. Does not call `onSelect`.
   *
   * @param {Shape[]} shapes
   */
  setSelection(shapes) {
    this.selectedShapes = shapes;
    if (shapes.length === 1) {
      this.#lastSelectedIndex = Math.max(this.#selectableShapes.indexOf(shapes[0]), 0);
    }
    const polygons = shapes.flatMap((shape) => shape.polygons);
    this.setHighlight("selected", polygons);
  }

  /**
   * Draw lines in a light stroke over a dark casing, which is visible on any background.
   *
   * @param {string} name CSS class of the lines. They replace the previous highlight of this name.
   * @param {Point[][]} lines Vertices of each line. An empty array removes the highlight.
   * @param {{isClosed?: boolean}} [options] Whether the lines are polygons (the default) or open polylines.
   */
  setHighlight(name, lines, { isClosed = true } = {}) {
    if (lines.length === 0) {
      this.#setLayer(name, null);
      return;
    }
    const latLngs = lines.map((line) => {
      const vertices = isClosed ? [...line, line[0]] : line;
      return vertices.map(pointToLatLng);
    });
    const options = { interactive: false, smoothFactor: 0.3 };
    const casing = L.polyline(latLngs, { ...options, className: `${name} casing` });
    const stroke = L.polyline(latLngs, { ...options, className: `${name} stroke` });
    this.#setLayer(name, L.layerGroup([casing, stroke]));
  }

  /** Show the whole image, centered. */
  zoomToFit() {
    if (!this.image) return;
    const viewportSize = this.map.getSize();
    const zoom = Math.log2(Math.min(viewportSize.x / this.image.width, viewportSize.y / this.image.height));
    if (!Number.isFinite(zoom)) return; // a hidden viewport has size 0
    this.map.options.minZoom = Math.min(zoom - 1, 0);
    this.map.setView(this.#imageBounds.getCenter(), zoom, { animate: false });
    this.#isFitted = true;
  }

  /**
   * Show a shape enlarged, at the center of the viewport.
   *
   * @param {Shape} shape
   */
  zoomToShape(shape) {
    const viewportSize = this.map.getSize();
    const targetSize = ZOOMED_SHAPE_VIEWPORT_FRACTION * Math.min(viewportSize.x, viewportSize.y);
    const zoom = Math.log2(targetSize / Math.max(shape.size, 1));
    this.map.setView(pointToLatLng(shape.center), zoom, { animate: false });
    this.#isFitted = false;
  }

  /**
   * @param {MouseEvent} event
   * @returns {Point} Position of the pointer in image pixels.
   */
  getImagePoint(event) {
    const { lng, lat } = this.map.mouseEventToLatLng(event);
    return [lng, lat];
  }

  get #selectableShapes() {
    return this.shapes.filter((shape) => shape.instance);
  }

  get #imageBounds() {
    return boxToBounds([0, 0, this.image.width, this.image.height]);
  }

  /** Return the smallest selectable shape under the pointer, since a larger one would make it unreachable. */
  #findShapeUnderPointer(event) {
    const point = this.getImagePoint(event);
    const candidates = this.shapes.filter((shape) => shape.instance && shape.containsPoint(point));
    candidates.sort((shapeA, shapeB) => shapeA.size - shapeB.size);
    return candidates[0] ?? null;
  }

  /** Zoom to the next (`step` 1) or previous (`step` -1) shape, wrapping around, and report it to `onSelect`. */
  #selectAdjacentShape(step, event) {
    const shapes = this.#selectableShapes;
    if (shapes.length === 0) return;
    const selectedIndex = shapes.indexOf(this.selectedShapes.at(-1));
    let targetIndex;
    if (selectedIndex >= 0) {
      targetIndex = selectedIndex + step;
    } else {
      // If the last selected shape was removed, its successor has taken its index.
      targetIndex = this.#lastSelectedIndex + Math.min(step, 0);
    }
    const shape = shapes.at(targetIndex % shapes.length);
    this.zoomToShape(shape);
    this.onSelect(shape, event);
  }

  #setLayer(name, layer) {
    this.#layersByName.get(name)?.remove();
    layer?.addTo(this.map);
    this.#layersByName.set(name, layer);
  }

  #setHoveredShape(shape) {
    if (shape === this.hoveredShape) return;
    this.hoveredShape = shape;
    this.setHighlight("hovered", shape?.polygons ?? []);
    this.onHover(shape);
  }

  #addMapListeners() {
    this.map.on("moveend", () => this.#handleViewChange());
    this.map.on("dragstart zoomstart", () => {
      this.#isFitted = false;
    });
    this.map.on("click", ({ originalEvent }) => {
      this.onSelect(this.#findShapeUnderPointer(originalEvent), originalEvent);
    });
    const resizeObserver = new ResizeObserver(() => {
      this.map.invalidateSize();
      if (this.#isFitted) this.zoomToFit();
    });
    resizeObserver.observe(this.element);
  }

  #addHoverListeners() {
    // A click elsewhere can scroll the viewer under a stationary pointer, which must not change the details shown.
    const recordClickPosition = (event) => {
      this.#lastClickPosition = { x: event.clientX, y: event.clientY };
    };
    document.addEventListener("pointerdown", recordClickPosition, { capture: true });
    this.element.addEventListener("pointermove", (event) => {
      if (event.buttons || this.#isNearLastClick(event)) return;
      this.#lastClickPosition = null;
      this.#setHoveredShape(this.#findShapeUnderPointer(event));
    });
    this.element.addEventListener("pointerleave", () => this.#setHoveredShape(null));
  }

  #isNearLastClick(event) {
    if (!this.#lastClickPosition) return false;
    const { x, y } = this.#lastClickPosition;
    return Math.hypot(event.clientX - x, event.clientY - y) < CLICK_JITTER_CSS_PX;
  }

  #addControlListeners() {
    getElement("zoom-in").onclick = () => this.map.zoomIn();
    getElement("zoom-out").onclick = () => this.map.zoomOut();
    getElement("zoom-to-fit").onclick = () => this.zoomToFit();
    getElement("zoom-to-actual-size").onclick = () => this.map.setZoom(0, { animate: false });
    getElement("next-object").onclick = (event) => this.#selectAdjacentShape(1, event);
    getElement("previous-object").onclick = (event) => this.#selectAdjacentShape(-1, event);
    getElement("show-shapes").onchange = (event) => this.#shapeLayer.setVisible(event.target.checked);
  }

  #handleViewChange() {
    this.element.classList.toggle("pixelated", this.map.getZoom() >= MIN_PIXELATED_ZOOM);
    getElement("zoom-level").value = this.image ? `${Math.round(100 * this.scale)}%` : "";
    this.#shapeLayer.renderViewport(this.shapes);
    this.#loadOriginalIfNeeded();
  }

  /** Replace a downscaled image with its original file once it is displayed above its resolution. */
  async #loadOriginalIfNeeded() {
    const image = this.image;
    const notice = getElement("resolution-notice");
    notice.value = "";
    const scaleFactor = image?.share ?? 1;
    if (scaleFactor >= 1 || this.scale * devicePixelRatio <= scaleFactor) return;

    if (image.original) {
      this.#originalImageRequest ??= loadImage(image.original).catch(() => null);
    }
    const originalImage = await this.#originalImageRequest;
    if (image !== this.image) return;

    // The file may have been moved or replaced since the report was written.
    if (originalImage?.naturalWidth === image.width && originalImage.naturalHeight === image.height) {
      image.share = 1;
      this.#layersByName.get("image").setUrl(image.original);
    } else {
      const percent = Math.round(100 * scaleFactor);
      notice.value = `Reduced to ${percent}% to fit this page. d2agri review shows every pixel.`;
    }
  }
}
