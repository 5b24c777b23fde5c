// Polygon geometry and canvas drawing.
//
// Coordinate frames, in all scripts:
//   image pixels:  the upright image at full resolution; origin at its top-left corner, y pointing down.
//   CSS pixels:    lengths on the screen. One CSS pixel is `devicePixelRatio` canvas pixels.

import { UNCOUNTED_COLOR } from "d2agri/colors.js";

/** @typedef {[number, number]} Point (x, y) in image pixels. */
/** @typedef {Point[]} Polygon Vertices in order. The first is not repeated at the end. */
/** @typedef {[number, number, number, number]} Box (x1, y1, x2, y2) in image pixels. */
/** @typedef {number[]} EncodedPolygon The first vertex, then the delta to each next one: x, y, dx, dy, ... */

// Quantization of an EncodedPolygon. Must equal the constant in d2agri.reporting.polygon_encoding.
const STEPS_PER_PIXEL = 10;

const hitTestContext = document.createElement("canvas").getContext("2d");

/**
 * @param {EncodedPolygon} encodedPolygon
 * @returns {Polygon}
 */
export function decodePolygon(encodedPolygon) {
  const polygon = [];
  let x = 0;
  let y = 0;
  for (let index = 0; index < encodedPolygon.length; index += 2) {
    x += encodedPolygon[index];
    y += encodedPolygon[index + 1];
    polygon.push([x / STEPS_PER_PIXEL, y / STEPS_PER_PIXEL]);
  }
  return polygon;
}

/**
 * @param {Point[]} points
 * @returns {Box} For no points, an inverted infinite box that intersects no finite box.
 */
export function computeBoundingBox(points) {
  const box = [Infinity, Infinity, -Infinity, -Infinity];
  for (const [x, y] of points) {
    box[0] = Math.min(box[0], x);
    box[1] = Math.min(box[1], y);
    box[2] = Math.max(box[2], x);
    box[3] = Math.max(box[3], y);
  }
  return box;
}

/**
 * @param {Box} box
 * @returns {Point}
 */
export function getBoxCenter([x1, y1, x2, y2]) {
  return [(x1 + x2) / 2, (y1 + y2) / 2];
}

/**
 * @param {Box} box
 * @returns {number} The larger of width and height, in image pixels.
 */
export function getBoxSize([x1, y1, x2, y2]) {
  return Math.max(x2 - x1, y2 - y1);
}

/**
 * @param {Box} boxA
 * @param {Box} boxB
 * @returns {boolean} Whether the boxes overlap or touch.
 */
export function boxesIntersect(boxA, boxB) {
  return boxA[0] <= boxB[2] && boxB[0] <= boxA[2] && boxA[1] <= boxB[3] && boxB[1] <= boxA[3];
}

/** The polygons of one object, with their bounding box, canvas path and stroke color. */
export class Shape {
  /** CSS color of the stroke. */
  color = UNCOUNTED_COLOR;

  /**
   * @param {EncodedPolygon[]} encodedPolygons
   * @param {object | null} [instance] The page's record of the object. A shape without one cannot be selected.
   */
  constructor(encodedPolygons, instance = null) {
    this.instance = instance;
    /** @type {Polygon[]} */
    this.polygons = encodedPolygons.map(decodePolygon);
    /** @type {Box} */
    this.box = computeBoundingBox(this.polygons.flat());
    /** In image pixels. */
    this.path = new Path2D();
    for (const polygon of this.polygons) {
      this.path.moveTo(...polygon[0]);
      for (const [x, y] of polygon) this.path.lineTo(x, y);
      this.path.closePath();
    }
  }

  /** @returns {Point} Center of the bounding box. */
  get center() {
    return getBoxCenter(this.box);
  }

  /** @returns {number} The larger of the bounding box's width and height, in image pixels. */
  get size() {
    return getBoxSize(this.box);
  }

  /**
   * @param {Point} point
   * @returns {boolean}
   */
  containsPoint([x, y]) {
    return boxesIntersect(this.box, [x, y, x, y]) && hitTestContext.isPointInPath(this.path, x, y);
  }
}

/**
 * Resize a canvas to cover a region of the image, which clears it.
 *
 * @param {HTMLCanvasElement} canvas
 * @param {Box} box The region.
 * @param {number} scale Canvas pixels per image pixel.
 * @returns {CanvasRenderingContext2D} A context whose coordinates are image pixels.
 */
export function prepareCanvas(canvas, [x1, y1, x2, y2], scale) {
  canvas.width = Math.max(Math.round((x2 - x1) * scale), 1);
  canvas.height = Math.max(Math.round((y2 - y1) * scale), 1);
  const context = canvas.getContext("2d");
  context.setTransform(scale, 0, 0, scale, -x1 * scale, -y1 * scale);
  return context;
}

/**
 * @param {CanvasRenderingContext2D} context From `prepareCanvas`.
 * @param {{path: Path2D, color: string}[]} shapes
 * @param {number} lineWidth In image pixels.
 */
export function strokeShapes(context, shapes, lineWidth) {
  context.lineWidth = lineWidth;
  context.lineJoin = "bevel";
  for (const shape of shapes) {
    context.strokeStyle = shape.color;
    context.stroke(shape.path);
  }
}
