/** Pointer input on the map: clicks, the lasso and the hover label. Also draws the selection. */

import { formatNumber, getElement } from "./dom.js";
import { STATES } from "./nuclei-drawing.js";
import { toLatLng, toPosition } from "./slide-map.js";
import { state, subscribe } from "./state.js";

const MIN_LASSO_STEP = 5;
const SELECTION_STYLE = { color: "#fff", weight: 3, fill: false, interactive: false, className: "selection-ring" };
const AREA_STYLE = { ...SELECTION_STYLE, dashArray: "6 5" };

function createSelectionShapes(selection, downsample) {
  if (selection.kind === "area") {
    const vertices = selection.polygon.map(toLatLng);
    return [L.polygon(vertices, AREA_STYLE), L.circleMarker(vertices.at(-1), { ...SELECTION_STYLE, radius: 3 })];
  }
  if (selection.kind === "missed") {
    return [L.circleMarker(toLatLng(selection.position), { ...SELECTION_STYLE, radius: 14, dashArray: "4 4" })];
  }
  // A ring around the nucleus leaves its own outline and chromatin visible.
  const { x, y, outline = [] } = selection.nucleus;
  const radii = outline.map((vertex) => Math.hypot(vertex[0] - x, vertex[1] - y));
  const radius = Math.max(3 / state.result.mpp_xy[0], ...radii) / downsample + 7;
  return [L.circleMarker(toLatLng([x, y]), { ...SELECTION_STYLE, radius })];
}

function bindLasso(map, editor, selectionLayer) {
  const container = map.getContainer();
  let points = null;
  const toMapPosition = (point) => toPosition(map.containerPointToLatLng(point));
  container.addEventListener("pointerdown", (event) => {
    points =
      state.tool === "area" && event.isPrimary && event.button === 0 ? [map.mouseEventToContainerPoint(event)] : null;
    if (points) container.setPointerCapture(event.pointerId);
  });
  container.addEventListener("pointermove", (event) => {
    const point = map.mouseEventToContainerPoint(event);
    if (!points || point.distanceTo(points.at(-1)) < MIN_LASSO_STEP) return;
    points.push(point);
    selectionLayer.clearLayers().addLayer(L.polygon(points.map(toMapPosition).map(toLatLng), AREA_STYLE));
  });
  container.addEventListener("pointerup", () => {
    if (points?.length >= 3) editor.selectArea(points.map(toMapPosition));
    else if (points) editor.applyTool(toMapPosition(points[0]));
    points = null;
  });
  container.addEventListener("pointercancel", () => {
    points = null;
  });
}

function describeHit({ classIndex, state: nucleusState, confidence, area }) {
  const parts = [state.corrections.classes[classIndex]?.name];
  if (nucleusState !== STATES.predicted) parts.push(Object.keys(STATES)[nucleusState]);
  else if (Number.isFinite(confidence)) parts.push(`confidence ${formatNumber(confidence, 2)}`);
  if (Number.isFinite(area)) parts.push(`${formatNumber(area, 1)} µm²`);
  return parts.join(" · ");
}

function bindHoverLabel(map, nucleiLayer) {
  const tooltip = getElement("tooltip");
  map.on("mousemove", ({ latlng, containerPoint }) => {
    const hit = state.tool === "select" && state.showsNuclei && nucleiLayer.findNucleus(toPosition(latlng));
    tooltip.hidden = !hit;
    map.getContainer().classList.toggle("over-nucleus", Boolean(hit));
    if (!hit) return;
    tooltip.textContent = describeHit(hit);
    tooltip.style.left = "0";
    const corner = map.getSize().subtract([tooltip.offsetWidth, tooltip.offsetHeight]);
    tooltip.style.left = `${Math.min(containerPoint.x + 18, corner.x)}px`;
    tooltip.style.top = `${Math.min(containerPoint.y + 22, corner.y)}px`;
  });
  const hideTooltip = () => {
    tooltip.hidden = true;
  };
  map.on("mouseout movestart click", hideTooltip);
  subscribe(["corrections"], hideTooltip);
}

export function bindPointer(slideMap, nucleiLayer, editor) {
  const { map } = slideMap;
  const selectionLayer = L.layerGroup().addTo(map);
  const drawSelection = () => {
    selectionLayer.clearLayers();
    if (!state.selection) return;
    for (const shape of createSelectionShapes(state.selection, slideMap.getDownsample())) shape.addTo(selectionLayer);
  };
  subscribe(["selection"], drawSelection);
  map.on("zoomend", drawSelection);
  subscribe(["tool"], () => {
    map.getContainer().dataset.tool = state.tool;
    for (const handler of [map.dragging, map.doubleClickZoom]) handler[state.tool === "area" ? "disable" : "enable"]();
  });
  map.on("click", ({ latlng }) => state.tool !== "area" && editor.applyTool(toPosition(latlng)));
  bindLasso(map, editor, selectionLayer);
  bindHoverLabel(map, nucleiLayer);
}
