// DOM helpers. User-supplied text is only ever inserted as text nodes, never as HTML.

/**
 * A table column, from `d2agri.reporting.columns.describe_columns`.
 *
 * @typedef {object} Column
 * @property {string} name Column name in the CSV files.
 * @property {string} heading Display name, including the unit.
 * @property {string} unit Display unit, or "".
 * @property {boolean} is_number
 * @property {number} decimals Number of decimal places to display.
 */

/** @typedef {string | number | boolean | null} CellValue */

/**
 * @param {string} id
 * @returns {HTMLElement | null}
 */
export function getElement(id) {
  return document.getElementById(id);
}

/**
 * @param {string} tagName
 * @param {object} [properties] DOM properties (not attributes) to assign.
 * @param {...(Node | string)} children Strings become text nodes.
 * @returns {HTMLElement}
 */
export function createElement(tagName, properties = {}, ...children) {
  const element = document.createElement(tagName);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/**
 * @param {CellValue | undefined} value
 * @param {Column} column
 * @returns {string} Display text, or "" for a missing value.
 */
export function formatValue(value, column) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "number") return value.toFixed(column.decimals);
  return value ?? "";
}

/**
 * Show the non-empty values of one table row in the details panel.
 *
 * @param {string} title
 * @param {Column[]} columns
 * @param {CellValue[]} values One value per column.
 */
export function renderDetails(title, columns, values) {
  const entries = [];
  for (const [index, column] of columns.entries()) {
    const text = formatValue(values[index], column);
    if (!text) continue;
    const term = createElement("dt", {}, column.heading);
    const description = createElement("dd", {}, text);
    entries.push(createElement("div", {}, term, description));
  }
  getElement("details-title").textContent = title;
  getElement("details").replaceChildren(...entries);
}

/**
 * Show the legend below the viewer.
 *
 * @param {{color: string, name: string, count: number}[]} entries CSS color, name and object count of each category.
 */
export function renderLegend(entries) {
  const listItems = entries.map(({ color, name, count }) => {
    const swatch = createElement("i");
    swatch.style.background = color;
    return createElement("li", {}, swatch, `${name} (${count})`);
  });
  getElement("legend").replaceChildren(...listItems);
}

/**
 * @param {string} url
 * @returns {Promise<HTMLImageElement>} Resolves when the image has loaded, and rejects if it cannot be loaded.
 */
export function loadImage(url) {
  return new Promise((resolve, reject) => {
    const image = new Image();
    image.onload = () => resolve(image);
    image.onerror = reject;
    image.src = url;
  });
}
