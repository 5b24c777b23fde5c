// The viewer's layer of shapes.

import { boundsToBox, boxToBounds } from "d2agri/leaflet-coordinates.js";
import { boxesIntersect, computeBoundingBox, prepareCanvas, strokeShapes } from "d2agri/shapes.js";

/** @import { Shape } from "d2agri/shapes.js" */

const PANE_Z_INDEX = 300; // above the image, below the highlights
const VIEWPORT_PADDING_FRACTION = 0.4; // the canvas extends this far beyond each edge of the viewport
const LINE_WIDTH_CSS_PX = 1.4;
// With more shapes than this on the canvas, lines are one device pixel wide, which draws several times faster.
const MAX_THICK_LINE_SHAPE_COUNT = 300;

function getColorsByShape(shapes) {
  return new Map(shapes.map((shape) => [shape, shape.color]));
}

/**
 * Draws all shapes on one canvas that moves with the image.
 *
 * The canvas is redrawn only after the view stops moving, so the cost of panning is independent of the shape count.
 */
export class ShapeLayer {
  #map;
  #overlay;
  #canvas = document.createElement("canvas");
  /** What the canvas shows: zoom, bounds, context, lineWidth and colorsByShape. Null if it needs a full redraw. */
  #renderState = null;

  /** @param {L.Map} map */
  constructor(map) {
    this.#map = map;
    map.createPane("shapes").style.zIndex = PANE_Z_INDEX;
    // L.svgOverlay accepts any element, and keeps it aligned with a region of the image.
    this.#overlay = L.svgOverlay(this.#canvas, boxToBounds([0, 0, 1, 1]), { pane: "shapes" }).addTo(map);
  }

  /** @param {boolean} isVisible */
  setVisible(isVisible) {
    this.#overlay.setOpacity(isVisible ? 1 : 0);
  }

  /** Force a full redraw at the next call of `renderViewport` or `renderChanges`. */
  invalidate() {
    this.#renderState = null;
  }

  /**
   * Redraw the whole canvas, unless it already covers the viewport at the current zoom.
   *
   * @param {Shape[]} shapes
   */
  renderViewport(shapes) {
    const zoom = this.#map.getZoom();
    const viewportBounds = this.#map.getBounds();
    if (this.#renderState?.zoom === zoom && this.#renderState.bounds.contains(viewportBounds)) return;

    const bounds = this.#roundToScreenPixels(viewportBounds.pad(VIEWPORT_PADDING_FRACTION));
    const box = boundsToBox(bounds);
    const scale = 2 ** zoom;
    const shapeCount = shapes.filter((shape) => boxesIntersect(shape.box, box)).length;
    const lineWidthCssPx = shapeCount > MAX_THICK_LINE_SHAPE_COUNT ? 1 / devicePixelRatio : LINE_WIDTH_CSS_PX;
    this.#renderState = {
      zoom,
      bounds,
      context: prepareCanvas(this.#canvas, box, scale * devicePixelRatio),
      lineWidth: lineWidthCssPx / scale,
      colorsByShape: getColorsByShape(shapes),
    };
    this.#redrawRegion(box, shapes);
    this.#overlay.setBounds(bounds);
  }

  /**
   * Redraw only the region in which shapes were added, removed or recolored since the last render.
   *
   * @param {Shape[]} shapes All shapes, including the unchanged ones.
   */
  renderChanges(shapes) {
    if (!this.#renderState) {
      this.renderViewport(shapes);
      return;
    }
    const oldColors = this.#renderState.colorsByShape;
    const newColors = getColorsByShape(shapes);
    this.#renderState.colorsByShape = newColors;

    const allShapes = [...shapes, ...oldColors.keys()];
    const changedShapes = allShapes.filter((shape) => oldColors.get(shape) !== newColors.get(shape));
    if (changedShapes.length === 0) return;
    const corners = changedShapes.flatMap(({ box }) => [box.slice(0, 2), box.slice(2)]);
    this.#redrawRegion(computeBoundingBox(corners), shapes);
  }

  /** The browser would resample a canvas that is not aligned with whole screen pixels. */
  #roundToScreenPixels(bounds) {
    const corners = [bounds.getSouthWest(), bounds.getNorthEast()];
    const roundedCorners = corners.map((corner) => this.#map.unproject(this.#map.project(corner).round()));
    return L.latLngBounds(roundedCorners);
  }

  #redrawRegion([x1, y1, x2, y2], shapes) {
    const { context, lineWidth } = this.#renderState;
    const margin = 2 * lineWidth;
    const box = [x1 - margin, y1 - margin, x2 + margin, y2 + margin];
    const rectangle = [box[0], box[1], box[2] - box[0], box[3] - box[1]];
    const intersectingShapes = shapes.filter((shape) => boxesIntersect(shape.box, box));

    context.save();
    context.beginPath();
    context.rect(...rectangle);
    context.clip();
    context.clearRect(...rectangle);
    strokeShapes(context, intersectingShapes, lineWidth);
    context.restore();
  }
}
