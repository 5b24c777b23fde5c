// The data embedded in report.html by d2agri.reporting.lot_page. An image and its polygons are parsed on first use.

import { getElement } from "d2agri/dom.js";
import { Shape } from "d2agri/shapes.js";

/** @import { CellValue } from "d2agri/dom.js" */
/** @import { EncodedPolygon } from "d2agri/shapes.js" */
/** @import { ViewerImage } from "d2agri/viewer.js" */

/**
 * One row of objects.csv.
 *
 * @typedef {object} Instance
 * @property {number} rowIndex Index in `reportData.rows`.
 * @property {CellValue[]} values One value per column of `reportData.columns`.
 * @property {number} imageIndex Index in `reportData.photos`.
 * @property {number} objectNumber The `object` column, which is unique within an image.
 */

/**
 * @typedef {object} ImageAnnotations
 * @property {string} overlay URL of the overlay file.
 * @property {Record<number, EncodedPolygon[]>} outlines Polygons by object number.
 * @property {EncodedPolygon[][]} [others] Polygons of reference objects and lines.
 */

/** @typedef {ViewerImage & ImageAnnotations} EmbeddedImage */

export const reportData = JSON.parse(getElement("report-data").textContent);

/**
 * @param {string} columnName
 * @returns {number} Index in `reportData.columns` and `Instance.values`, or -1.
 */
export function findColumnIndex(columnName) {
  return reportData.columns.findIndex((column) => column.name === columnName);
}

function createInstances() {
  const imageColumnIndex = findColumnIndex("photo");
  const objectColumnIndex = findColumnIndex("object");
  const imageIndicesByName = new Map(reportData.photos.map((image, index) => [image.name, index]));
  return reportData.rows.map((values, rowIndex) => ({
    rowIndex,
    values,
    imageIndex: imageIndicesByName.get(values[imageColumnIndex]),
    objectNumber: values[objectColumnIndex],
  }));
}

/** @type {Instance[]} */
export const instances = createInstances();

const instancesByImageIndex = Map.groupBy(instances, (instance) => instance.imageIndex);
const embeddedImageCache = new Map();
const shapeCache = new Map();

/**
 * @param {number} imageIndex
 * @returns {EmbeddedImage | null} Null if the image could not be read.
 */
export function getEmbeddedImage(imageIndex) {
  if (!embeddedImageCache.has(imageIndex)) {
    const element = getElement(`image-data-${imageIndex}`);
    embeddedImageCache.set(imageIndex, element && JSON.parse(element.textContent));
  }
  return embeddedImageCache.get(imageIndex);
}

/**
 * @param {Instance} instance
 * @returns {Shape | null} The same Shape on every call. Null for an object in a video.
 */
export function getInstanceShape(instance) {
  if (!shapeCache.has(instance)) {
    const encodedPolygons = getEmbeddedImage(instance.imageIndex)?.outlines[instance.objectNumber];
    shapeCache.set(instance, encodedPolygons ? new Shape(encodedPolygons, instance) : null);
  }
  return shapeCache.get(instance);
}

/**
 * @param {number} imageIndex
 * @returns {Shape[]} The image's reference objects and lines, which have no `instance`, followed by its objects.
 */
export function getImageShapes(imageIndex) {
  const referencePolygons = getEmbeddedImage(imageIndex)?.others ?? [];
  const referenceShapes = referencePolygons.map((encodedPolygons) => new Shape(encodedPolygons));
  const imageInstances = instancesByImageIndex.get(imageIndex) ?? [];
  const instanceShapes = imageInstances.map(getInstanceShape).filter(Boolean);
  return [...referenceShapes, ...instanceShapes];
}
