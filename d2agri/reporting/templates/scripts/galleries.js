// Galleries of the objects that make up each reported rate, cropped from the embedded images.

import { createElement, formatValue, getElement, loadImage } from "d2agri/dom.js";
import { getEmbeddedImage, getInstanceShape, instances, reportData } from "d2agri/report-data.js";
import { getBoxSize, prepareCanvas, strokeShapes } from "d2agri/shapes.js";

/** @import { Instance } from "d2agri/report-data.js" */
/** @import { Box } from "d2agri/shapes.js" */

const INITIAL_THUMBNAIL_COUNT = 12;
const THUMBNAIL_BATCH_SIZE = 48; // added by "Show more"
const THUMBNAIL_SIZE_CANVAS_PX = 192;
const THUMBNAIL_STROKE_COLOR = "#ffffff70";
const CROP_TO_OBJECT_RATIO = 1.3;
const MIN_OBJECT_SIZE_PX = 4;
const LINE_WIDTH_CANVAS_PX = 1.5;

/**
 * Draw a region of an image with shapes on top.
 *
 * @param {HTMLCanvasElement} canvas Resized to the aspect ratio of `box`.
 * @param {object} options
 * @param {CanvasImageSource} options.source The decoded image, possibly downscaled.
 * @param {{width: number, height: number}} options.imageSize At full resolution, in image pixels.
 * @param {Box} options.box The region.
 * @param {{path: Path2D, color: string}[]} options.shapes
 * @param {number} options.canvasSize Length of the canvas's longer edge, in canvas pixels.
 */
export function drawCrop(canvas, { source, imageSize, box, shapes, canvasSize }) {
  const scale = canvasSize / getBoxSize(box);
  const context = prepareCanvas(canvas, box, scale);
  context.drawImage(source, 0, 0, imageSize.width, imageSize.height);
  strokeShapes(context, shapes, LINE_WIDTH_CANVAS_PX / scale);
}

function drawThumbnail({ instance, button, canvas }, bitmap, imageSize) {
  const shape = getInstanceShape(instance);
  const [centerX, centerY] = shape.center;
  const radius = (CROP_TO_OBJECT_RATIO * Math.max(shape.size, MIN_OBJECT_SIZE_PX)) / 2;
  drawCrop(canvas, {
    source: bitmap,
    imageSize,
    box: [centerX - radius, centerY - radius, centerX + radius, centerY + radius],
    shapes: [{ path: shape.path, color: THUMBNAIL_STROKE_COLOR }],
    canvasSize: THUMBNAIL_SIZE_CANVAS_PX,
  });
  button.ariaBusy = null;
}

/** Draw thumbnails grouped by image, so that only one decoded image is in memory at a time. */
async function drawThumbnails(thumbnails) {
  const thumbnailsByImageIndex = Map.groupBy(thumbnails, (thumbnail) => thumbnail.instance.imageIndex);
  for (const [imageIndex, imageThumbnails] of thumbnailsByImageIndex) {
    const embeddedImage = getEmbeddedImage(imageIndex);
    const bitmap = await createImageBitmap(await loadImage(embeddedImage.url));
    for (const thumbnail of imageThumbnails) drawThumbnail(thumbnail, bitmap, embeddedImage);
    bitmap.close();
  }
}

/** Create a blank thumbnail, captioned with the instance's value in column `columnIndex`. */
function createThumbnail(instance, columnIndex, onSelect) {
  const column = reportData.columns[columnIndex];
  const caption = `${formatValue(instance.values[columnIndex], column)} ${column.unit}`.trim();
  const title = `Object ${instance.objectNumber} of ${reportData.photos[instance.imageIndex].name}`;
  const canvas = createElement("canvas");
  const properties = { title, ariaBusy: "true", onclick: () => onSelect(instance) };
  const button = createElement("button", properties, canvas, caption);
  return { instance, button, canvas };
}

/** Append a gallery to the page, and return its initial thumbnails, which are still blank. */
function appendGallery(gallery, onSelect) {
  const countLabel = createElement("span", { className: "muted" });
  const heading = createElement("h3", {}, `${gallery.title} `, countLabel);
  const grid = createElement("div", { className: "thumbnail-grid" });
  const showMoreButton = createElement("button", { className: "screen-only" }, "Show more");
  const section = createElement("section", { className: "card gallery" }, heading, grid, showMoreButton);
  getElement("galleries").append(section);

  function appendThumbnails(count) {
    const startIndex = grid.children.length;
    const rowIndices = gallery.rows.slice(startIndex, startIndex + count);
    const thumbnails = rowIndices.map((rowIndex) => createThumbnail(instances[rowIndex], gallery.column, onSelect));
    grid.append(...thumbnails.map((thumbnail) => thumbnail.button));
    countLabel.textContent = `${grid.children.length} of ${gallery.rows.length}, ${gallery.order}`;
    showMoreButton.hidden = grid.children.length === gallery.rows.length;
    return thumbnails;
  }

  showMoreButton.onclick = () => drawThumbnails(appendThumbnails(THUMBNAIL_BATCH_SIZE));
  return appendThumbnails(INITIAL_THUMBNAIL_COUNT);
}

/**
 * Append all galleries to the page. Their thumbnails are drawn asynchronously.
 *
 * @param {(instance: Instance) => void} onSelect Called when a thumbnail is clicked.
 */
export function renderGalleries(onSelect) {
  const thumbnails = reportData.galleries.flatMap((gallery) => appendGallery(gallery, onSelect));
  drawThumbnails(thumbnails);
}
