// The map, the nearest-neighbour tables and the charts of a run's report.
const report = readDataBlock("report");
const projection = report.map;

const MISSING_CODE = -1;
const OTHER_CODE = PALETTE.length;
const PANEL_BIN_COUNT = 70;

/** Return the hover label of a point: its id, its type, and its listed attribute values. */
function formatHoverLabel(pointIndex) {
  const nodeId = escapePlotlyText(projection.ids[pointIndex]);
  const nodeType = escapePlotlyText(projection.types[pointIndex]);
  const lines = [`<b>${nodeId}</b> ${nodeType}`];
  const attributeColorings = projection.colourings.slice(1);
  for (const coloring of attributeColorings) {
    const category = coloring.values[coloring.codes[pointIndex]];
    if (category) {
      lines.push(escapePlotlyText(`${coloring.name}: ${category.name}`));
    }
  }
  return lines.join("<br>");
}

function createMapTrace(coloring, pointIndices) {
  return createTrace(pointIndices.map((index) => projection.points[index]), {
    mode: "markers",
    marker: {
      color: pointIndices.map((index) => getCategoryColor(coloring.codes[index])),
      size: projection.points.length > 300 ? 5 : 10,
      opacity: 0.8,
    },
    hovertext: pointIndices.map(formatHoverLabel),
    hoverinfo: "text",
  });
}

function drawMap(coloring) {
  const pointIndices = [...projection.points.keys()];
  const missingIndices = pointIndices.filter((index) => coloring.codes[index] === MISSING_CODE);
  const coloredIndices = pointIndices.filter((index) => coloring.codes[index] !== MISSING_CODE);
  const traces = [createMapTrace(coloring, missingIndices), createMapTrace(coloring, coloredIndices)];
  // A constant `uirevision` preserves the zoom when the colouring changes.
  const layout = { ...HIDDEN_AXES, dragmode: "pan", uirevision: "map" };
  drawPlot(document.getElementById("map"), traces, layout, { scrollZoom: true, doubleClick: "autosize" });
}

function createLegendItem(label, code) {
  const swatch = createElement("i", "");
  swatch.style.background = getCategoryColor(code);
  return createElement("li", "", swatch, label);
}

function renderMapLegend(coloring) {
  const items = coloring.values.map((category, code) => createLegendItem(category.name, code));
  if (coloring.codes.includes(OTHER_CODE)) {
    items.push(createLegendItem("rarer values", OTHER_CODE));
  }
  if (coloring.codes.includes(MISSING_CODE)) {
    items.push(createLegendItem("no value", MISSING_CODE));
  }
  document.getElementById("map-legend").replaceChildren(...items);
}

function formatAgreement(coloring) {
  if (!coloring.agreement) {
    return "";
  }
  const { shared, chance } = coloring.agreement;
  const isNodeTypeColoring = coloring === projection.colourings[0];
  const candidates = isNodeTypeColoring ? "in this sample" : "of the same type";
  return `${formatPercent(shared)} of a node's ten nearest neighbours ${candidates} share its ${coloring.name}. `
    + `Chance would give ${formatPercent(chance)}.`;
}

/** Draw the points of one category over a histogram of all points, which is faster to draw than their markers. */
function drawCategoryPanel(element, coloring, code) {
  const backgroundTrace = createTrace(projection.points, {
    type: "histogram2d",
    nbinsx: PANEL_BIN_COUNT,
    nbinsy: PANEL_BIN_COUNT,
    zmin: 0,
    zmax: 1,
    colorscale: [[0, "#fff"], [1, MISSING_COLOR]],
    showscale: false,
  });
  const points = projection.points.filter((_, index) => coloring.codes[index] === code);
  const opacity = Math.min(0.5, 2.5 / Math.sqrt(points.length + 1));
  const categoryTrace = createTrace(points, {
    mode: "markers",
    marker: { color: getCategoryColor(code), size: 6, opacity },
  });
  const layout = { ...HIDDEN_AXES, margin: { l: 4, r: 4, t: 4, b: 4 } };
  drawPlot(element, [backgroundTrace, categoryTrace], layout, { staticPlot: true });
}

function renderCategoryPanels(coloring) {
  const container = document.getElementById("category-panels");
  for (const plotElement of container.querySelectorAll(".category-plot")) {
    Plotly.purge(plotElement);
  }
  container.replaceChildren();
  coloring.values.forEach(({ name, agreement }, code) => {
    const plotElement = createElement("div", "category-plot");
    const figure = createElement("figure", "", createElement("figcaption", "", name), plotElement);
    if (agreement) {
      const note = `${formatPercent(agreement.shared)} shared, ${formatPercent(agreement.chance)} by chance`;
      figure.append(createElement("small", "", note));
    }
    container.append(figure);
    drawCategoryPanel(plotElement, coloring, code);
  });
}

function renderMapSection() {
  const select = document.getElementById("coloring");
  const renderSelectedColoring = () => {
    const coloring = projection.colourings[select.selectedIndex];
    document.getElementById("agreement").textContent = formatAgreement(coloring);
    renderMapLegend(coloring);
    renderCategoryPanels(coloring);
    drawMap(coloring);
  };
  select.append(...projection.colourings.map((coloring) => createElement("option", "", coloring.name)));
  select.addEventListener("change", renderSelectedColoring);
  renderSelectedColoring();
}

function createReceiverRow(receiver) {
  const payerCount = createElement("small", "", `${receiver.payers.toLocaleString("en")} payers`);
  const neighborChips = receiver.nearest.map(([neighborId, cosine]) =>
    createElement("span", "chip", neighborId, " ", createElement("small", "", cosine.toFixed(2))));
  return [[receiver.id, createElement("br", ""), payerCount], neighborChips];
}

function renderTopReceivers() {
  for (const group of report.largest) {
    const table = createTable([group.type, "Nearest"], group.nodes.map(createReceiverRow), "");
    document.getElementById("top-receivers").append(table);
  }
}

function createHistoryTrace(name, metricName) {
  const records = report.metrics.history.filter((record) => metricName in record);
  return createLineTrace(name, records.map((record) => [record.step, record[metricName]]));
}

/** Return the normalised histogram of `counts`, whose bins have equal widths and cover [-1, 1]. */
function createCosineHistogramTrace(name, counts) {
  const totalCount = computeSum(counts) || 1;
  const binWidth = 2 / counts.length;
  const points = counts.map((count, index) => [-1 + (index + 0.5) * binWidth, count / totalCount]);
  return createLineTrace(name, points, { line: { shape: "hvh" }, fill: "tozeroy" });
}

function renderCharts() {
  const stepAxis = { title: { text: "step" } };
  const histograms = Object.entries(report.metrics.cosine_histograms);
  appendCharts("quality-charts", [
    { title: "Training loss", traces: [createHistoryTrace("loss", "loss")], xAxis: stepAxis },
    {
      title: "Validation AUC, on samples",
      traces: [createHistoryTrace("matched", "auc"), createHistoryTrace("uniform", "auc_uniform")],
      xAxis: stepAxis,
    },
    {
      title: "Validation recall at 100, estimated",
      traces: [createHistoryTrace("recall", "recall_at_100")],
      xAxis: stepAxis,
    },
    {
      title: "Fraction of pairs",
      traces: histograms.map(([name, counts]) => createCosineHistogramTrace(name, counts)),
      xAxis: { title: { text: "cosine" }, range: [-1, 1] },
    },
  ]);
  appendCharts("degree-chart", [
    {
      title: "Fraction of nodes with at least this degree",
      traces: report.node_types.map((nodeType) => createLineTrace(nodeType.name, nodeType.tail)),
      xAxis: { title: { text: "degree" }, type: "log", dtick: 1 },
      yAxis: { type: "log", dtick: 1, exponentformat: "none" },
    },
  ]);
}

renderMapSection();
renderTopReceivers();
renderCharts();
