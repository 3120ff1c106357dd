// The graph of each fraud alert: its root nodes in the centre, and their neighbours in a column on either side.
// The payers of an account are on its left. For a payment, each endpoint has its neighbours on its own side.
const FRAUD_COLOR = "#d93a4a";
const ROOT_COLOR = PALETTE[0];
const ROOT_X = 0.26; // of a payment's receiver; the columns are at -1 and 1
const NODE_SIZE = 14;
const ROW_HEIGHT = 38;
const MIN_ROW_COUNT = 4;
const LABEL_MARGIN = 150;
const LABEL_END_LENGTH = 9; // a longer id is shown as this many characters from each end
const AMOUNT_FORMAT = new Intl.NumberFormat("en", {
  maximumFractionDigits: 2,
  maximumSignificantDigits: 2,
  roundingPriority: "morePrecision",
});

function getNodeKey(node) {
  return JSON.stringify([node.type, node.id]);
}

function formatNodeLabel({ id, known_bad: isKnownBad }) {
  const isLong = id.length > 2 * LABEL_END_LENGTH;
  const text = isLong ? `${id.slice(0, LABEL_END_LENGTH)}…${id.slice(-LABEL_END_LENGTH)}` : id;
  return escapePlotlyText(text) + (isKnownBad ? "<br>known bad" : "");
}

/** Return a Map from each distinct node's key to its {node, position, isRoot}. Adjacent rows differ by 1 in y. */
function computeNodeLayout(roots, edges) {
  const rootKeys = [...new Set(roots.map(getNodeKey))];
  const isPayment = rootKeys.length > 1;
  const layout = new Map();
  rootKeys.forEach((key, index) => {
    layout.set(key, { node: roots[index], position: [isPayment ? ROOT_X * (2 * index - 1) : 0, 0], isRoot: true });
  });
  const columns = [[], []];
  for (const { source, target } of edges) {
    const isOutgoing = rootKeys.includes(getNodeKey(source));
    const [root, node] = isOutgoing ? [source, target] : [target, source];
    if (!layout.has(getNodeKey(node))) {
      const entry = { node, isRoot: false };
      layout.set(getNodeKey(node), entry);
      columns[isPayment ? rootKeys.indexOf(getNodeKey(root)) : Number(isOutgoing)].push(entry);
    }
  }
  columns.forEach((column, side) => {
    column.forEach((entry, row) => (entry.position = [2 * side - 1, (column.length - 1) / 2 - row]));
  });
  return layout;
}

/** Return the text on the arrow for parallel `edges`: their total amount, or the relationship of links. */
function formatArrowLabel(edges) {
  const amounts = edges.map((edge) => edge.amount).filter((amount) => amount != null);
  const text = amounts.length ? AMOUNT_FORMAT.format(computeSum(amounts)) : (edges[0].relationship ?? "");
  return escapePlotlyText(edges.length > 1 ? `${text} in ${edges.length}` : text);
}

/** Return the annotations of one arrow, and of its label at `labelFraction` of its length. */
function createArrow([x0, y0], [x1, y1], text, { color, width, labelFraction, yshift }) {
  const arrow = { x: x1, y: y1, ax: x0, ay: y0, axref: "x", ayref: "y", text: "", yshift };
  const style = { arrowcolor: color, arrowwidth: width, arrowhead: 2, arrowsize: 2 / Math.sqrt(2 * width) };
  const label = {
    x: x0 + labelFraction * (x1 - x0),
    y: y0 + labelFraction * (y1 - y0),
    yshift: 1.5 * yshift,
    text,
    showarrow: false,
    bgcolor: "#fff",
    borderpad: 0,
    font: { color: color === OTHER_COLOR ? TEXT_COLOR : color },
  };
  return [{ ...arrow, ...style, standoff: NODE_SIZE * 0.7, startstandoff: NODE_SIZE * 0.7 }, label];
}

/** Return an arrow for each ordered pair of nodes with edges, and one for the scored payment if there is one. */
function createArrows(layout, roots, edges, amount) {
  const getPairKey = (source, target) => getNodeKey(source) + getNodeKey(target);
  const edgesByPair = Map.groupBy(edges, ({ source, target }) => getPairKey(source, target));
  const arrows = [...edgesByPair.values()].flatMap((parallelEdges) => {
    const { source, target } = parallelEdges[0];
    const [start, end] = [source, target].map((node) => layout.get(getNodeKey(node)));
    if (start === end) {
      return []; // only the table shows a payment to oneself
    }
    // Shift the arrows that would coincide with the scored payment, or with the arrow in the opposite direction.
    const shiftSize = start.isRoot && end.isRoot ? NODE_SIZE : edgesByPair.has(getPairKey(target, source)) ? 5 : 0;
    return createArrow(start.position, end.position, formatArrowLabel(parallelEdges), {
      color: parallelEdges.some((edge) => edge.known_fraud) ? FRAUD_COLOR : OTHER_COLOR,
      width: 1.2,
      labelFraction: start.isRoot && end.isRoot ? 0.5 : start.isRoot ? 0.68 : 0.32,
      yshift: shiftSize * Math.sign(end.position[0] - start.position[0]),
    });
  });
  const [start, end] = [roots[0], roots.at(-1)].map((node) => layout.get(getNodeKey(node)));
  if (start !== end) {
    const style = { color: ROOT_COLOR, width: 2.5, labelFraction: 0.45, yshift: 0 };
    arrows.push(...createArrow(start.position, end.position, formatArrowLabel([{ amount }]), style));
  }
  return arrows;
}

function createNodeLabel({ node, position: [x, y], isRoot }) {
  const font = { color: node.known_bad ? FRAUD_COLOR : isRoot ? ROOT_COLOR : TEXT_COLOR, weight: isRoot ? 600 : 400 };
  const label = { x, y, text: formatNodeLabel(node), showarrow: false, font };
  if (!isRoot) {
    const xanchor = x > 0 ? "left" : "right";
    return { ...label, xanchor, align: xanchor, xshift: x * NODE_SIZE * 0.6 };
  }
  if (x === 0) {
    return { ...label, yanchor: "top", yshift: -NODE_SIZE, bgcolor: "#fffd" };
  }
  // The label of a payment's endpoint extends towards the centre, clear of the arrows between the two endpoints.
  const [xanchor, yanchor] = x > 0 ? ["right", "bottom"] : ["left", "top"];
  return { ...label, xanchor, yanchor, xshift: Math.sign(x) * NODE_SIZE, yshift: Math.sign(x) * 2 * NODE_SIZE };
}

function drawAlertGraph(element) {
  const { roots, edges, amount } = JSON.parse(element.dataset.graph);
  const layout = computeNodeLayout(roots, edges);
  const entries = [...layout.values()];
  const nodeTrace = createTrace(entries.map((entry) => entry.position), {
    mode: "markers",
    cliponaxis: false,
    marker: {
      color: entries.map(({ node, isRoot }) => (node.known_bad ? FRAUD_COLOR : isRoot ? ROOT_COLOR : OTHER_COLOR)),
      size: NODE_SIZE,
    },
    hovertext: entries.map(({ node }) => escapePlotlyText(`${node.type} ${node.id}`)),
    hoverinfo: "text",
  });
  const rowCount = Math.max(MIN_ROW_COUNT, ...entries.map(({ position: [, y] }) => 2 * y + 1));
  element.style.height = `${ROW_HEIGHT * rowCount}px`;
  drawPlot(element, [nodeTrace], {
    annotations: [...createArrows(layout, roots, edges, amount), ...entries.map(createNodeLabel)],
    margin: { l: LABEL_MARGIN, r: LABEL_MARGIN, t: 0, b: 0 },
    xaxis: { visible: false, fixedrange: true, range: [-1.05, 1.05] },
    yaxis: { visible: false, fixedrange: true, range: [-rowCount / 2, rowCount / 2] },
  });
}

// An element in a closed alert has no size, so its graph is drawn when the alert is opened.
for (const element of document.querySelectorAll(".alert-graph")) {
  const details = element.closest("details");
  if (details.open) {
    drawAlertGraph(element);
  } else {
    details.addEventListener("toggle", () => drawAlertGraph(element), { once: true });
  }
}
