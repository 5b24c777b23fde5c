// Entry script of review.html: opens images, and polls the server for changes, including those from other tabs.

import { getJson } from "d2agri/api.js";
import { getElement } from "d2agri/dom.js";
import { Editor } from "d2agri/editor.js";
import { clearErrorMessage, setNotice } from "d2agri/error-message.js";
import { ImageDocument } from "d2agri/image-document.js";
import { ImageList } from "d2agri/image-list.js";
import { enableKeyboardShortcuts } from "d2agri/keyboard-shortcuts.js";
import { TrainingDialog } from "d2agri/training-dialog.js";

const POLL_INTERVAL_MS = 700;
const FATAL_HTTP_STATUSES = new Set([400, 403]);
const SAVED_TEXT = "Saved.";
// The URL fragment stores the id of the current image, so that Reload restores it.
const HASH_PREFIX = "#image-";

const editor = new Editor(refreshStatus);
const imageList = new ImageList(selectImage);
const trainingDialog = new TrainingDialog(refreshStatus);
const saveStatus = getElement("save-status");

// The summary of the selected image from /api/status, as it was when the image was selected.
let currentImage = null;
// The document of the selected image while it is loading or open. Null while that image cannot be shown.
let currentDocument = null;
// The last response of /api/status.
let serverStatus = null;
// The revision of the outputs at which the measurements were last fetched.
let measuredRevision = 0;
// Incremented for each status request, so that an outdated response can be discarded.
let latestRequestId = 0;

function sleep(durationMs) {
  return new Promise((resolve) => setTimeout(resolve, durationMs));
}

function areArraysEqual(arrayA, arrayB) {
  return arrayA.length === arrayB.length && arrayA.every((value, index) => value === arrayB[index]);
}

function hasPendingEdits() {
  return editor.imageDocument !== null && editor.imageDocument.pendingEditCount > 0;
}

function findSummary(imageId) {
  return serverStatus.images.find((summary) => summary.id === imageId);
}

function closeImage() {
  currentDocument = null;
  editor.closeImage();
}

async function loadCurrentImage() {
  const imageDocument = new ImageDocument(currentImage.id);
  currentDocument = imageDocument;
  try {
    const image = await imageDocument.load();
    if (imageDocument === currentDocument) editor.openImage(imageDocument, image);
  } catch (error) {
    if (imageDocument === currentDocument) setNotice(error.message);
  }
}

/** Show the selected image if the results have it and its file has their content, or else the reason why not. */
function renderCurrentImage() {
  const summary = findSummary(currentImage.id);
  if (summary && !summary.unavailable_reason) {
    if (currentDocument !== null) return;
    setNotice("");
    loadCurrentImage();
    return;
  }

  if (currentDocument !== null) closeImage();
  if (summary) {
    setNotice(
      `${summary.name} cannot be shown or edited: ${summary.unavailable_reason}. ` +
        "The rows and corrections of the original are kept. Restore it, or run d2agri predict again.",
    );
  } else if (serverStatus.images.some(({ name }) => name === currentImage.name)) {
    setNotice(`${currentImage.name} has been replaced and predicted again. Choose it in the list to see the new one.`);
  } else {
    setNotice(`${currentImage.name} is not in the current results. Its corrections are kept.`);
  }
}

function selectImage(imageId) {
  if (imageId === undefined || imageId === currentImage?.id) return;
  currentImage = findSummary(imageId);
  history.replaceState(null, "", HASH_PREFIX + imageId);
  imageList.render(serverStatus.images, imageId);
  clearErrorMessage();
  // A shortcut pressed while the new image loads must not edit the previous one.
  closeImage();
  renderCurrentImage();
}

/** Select the next (`step` 1) or previous (`step` -1) image of the list, if there is one. */
function selectAdjacentImage(step) {
  const imageIds = imageList.imageIds;
  selectImage(imageIds[imageIds.indexOf(currentImage?.id) + step]);
}

/** Select the image in the URL fragment, or else the first of the list. */
function selectInitialImage() {
  const imageIds = imageList.imageIds;
  const hashId = location.hash.slice(HASH_PREFIX.length);
  selectImage(imageIds.includes(hashId) ? hashId : imageIds[0]);
}

function formatSaveStatus(outputs) {
  if (hasPendingEdits()) return "Saving…";
  if (outputs.error) return `Saved, but the outputs are not up to date: ${outputs.error}`;
  if (!outputs.is_current) return "Saved. Updating the outputs…";
  return SAVED_TEXT;
}

function renderHeader({ verdict, outputs }) {
  const verdictElement = getElement("verdict");
  verdictElement.textContent = verdict;
  verdictElement.title = verdict;
  saveStatus.value = formatSaveStatus(outputs);
  saveStatus.title = outputs.error;
}

/** Update the suggestions of the class input. `previousClassNames` is undefined on the first call. */
function renderClassNames(classNames, previousClassNames) {
  if (previousClassNames && areArraysEqual(classNames, previousClassNames)) return;
  getElement("class-names").replaceChildren(...classNames.map((className) => new Option(className)));
  editor.registerClassNames(classNames);

  const input = getElement("class-name");
  const wasClassRemoved = previousClassNames?.includes(input.value) && !classNames.includes(input.value);
  if (!previousClassNames || wasClassRemoved) {
    // Classes that the user added come last, and are the preferred default.
    input.value = classNames.at(-1) ?? "";
  }
}

/**
 * Load what has changed on the server: another tab's edits, a new model's objects, or new measurements.
 *
 * @param {ImageDocument} imageDocument
 * @param {string} requestVersion The document's version when `status` was requested.
 * @param {object} status Response of /api/status.
 */
async function synchronizeDocument(imageDocument, requestVersion, status) {
  const serverVersion = status.images.find((summary) => summary.id === imageDocument.imageId)?.version;
  // After a local edit, `status` may be older than the document.
  const hasLocalEdits = imageDocument.pendingEditCount > 0 || imageDocument.state.version !== requestVersion;
  if (serverVersion && serverVersion !== requestVersion && !hasLocalEdits) {
    await imageDocument.reloadObjects();
    editor.renderReloadedImage();
    return;
  }

  if (status.outputs.revision === measuredRevision) return;
  measuredRevision = status.outputs.revision;
  const previousUncountedIds = imageDocument.measurements.uncounted_ids;
  await imageDocument.reloadMeasurements();
  if (imageDocument !== editor.imageDocument) return;
  if (areArraysEqual(previousUncountedIds, imageDocument.measurements.uncounted_ids)) {
    editor.renderMeasurementPanels();
  } else {
    editor.render();
  }
}

async function refreshStatus() {
  latestRequestId += 1;
  const requestId = latestRequestId;
  const imageDocument = editor.imageDocument;
  const requestVersion = imageDocument?.state.version;
  try {
    const status = await getJson("status");
    if (requestId !== latestRequestId) return;
    renderClassNames(status.class_names, serverStatus?.class_names);
    serverStatus = status;
    imageList.render(status.images, currentImage?.id ?? null);
    if (currentImage) renderCurrentImage();
    const checkedImageCount = status.images.filter((summary) => summary.is_checked).length;
    trainingDialog.render(status.training, checkedImageCount);
    if (imageDocument && imageDocument === editor.imageDocument) {
      await synchronizeDocument(imageDocument, requestVersion, status);
    }
    if (requestId === latestRequestId) renderHeader(status);
  } catch (error) {
    saveStatus.value = error.message;
    saveStatus.title = error.message;
    // The server has been restarted, or its directory has been moved. The image is loaded again if that is reverted.
    if (FATAL_HTTP_STATUSES.has(error.status)) {
      closeImage();
      setNotice(error.message);
    }
  }
}

/** Return whether the outputs lack edits that they are expected to receive. */
function areOutputsPending() {
  const { outputs } = serverStatus;
  if (outputs.error) return false;
  return !outputs.is_current || saveStatus.value !== SAVED_TEXT;
}

/** Defer a click on a link to an output file until the file includes every edit. */
async function handleOutputLinkClick(event) {
  if (!areOutputsPending()) return;
  event.preventDefault();
  while (areOutputsPending()) await sleep(POLL_INTERVAL_MS);
  event.target.click();
}

getElement("previous-image").onclick = () => selectAdjacentImage(-1);
getElement("next-image").onclick = () => selectAdjacentImage(1);
for (const link of document.querySelectorAll(".output-link")) link.onclick = handleOutputLinkClick;
addEventListener("beforeunload", (event) => {
  if (hasPendingEdits()) event.preventDefault();
});
enableKeyboardShortcuts();

while (true) {
  await refreshStatus();
  if (serverStatus && currentImage === null) selectInitialImage();
  await sleep(POLL_INTERVAL_MS);
}
