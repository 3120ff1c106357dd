// The neighbourhood graphs and the trajectory charts of one node.
const nodeDrift = readDataBlock("node");

const MAX_LABEL_LENGTH = 20;
// The approximate size of a label in layout coordinates, which are in [-1, 1].
const LABEL_WIDTH = 0.45;
const LABEL_HEIGHT = 0.08;

/** Return the `nodes` whose label overlaps that of no earlier node. */
function selectLabeledNodes(nodes) {
  const labeledNodes = [];
  for (const node of nodes) {
    const [x, y] = node.at;
    const hasOverlap = labeledNodes.some(({ at: [otherX, otherY] }) =>
      Math.abs(otherX - x) <= LABEL_WIDTH && Math.abs(otherY - y) <= LABEL_HEIGHT);
    if (!hasOverlap) {
      labeledNodes.push(node);
    }
  }
  return labeledNodes;
}

/** Draw a graph. Its first node is the centre, and its first `inner` nodes are the centre and its neighbours. */
function drawNeighborhood(element, { nodes, edges, inner: innerCount }) {
  const segments = edges.map((endpoints) => endpoints.map((index) => nodes[index].at));
  const labeledNodes = selectLabeledNodes(nodes.slice(0, innerCount));
  const markerSizes = nodes.map((_, index) => (index < innerCount ? 12 : 8));
  markerSizes[0] = 18;
  const nodeTrace = createTrace(nodes.map((node) => node.at), {
    mode: "markers+text",
    marker: {
      color: nodes.map((node) => getCategoryColor(node.community)),
      size: markerSizes,
      opacity: 1,
      line: { color: TEXT_COLOR, width: nodes.map((_, index) => (index === 0 ? 2 : 0)) },
    },
    text: nodes.map((node) => (labeledNodes.includes(node) ? escapePlotlyText(node.id.slice(0, MAX_LABEL_LENGTH)) : "")),
    textposition: "top center",
    hovertext: nodes.map((node) => escapePlotlyText(node.id)),
    hoverinfo: "text",
  });
  const axis = { visible: false, range: [-1.2, 1.2] };
  drawPlot(element, [createEdgeTrace(segments, MISSING_COLOR), nodeTrace], { xaxis: axis, yaxis: { ...axis } });
}

/** Return a line trace with a marker on its last point. */
function createTrajectoryTrace(name, points) {
  const markerSizes = points.map((_, index) => (index === points.length - 1 ? 8 : 0));
  return createLineTrace(name, points, { mode: "lines+markers", marker: { size: markerSizes, opacity: 1 } });
}

function renderTrajectoryCharts() {
  const [nodePath, oldNeighborPath, newNeighborPath] = nodeDrift.paths;
  const [oldNeighborCosines, newNeighborCosines] = nodeDrift.cosines;
  appendCharts("trajectory-charts", [
    {
      title: "On the two principal axes",
      traces: [
        createTrajectoryTrace("its old neighbours", oldNeighborPath),
        createTrajectoryTrace("its new neighbours", newNeighborPath),
        createTrajectoryTrace(nodeDrift.id, nodePath),
      ],
    },
    {
      title: "Cosine similarity to its neighbours",
      traces: [
        createLineTrace("its old neighbours", oldNeighborCosines),
        createLineTrace("its new neighbours", newNeighborCosines),
      ],
      xAxis: DATE_AXIS,
    },
  ]);
}

nodeDrift.sides.forEach((side, index) => drawNeighborhood(document.getElementById(`neighborhood-${index}`), side));
renderTrajectoryCharts();
