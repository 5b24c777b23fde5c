// The dialog that starts and stops training, and shows its progress.

import { postJson, sendRequest } from "d2agri/api.js";
import { getElement } from "d2agri/dom.js";

function renderProgressBar(isRunning, fraction) {
  const progressBar = getElement("training-progress");
  progressBar.hidden = !isRunning;
  if (fraction) {
    progressBar.value = fraction;
  } else {
    progressBar.removeAttribute("value"); // makes it indeterminate
  }
}

/** Update the log only if it has changed, which preserves the user's scroll position and text selection. */
function renderLog(lines) {
  const log = getElement("training-log");
  const text = lines.join("\n");
  if (log.textContent === text) return;
  log.hidden = lines.length === 0;
  log.textContent = text;
  log.scrollTop = log.scrollHeight;
}

/** Controls the training dialog and the button that opens it. */
export class TrainingDialog {
  #onRequestFinished;
  /** The template disables the start button if the training dependencies are not installed. */
  #isTrainingAvailable = !getElement("start-training").disabled;
  /** Error message of the last start or stop request, or "". */
  #requestError = "";

  /** @param {() => void} onRequestFinished Called when a start or stop request has succeeded or failed. */
  constructor(onRequestFinished) {
    this.#onRequestFinished = onRequestFinished;
    getElement("open-training-dialog").onclick = () => getElement("training-dialog").showModal();
    getElement("start-training").onclick = (event) => this.#handleStartClick(event);
    getElement("stop-training").onclick = () => this.#awaitRequest(sendRequest("DELETE", "training"));
  }

  /**
   * @param {object} training State of the training job, from /api/status.
   * @param {number} checkedImageCount Number of images that training would use.
   */
  render(training, checkedImageCount) {
    const isRunning = training.is_running;
    const percentText = training.fraction ? ` ${Math.round(100 * training.fraction)}%` : "";
    const taskText = `${training.task}${percentText}`;

    getElement("open-training-dialog").textContent = isRunning ? `${taskText}…` : "Train…";
    getElement("training-image-count").textContent =
      `Checked photos: ${checkedImageCount}. Five or more are a good start.`;
    getElement("start-training").disabled = !this.#isTrainingAvailable || isRunning || checkedImageCount === 0;

    const stopButton = getElement("stop-training");
    stopButton.hidden = !isRunning;
    // Once the report exists, training has finished and the job is predicting the images again.
    stopButton.disabled = Boolean(training.report_path);

    const statusText = isRunning ? `${taskText} ${training.status}` : training.outcome;
    const statusOutput = getElement("training-status");
    statusOutput.value = this.#requestError || statusText || "";
    statusOutput.classList.toggle("failed", Boolean(this.#requestError || training.has_failed));

    const reportLink = getElement("training-report");
    reportLink.hidden = !training.report_path;
    reportLink.href = `files/${training.report_path}`;

    renderProgressBar(isRunning, training.fraction);
    renderLog(training.log_lines);
  }

  #handleStartClick(event) {
    event.preventDefault(); // submitting the form would close the dialog
    const minutesInput = getElement("training-minutes");
    if (!minutesInput.reportValidity()) return;
    this.#awaitRequest(postJson("training", { minutes: minutesInput.valueAsNumber }));
  }

  async #awaitRequest(request) {
    try {
      await request;
      this.#requestError = "";
    } catch (error) {
      this.#requestError = error.message;
    }
    this.#onRequestFinished();
  }
}
