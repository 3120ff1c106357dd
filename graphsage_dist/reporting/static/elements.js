// DOM and formatting functions for all pages.
"use strict";

/** Return the content of the JSON data block `name`. */
function readDataBlock(name) {
  return JSON.parse(document.getElementById(`${name}-data`).textContent);
}

/** Return a new element. A string in `children` becomes a text node, so it is never parsed as HTML. */
function createElement(tagName, className, ...children) {
  const element = document.createElement(tagName);
  if (className) {
    element.className = className;
  }
  element.append(...children.flat());
  return element;
}

/** Return a table. Each cell in `rows` is a string, an element, or an array of those. */
function createTable(columnLabels, rows, className) {
  const createRow = (tagName, cells) => createElement("tr", "", cells.map((cell) => createElement(tagName, "", cell)));
  const bodyRows = rows.map((cells) => createRow("td", cells));
  return createElement("table", className, createRow("th", columnLabels), bodyRows);
}

function formatMetric(value) {
  return value == null ? "–" : value.toFixed(3);
}

function formatPercent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

function formatDate(isoTimestamp) {
  return isoTimestamp.slice(0, 10);
}

function computeSum(values) {
  return values.reduce((sum, value) => sum + value, 0);
}
