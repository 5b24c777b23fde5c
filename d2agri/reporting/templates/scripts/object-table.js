// The report's table of objects.

import { createElement, formatValue, getElement } from "d2agri/dom.js";
import { findColumnIndex, instances, reportData } from "d2agri/report-data.js";

/** @import { Instance } from "d2agri/report-data.js" */

const ROWS_PER_PAGE = 100;
const ROW_OFFSETS_BY_KEY = { ArrowDown: 1, ArrowUp: -1, Enter: 0, " ": 0 };
const naturalCollator = new Intl.Collator(undefined, { numeric: true });

/** Compare two cell values in ascending (`direction` 1) or descending (-1) order. Nulls sort last in both. */
function compareValues(valueA, valueB, direction) {
  if (valueA === null || valueB === null) return Number(valueA === null) - Number(valueB === null);
  if (typeof valueA === "string") return direction * naturalCollator.compare(valueA, valueB);
  return direction * (valueA - valueB);
}

function containsSearchTerm(instance, lowercaseTerm) {
  return instance.values.some((value) => typeof value === "string" && value.toLowerCase().includes(lowercaseTerm));
}

/** A sortable, filterable table. Only one page of rows is in the DOM, so it stays responsive at any row count. */
export class ObjectTable {
  #table = getElement("object-table");
  #tableBody = this.#table.tBodies[0];
  #scrollContainer = getElement("object-table-container");
  #filterForm = getElement("object-filters");
  #onSelect;
  #sortedInstances = [...instances];
  #filteredInstances = [];
  #pageIndex = 0;
  #imageIndex = 0;
  #selectedInstance = null;

  /** @param {(instance: Instance) => void} onSelect Called when a row is clicked or reached with the keyboard. */
  constructor(onSelect) {
    this.#onSelect = onSelect;
    this.#renderHeader();
    this.#renderFilterOptions();

    this.#filterForm.oninput = () => this.#applyFilters();
    this.#filterForm.onsubmit = (event) => event.preventDefault();
    getElement("previous-page").onclick = () => this.#renderPage(this.#pageIndex - 1);
    getElement("next-page").onclick = () => this.#renderPage(this.#pageIndex + 1);
    this.#tableBody.onkeydown = (event) => this.#handleKeyDown(event);
    this.#applyFilters();
  }

  /** @param {number} imageIndex The image that the "This photo only" filter refers to. */
  setCurrentImage(imageIndex) {
    this.#imageIndex = imageIndex;
    if (this.#filterForm.elements.currentImageOnly.checked) this.#applyFilters();
  }

  /**
   * Highlight an instance's row, and scroll it into the table's view without scrolling the page.
   *
   * @param {Instance | null} instance Null clears the highlight.
   */
  setSelection(instance) {
    this.#selectedInstance = instance;
    const filteredIndex = this.#filteredInstances.indexOf(instance);
    const pageIndex = Math.floor(filteredIndex / ROWS_PER_PAGE);
    if (filteredIndex >= 0 && pageIndex !== this.#pageIndex) this.#renderPage(pageIndex);

    const row = this.#highlightSelectedRow();
    if (row) this.#scrollToRow(row);
  }

  #renderHeader() {
    const headerCells = reportData.columns.map((column, columnIndex) => {
      const button = createElement("button", { onclick: () => this.#sortByColumn(columnIndex) }, column.heading);
      return createElement("th", { scope: "col", className: column.is_number ? "" : "text" }, button);
    });
    this.#table.tHead.append(createElement("tr", {}, ...headerCells));
  }

  #renderFilterOptions() {
    const { group, rangeColumn } = this.#filterForm.elements;
    for (const [groupIndex, { title }] of reportData.groups.entries()) group.add(new Option(title, groupIndex));

    const numericColumns = reportData.columns.filter((column) => column.is_number);
    const defaultColumn = numericColumns.find((column) => column.name.startsWith("length_"));
    for (const column of numericColumns) {
      const isDefault = column === defaultColumn;
      rangeColumn.add(new Option(column.heading, column.name, isDefault, isDefault));
    }
  }

  /** Return one predicate for each active filter. */
  #createPredicates() {
    const { query, group, rangeColumn, minValue, maxValue, currentImageOnly } = this.#filterForm.elements;
    const predicates = [];

    const searchTerms = query.value.toLowerCase().match(/\S+/g) ?? [];
    for (const term of searchTerms) predicates.push((instance) => containsSearchTerm(instance, term));

    if (group.value) {
      const rowIndices = new Set(reportData.groups[group.value].rows);
      predicates.push((instance) => rowIndices.has(instance.rowIndex));
    }
    if (minValue.value || maxValue.value) {
      const columnIndex = findColumnIndex(rangeColumn.value);
      const lowerBound = minValue.value ? minValue.valueAsNumber : -Infinity;
      const upperBound = maxValue.value ? maxValue.valueAsNumber : Infinity;
      predicates.push((instance) => {
        const value = instance.values[columnIndex];
        return value !== null && value >= lowerBound && value <= upperBound;
      });
    }
    if (currentImageOnly.checked) predicates.push((instance) => instance.imageIndex === this.#imageIndex);
    return predicates;
  }

  #applyFilters() {
    const predicates = this.#createPredicates();
    const matchesAllFilters = (instance) => predicates.every((predicate) => predicate(instance));
    this.#filteredInstances = this.#sortedInstances.filter(matchesAllFilters);
    this.#renderPage(0);
  }

  /** Sort in ascending order, or in descending order if the column is already ascending. */
  #sortByColumn(columnIndex) {
    const headerCells = this.#table.tHead.rows[0].cells;
    const direction = headerCells[columnIndex].ariaSort === "ascending" ? -1 : 1;
    for (const headerCell of headerCells) headerCell.ariaSort = null;
    headerCells[columnIndex].ariaSort = direction > 0 ? "ascending" : "descending";

    this.#sortedInstances.sort((instanceA, instanceB) =>
      compareValues(instanceA.values[columnIndex], instanceB.values[columnIndex], direction),
    );
    this.#applyFilters();
  }

  #createRow(instance) {
    const cells = reportData.columns.map((column, columnIndex) => {
      const text = formatValue(instance.values[columnIndex], column);
      const properties = column.is_number ? {} : { className: "text", title: text };
      return createElement("td", properties, text);
    });
    return createElement("tr", { instance, onclick: () => this.#onSelect(instance) }, ...cells);
  }

  #renderPage(pageIndex) {
    const rowCount = this.#filteredInstances.length;
    const startIndex = pageIndex * ROWS_PER_PAGE;
    const endIndex = Math.min(startIndex + ROWS_PER_PAGE, rowCount);
    const rows = this.#filteredInstances.slice(startIndex, endIndex).map((instance) => this.#createRow(instance));

    this.#pageIndex = pageIndex;
    this.#tableBody.replaceChildren(...rows);
    this.#scrollContainer.scrollTop = 0;
    this.#highlightSelectedRow();
    getElement("page-status").value = rowCount ? `${startIndex + 1} to ${endIndex} of ${rowCount}` : "No objects";
    getElement("previous-page").disabled = pageIndex === 0;
    getElement("next-page").disabled = endIndex === rowCount;
  }

  /** Update aria-current and the roving tabindex. Returns the selected row, if it is on the current page. */
  #highlightSelectedRow() {
    const rows = [...this.#tableBody.rows];
    const selectedRow = rows.find((row) => row.instance === this.#selectedInstance);
    const focusableRow = selectedRow ?? rows[0];
    for (const row of rows) {
      row.ariaCurrent = row === selectedRow ? "true" : null;
      row.tabIndex = row === focusableRow ? 0 : -1;
    }
    return selectedRow;
  }

  /** Scroll by the smallest distance that shows the whole row below the sticky header. */
  #scrollToRow(row) {
    const container = this.#scrollContainer;
    const minScrollTop = row.offsetTop + row.offsetHeight - container.clientHeight;
    const maxScrollTop = row.offsetTop - this.#table.tHead.offsetHeight;
    container.scrollTop = Math.min(Math.max(container.scrollTop, minScrollTop), maxScrollTop);
  }

  #handleKeyDown(event) {
    const rowOffset = ROW_OFFSETS_BY_KEY[event.key];
    if (rowOffset === undefined) return;
    const focusedIndex = this.#filteredInstances.indexOf(event.target.instance);
    const instance = this.#filteredInstances[focusedIndex + rowOffset];
    if (!instance) return;
    event.preventDefault();
    this.#onSelect(instance);
    this.#highlightSelectedRow().focus({ preventScroll: true });
  }
}
