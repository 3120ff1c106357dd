// The charts and the node tables of the drift section.
const drift = readDataBlock("drift");

const COUNT_LABELS = ["Transactions before", "Transactions after"];

/** Return the cells for COUNT_LABELS. A stored study may have no counts. */
function formatTransactionCounts(node) {
  return [node.transactions_before, node.transactions_after].map((count) => count?.toLocaleString("en") ?? "–");
}

function createPeriodTrace(name, columnName) {
  const periods = drift.periods.filter((period) => period[columnName] != null);
  return createLineTrace(name, periods.map((period) => [period.end, period[columnName]]));
}

/** Return a category's mean shift by period. `rows` has one row for each period and node type. */
function createCategoryTrace(category, rows) {
  const points = [];
  for (const [periodEnd, periodRows] of Map.groupBy(rows, (row) => row.end)) {
    const totalShift = computeSum(periodRows.map((row) => row.shift * row.nodes));
    const nodeCount = computeSum(periodRows.map((row) => row.nodes));
    points.push([periodEnd, totalShift / nodeCount]);
  }
  return createLineTrace(category, points);
}

function renderCharts() {
  const rowsByCategory = Map.groupBy(drift.categories, (row) => row.category);
  appendCharts("drift-charts", [
    {
      title: "Mean shift",
      traces: ["shift", "expected", "departure"].map((columnName) => createPeriodTrace(columnName, columnName)),
      xAxis: DATE_AXIS,
    },
    {
      title: `Mean shift by ${drift.category}`,
      traces: [...rowsByCategory].map(([category, rows]) => createCategoryTrace(category, rows)),
      xAxis: DATE_AXIS,
    },
    {
      title: "Nodes that had their largest shift",
      traces: [createPeriodTrace("nodes", "largest_shifts")],
      xAxis: DATE_AXIS,
    },
  ]);
}

function renderMoverTables() {
  for (const [nodeType, nodes] of Map.groupBy(drift.movers, (node) => node.type)) {
    const rows = nodes.map((node) =>
      [node.id, formatMetric(node.moved), formatDate(node.moved_at), ...formatTransactionCounts(node), node.score.toFixed(1)]);
    const table = createTable([nodeType, "Moved", "Date", ...COUNT_LABELS, "Score"], rows, "numbers");
    document.getElementById("drift-movers").append(table);
  }
}

function renderTowardBadTable() {
  const rows = drift.toward_bad.map((node) => [
    node.id, node.type, node.nearest_bad, formatMetric(node.toward_bad), formatDate(node.moved_at),
    ...formatTransactionCounts(node),
  ]);
  const columnLabels = ["Node", "Type", "Nearest marked", "Rise in cosine", "Date", ...COUNT_LABELS];
  const table = createTable(columnLabels, rows, "numbers");
  document.getElementById("drift-toward-bad").append(table);
}

renderCharts();
renderMoverTables();
if (drift.bad) {
  renderTowardBadTable();
}
