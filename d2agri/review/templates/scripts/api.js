// Client of the HTTP API in d2agri.review.app.

const NETWORK_ERROR_MESSAGE = "The server does not answer, so nothing more can be saved. Start d2agri review again.";
const RESTARTED_MESSAGE =
  "d2agri review has been restarted, so this tab cannot save anything. Open the new address that it printed.";
const UNKNOWN_ERROR_MESSAGE = "That failed. The terminal may say why.";

const HTTP_FORBIDDEN = 403;

/** A failed request. Its message is meant for display. */
export class ApiError extends Error {
  /**
   * @param {number} status HTTP status code, or 0 if the server did not respond.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

async function readErrorMessage(response) {
  // Each server has its own token, which is part of the page's address.
  if (response.status === HTTP_FORBIDDEN) return RESTARTED_MESSAGE;
  try {
    const body = await response.json();
    return body.detail;
  } catch {
    return UNKNOWN_ERROR_MESSAGE;
  }
}

/**
 * @param {string} method HTTP method.
 * @param {string} path Relative to api/.
 * @param {object} [body] Sent as JSON.
 * @returns {Promise<Response>} A response with a 2xx status.
 * @throws {ApiError} On a network error or any other status.
 */
export async function sendRequest(method, path, body) {
  const options = { method, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  let response;
  try {
    response = await fetch(`api/${path}`, options);
  } catch {
    throw new ApiError(0, NETWORK_ERROR_MESSAGE);
  }
  if (!response.ok) throw new ApiError(response.status, await readErrorMessage(response));
  return response;
}

/**
 * @param {string} path Relative to api/.
 * @returns {Promise<any>} The parsed response body.
 */
export async function getJson(path) {
  const response = await sendRequest("GET", path);
  return response.json();
}

/**
 * @param {string} path Relative to api/.
 * @param {object} body
 * @returns {Promise<any>} The parsed response body.
 */
export async function postJson(path, body) {
  const response = await sendRequest("POST", path, body);
  return response.json();
}
