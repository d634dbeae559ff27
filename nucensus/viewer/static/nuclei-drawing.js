/** Drawing and hit-testing one tile of nuclei: the response of `/api/nuclei`. Positions are relative to the tile. */

export const STATES = { predicted: 0, confirmed: 1, reclassified: 2, added: 3, deleted: 4 };
const CASING_COLOR = "rgb(20 10 30 / 65%)";
const DELETED_COLOR = "#c9c9c9";
const ADDED_RADIUS_UM = 2.5;
const MIN_VERTEX_DISTANCE = 2;
const CORNER_CUT_UM = 0.5;

/** Split a response into its columns. Outline i is `coordinates` from `offsets[i]` to `offsets[i + 1]`. */
export function decodeNuclei(buffer, hasOutlines) {
  const values = new Float32Array(buffer);
  let position = 0;
  const readColumn = (length) => {
    position += length;
    return values.subarray(position - length, position);
  };
  const [count, predictedCount] = readColumn(2);
  const [x, y, classes, states] = [count, count, count, count].map(readColumn);
  const [confidence, area] = [predictedCount, predictedCount].map(readColumn);
  const offsets = [0];
  for (const vertexCount of readColumn(hasOutlines ? predictedCount : 0))
    offsets.push(offsets.at(-1) + 2 * vertexCount);
  return { x, y, classes, states, confidence, area, offsets, coordinates: hasOutlines && values.subarray(position) };
}

const hasOutline = (nuclei, index) => index < nuclei.offsets.length - 1;

/** Outlines follow pixel edges. Cutting each corner removes the staircase, and moves the line by under a pixel. */
function traceOutline(path, nuclei, index, { downsample, screenMpp }) {
  const { coordinates, offsets } = nuclei;
  const cutLength = CORNER_CUT_UM / screenMpp;
  let lastX = null;
  let lastY = null;
  const addVertex = (x, y) => {
    if (lastX === null) path.moveTo(x, y);
    else if (Math.abs(x - lastX) + Math.abs(y - lastY) >= MIN_VERTEX_DISTANCE) path.lineTo(x, y);
    else return;
    lastX = x;
    lastY = y;
  };
  for (let offset = offsets[index]; offset + 2 < offsets[index + 1]; offset += 2) {
    const x = coordinates[offset] / downsample;
    const y = coordinates[offset + 1] / downsample;
    const deltaX = (coordinates[offset + 2] - coordinates[offset]) / downsample;
    const deltaY = (coordinates[offset + 3] - coordinates[offset + 1]) / downsample;
    const fraction = Math.min(0.5, cutLength / (Math.abs(deltaX) + Math.abs(deltaY)));
    addVertex(x + fraction * deltaX, y + fraction * deltaY);
    if (fraction < 0.5) addVertex(x + (1 - fraction) * deltaX, y + (1 - fraction) * deltaY);
  }
  path.closePath();
}

function traceCircle(path, x, y, radius) {
  path.moveTo(x + radius, y);
  path.arc(x, y, radius, 0, 2 * Math.PI);
}

function traceCross(path, x, y, radius) {
  for (const sign of [1, -1]) {
    path.moveTo(x - radius, y - sign * radius);
    path.lineTo(x + radius, y + sign * radius);
  }
}

/**
 * Draw `nuclei` in CSS pixels. `frame` has the tile's `downsample` and `screenMpp`.
 * A corrected nucleus has a dot at its centroid, an added one is a circle, and a deleted one is a cross.
 */
export function drawNuclei(context, nuclei, frame, classes, hiddenClasses) {
  // Hairlines are several times faster to draw, which matters when a view holds thousands of nuclei.
  const lineWidth = frame.screenMpp < 0.35 ? 2 : 1;
  const addedRadius = ADDED_RADIUS_UM / frame.screenMpp;
  context.lineJoin = "bevel";
  context.lineWidth = lineWidth;
  // Drawing class by class avoids parsing a color for each nucleus.
  const indices = [...nuclei.x.keys()].filter((index) => !hiddenClasses.includes(nuclei.classes[index]));
  const getColor = (index) =>
    (nuclei.states[index] !== STATES.deleted && classes[nuclei.classes[index]]?.color) || DELETED_COLOR;
  for (const [color, group] of Map.groupBy(indices, getColor)) {
    context.fillStyle = context.strokeStyle = color;
    for (const index of group) {
      const state = nuclei.states[index];
      const x = nuclei.x[index] / frame.downsample;
      const y = nuclei.y[index] / frame.downsample;
      if (!nuclei.coordinates) {
        if (state !== STATES.deleted) context.fillRect(Math.round(x - 1), Math.round(y - 1), 2, 2);
        continue;
      }
      context.beginPath();
      if (state === STATES.deleted) traceCross(context, x, y, addedRadius / 2);
      else if (hasOutline(nuclei, index)) traceOutline(context, nuclei, index, frame);
      else traceCircle(context, x, y, addedRadius);
      if (state !== STATES.predicted && state !== STATES.deleted) traceCircle(context, x, y, lineWidth * 0.8);
      if (lineWidth > 1) strokeCasing(context, lineWidth + 1.5);
      context.stroke();
    }
  }
}

function strokeCasing(context, width) {
  context.save();
  context.strokeStyle = CASING_COLOR;
  context.lineWidth = width;
  context.stroke();
  context.restore();
}

function containsPoint(nuclei, index, x, y) {
  const { coordinates, offsets } = nuclei;
  let isInside = false;
  for (let offset = offsets[index]; offset + 2 < offsets[index + 1]; offset += 2) {
    const [x1, y1, x2, y2] = coordinates.subarray(offset, offset + 4);
    if (y1 > y !== y2 > y && x < x1 + ((y - y1) / (y2 - y1)) * (x2 - x1)) isInside = !isInside;
  }
  return isInside;
}

/** Return the index of the nucleus that contains (x, y), or else of the nearest centroid within `maxDistance`. */
export function findNucleusIndex(nuclei, [x, y], maxDistance, hiddenClasses) {
  let best = { index: null, distance: maxDistance };
  for (let index = 0; index < nuclei.x.length; index++) {
    if (hiddenClasses.includes(nuclei.classes[index])) continue;
    let distance = Math.hypot(nuclei.x[index] - x, nuclei.y[index] - y);
    // An added nucleus may lie inside another's outline, so a hit near its center takes precedence.
    if (!hasOutline(nuclei, index) && nuclei.coordinates && distance < maxDistance / 2) return index;
    if (distance < 8 * maxDistance && hasOutline(nuclei, index) && containsPoint(nuclei, index, x, y)) distance = 0;
    if (distance < best.distance) best = { index, distance };
  }
  return best.index;
}
