// Entry script of report.html: connects the viewer, the object table and the galleries.

import { getCategoryColor } from "d2agri/colors.js";
import { createElement, getElement, loadImage, renderDetails, renderLegend } from "d2agri/dom.js";
import { drawCrop, renderGalleries } from "d2agri/galleries.js";
import { enableKeyboardShortcuts } from "d2agri/keyboard-shortcuts.js";
import { readImageIndexFromHash, writeImageIndexToHash } from "d2agri/location-hash.js";
import { ObjectTable } from "d2agri/object-table.js";
import { getEmbeddedImage, getImageShapes, getInstanceShape, reportData } from "d2agri/report-data.js";
import { Viewer } from "d2agri/viewer.js";

const PRINT_SIZE_CANVAS_PX = 1600;
const KEY_COLUMN_COUNT = 2; // `photo` and `object` come first, and the details panel omits them

const viewer = new Viewer();
const objectTable = new ObjectTable(navigateToInstance);
const imageSelect = getElement("image-select");
const colorModeSelect = getElement("color-mode-select");

let currentImageIndex = null;
let selectedInstance = null;
// Loaded in advance, since a beforeprint handler cannot wait for it.
let printImageElement = null;

/** Show the measurements of `instance`, or those of the current image if it is null. */
function showDetails(instance) {
  if (instance) {
    const columns = reportData.columns.slice(KEY_COLUMN_COUNT);
    renderDetails(`Object ${instance.objectNumber}`, columns, instance.values.slice(KEY_COLUMN_COUNT));
  } else {
    renderDetails("Point at an object", reportData.photo_columns, reportData.photos[currentImageIndex].values);
  }
}

function selectInstance(instance) {
  selectedInstance = instance;
  const shape = instance && getInstanceShape(instance);
  viewer.setSelection(shape ? [shape] : []);
  objectTable.setSelection(instance);
  showDetails(instance);
}

/** Set the color of each object's shape by the current color mode, and update the legend. */
function applyColorMode(shapes) {
  const colorMode = reportData.color_schemes[colorModeSelect.selectedIndex];
  const categories = colorMode.names.map((name, index) => ({ name, color: getCategoryColor(index), count: 0 }));
  for (const shape of shapes) {
    if (!shape.instance) continue;
    const categoryIndex = colorMode.legend_indices[shape.instance.rowIndex];
    shape.color = categories[categoryIndex].color;
    categories[categoryIndex].count += 1;
  }
  renderLegend(categories.filter((category) => category.count > 0));
}

function createTrayCell(cell) {
  if (!cell.objects) return createElement("td", { className: "empty" }, "empty");
  const area = cell.canopy_area_mm2 ?? cell.canopy_area_px2;
  const areaText = area ? Math.round(area) : "";
  return createElement("td", {}, `${cell.stage}\n${areaText}`);
}

/** Show the cells of the seedling tray in an image, or hide the tray map if it has none. */
function renderTrayMap(imageName) {
  const cells = reportData.grid.filter((cell) => cell.photo === imageName);
  const cellsByRow = Map.groupBy(cells, (cell) => cell.row);
  const rows = cellsByRow.values().map((rowCells) => createElement("tr", {}, ...rowCells.map(createTrayCell)));
  const trayMap = getElement("tray-map");
  trayMap.replaceChildren(...rows);
  trayMap.parentElement.hidden = cells.length === 0;
}

/** Make an image the current one. An index out of range is ignored. */
async function showImage(imageIndex) {
  const imageRow = reportData.photos[imageIndex];
  if (!imageRow || imageIndex === currentImageIndex) return;
  currentImageIndex = imageIndex;
  printImageElement = null;
  writeImageIndexToHash(imageIndex);
  imageSelect.selectedIndex = imageIndex;
  getElement("print-image-name").textContent = imageRow.name;

  const embeddedImage = getEmbeddedImage(imageIndex);
  const overlayLink = getElement("overlay-link");
  overlayLink.hidden = !embeddedImage;
  overlayLink.href = embeddedImage?.overlay ?? "";

  const shapes = getImageShapes(imageIndex);
  applyColorMode(shapes);
  viewer.showImage(embeddedImage, shapes);
  objectTable.setCurrentImage(imageIndex);
  selectInstance(null);
  renderTrayMap(imageRow.name);

  if (!embeddedImage) return;
  const imageElement = await loadImage(embeddedImage.url);
  if (imageIndex === currentImageIndex) printImageElement = imageElement;
}

function showImageFromHash() {
  const imageIndex = readImageIndexFromHash() ?? 0;
  showImage(Math.min(imageIndex, reportData.photos.length - 1));
}

/** Show an instance enlarged and selected, and scroll the viewer into view. */
function navigateToInstance(instance) {
  showImage(instance.imageIndex);
  const shape = getInstanceShape(instance);
  if (shape) viewer.zoomToShape(shape);
  selectInstance(instance);
  viewer.element.scrollIntoView({ block: "nearest" });
}

function handleImageTableClick(event) {
  const isImageLink = Boolean(event.target.hash);
  if (!isImageLink) return;
  event.preventDefault();
  showImage(event.target.closest("tr").sectionRowIndex);
  getElement("object-browser").scrollIntoView();
  viewer.element.focus({ preventScroll: true });
}

function handleColorModeChange() {
  applyColorMode(viewer.shapes);
  viewer.setShapes(viewer.shapes);
}

/** Draw the whole current image on the canvas that replaces the viewer in print. */
function drawPrintCanvas() {
  const canvas = getElement("print-canvas");
  canvas.hidden = !printImageElement;
  if (!printImageElement) return;
  drawCrop(canvas, {
    source: printImageElement,
    imageSize: viewer.image,
    box: [0, 0, viewer.image.width, viewer.image.height],
    shapes: viewer.shapes,
    canvasSize: PRINT_SIZE_CANVAS_PX,
  });
}

for (const imageRow of reportData.photos) {
  imageSelect.add(new Option(`${imageRow.name} (${imageRow.objects ?? "not read"})`));
}
for (const colorMode of reportData.color_schemes) {
  colorModeSelect.add(new Option(colorMode.title));
}

viewer.onHover = (shape) => showDetails(shape?.instance ?? selectedInstance);
viewer.onSelect = (shape) => selectInstance(shape?.instance ?? null);
colorModeSelect.onchange = handleColorModeChange;
imageSelect.onchange = () => showImage(imageSelect.selectedIndex);
getElement("previous-image").onclick = () => showImage(currentImageIndex - 1);
getElement("next-image").onclick = () => showImage(currentImageIndex + 1);
getElement("image-table").onclick = handleImageTableClick;
addEventListener("hashchange", showImageFromHash);
addEventListener("beforeprint", drawPrintCanvas);
enableKeyboardShortcuts();

showImageFromHash();
renderGalleries(navigateToInstance);
