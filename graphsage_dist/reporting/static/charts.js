// Plotly figures for all pages. Every string from the data must reach plotly through `escapePlotlyText`.
"use strict";

const PALETTE = [
  "#2f6fdf", "#f08519", "#1fa36b", "#d93a4a", "#8a55d6", "#15b4cf",
  "#e05fb4", "#8c6239", "#a3b51d", "#1b2f6b", "#f2c230", "#0c6157",
];
const OTHER_COLOR = "#8a94a0";
const MISSING_COLOR = "#dde1e6";
const GRID_COLOR = "#edf0f3";
const TEXT_COLOR = "#1d2733";

const CHART_HEIGHT = 230;
const LEGEND_ROW_HEIGHT = 20;
const DATE_AXIS = { type: "date", title: { text: "end of the period" }, tickformat: "%Y-%m-%d", nticks: 4 };
const HIDDEN_AXES = { xaxis: { visible: false }, yaxis: { visible: false } };

// The mode bar has plotly's logo, and a button that uploads the figure's data.
const PLOTLY_CONFIG = {
  displayModeBar: false,
  displaylogo: false,
  showSendToCloud: false,
  showTips: false,
  responsive: true,
};

const DEFAULT_LAYOUT = {
  colorway: PALETTE,
  font: { family: "system-ui, sans-serif", size: 11, color: "#586473" },
  hovermode: "closest",
  hoverlabel: { align: "left", bgcolor: TEXT_COLOR, font: { color: "#fff" }, namelength: -1 },
  margin: { l: 0, r: 0, t: 0, b: 0 },
  showlegend: false,
};

/** Return `text` with character references for all that starts a tag, an entity, a template or TeX in plotly. */
function escapePlotlyText(text) {
  return text.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** Return the colour of a category code, which is negative for a missing value. */
function getCategoryColor(code) {
  if (code < 0) {
    return MISSING_COLOR;
  }
  return PALETTE[code] ?? OTHER_COLOR;
}

/** Return a scatter trace of `points`, which are [x, y] pairs, with further trace `attributes`. */
function createTrace(points, attributes) {
  return { type: "scatter", x: points.map(([x]) => x), y: points.map(([, y]) => y), ...attributes };
}

/** Return a line trace with `name` in the legend. A single point has no line, so it gets a marker. */
function createLineTrace(name, points, attributes = {}) {
  const mode = points.length === 1 ? "markers" : "lines";
  return createTrace(points, { name: escapePlotlyText(name), mode, hoverinfo: "x+y", ...attributes });
}

/** Return a trace with a straight line for each pair of [x, y] points in `segments`. */
function createEdgeTrace(segments, color) {
  const lineBreak = [null, null];
  const points = segments.flatMap(([start, end]) => [start, end, lineBreak]);
  return createTrace(points, { mode: "lines", line: { color, width: 1 }, hoverinfo: "skip" });
}

/** Draw or redraw a figure in `element`, which must be in the document. */
function drawPlot(element, traces, layout, config = {}) {
  Plotly.react(element, traces, structuredClone({ ...DEFAULT_LAYOUT, ...layout }), { ...PLOTLY_CONFIG, ...config });
}

/**
 * Append a captioned chart to the element `containerId` for each {title, traces, xAxis, yAxis} that has points.
 * `xAxis` and `yAxis` are optional plotly axis attributes.
 */
function appendCharts(containerId, charts) {
  const nonEmptyCharts = charts.filter((chart) => chart.traces.some((trace) => trace.x.length > 0));
  // A chart's width depends on the number of its siblings, so all elements are added before any is drawn.
  const plotElements = nonEmptyCharts.map((chart) => {
    const plotElement = createElement("div", "chart");
    const caption = createElement("figcaption", "", chart.title);
    document.getElementById(containerId).append(createElement("figure", "", caption, plotElement));
    return plotElement;
  });
  nonEmptyCharts.forEach((chart, index) => drawChart(plotElements[index], chart));
}

function drawChart(element, { traces, xAxis = {}, yAxis = {} }) {
  const legendHeight = LEGEND_ROW_HEIGHT * Math.max(Math.ceil(traces.length / 2), 2);
  const defaultAxis = { automargin: true, gridcolor: GRID_COLOR, zeroline: false, ticklabelstandoff: 4 };
  element.style.height = `${CHART_HEIGHT + legendHeight}px`;
  drawPlot(element, traces, {
    margin: { l: 44, r: 12, t: 8, b: 44 + legendHeight },
    showlegend: traces.length > 1,
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", maxheight: legendHeight + 12 },
    xaxis: { ...defaultAxis, showgrid: false, ...xAxis, title: { ...xAxis.title, standoff: 6 } },
    yaxis: { ...defaultAxis, ...yAxis },
  });
}
