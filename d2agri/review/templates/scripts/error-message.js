// The error banner over the image, and the notice that replaces the image.

import { getElement } from "d2agri/dom.js";

/** @param {string} message Replaces the previous message. */
export function showErrorMessage(message) {
  getElement("error-message").textContent = message;
}

/** @param {string} text Why no image can be edited. It covers the viewport. "" hides the notice. */
export function setNotice(text) {
  const notice = getElement("notice");
  if (notice.textContent !== text) notice.textContent = text;
}

/** Hide the banner. */
export function clearErrorMessage() {
  showErrorMessage("");
}
