/** Regions, hotspots and excluded areas, and their controls in the side panel. */

import { buildApiUrl, fetchJson } from "./api.js";
import { createElement, createSwatch, formatNumber, getElement } from "./dom.js";
import { toLatLng } from "./slide-map.js";
import { state, subscribe } from "./state.js";

const CIRCLE_VERTEX_COUNT = 96;
const DEFAULT_HOTSPOT_CLASS = "lymphocyte";

/** Leaflet parses a string label as HTML, so a label is always an element. */
function bindLabel(layer, text) {
  return layer.bindTooltip(createElement("span", {}, text), { sticky: true, className: "map-label" });
}

/** Return a line in `color` over a dark casing. Only the line reacts to the pointer. */
function createCasedLine(latLngs, color, label, dashArray = null) {
  const options = { pane: "annotations", fill: false, dashArray, smoothFactor: 0.3 };
  const casing = L.polygon(latLngs, { ...options, color: "#1d1b22", weight: 4.5, opacity: 0.7 });
  return L.layerGroup([
    bindLabel(casing, label),
    L.polygon(latLngs, { ...options, color, weight: 2, interactive: false }),
  ]);
}

function createRegion({ geometry, properties }) {
  const depth = geometry.type === "MultiPolygon" ? 2 : 1;
  return createCasedLine(L.GeoJSON.coordsToLatLngs(geometry.coordinates, depth), "#b8f7ff", properties.name);
}

function traceCircle(x, y, diameterUm) {
  const [radiusX, radiusY] = state.result.mpp_xy.map((mpp) => diameterUm / 2 / mpp);
  return Array.from({ length: CIRCLE_VERTEX_COUNT }, (_, index) => {
    const angle = (2 * Math.PI * index) / CIRCLE_VERTEX_COUNT;
    return toLatLng([x + radiusX * Math.cos(angle), y + radiusY * Math.sin(angle)]);
  });
}

function bindCheckbox(id, map, layer) {
  const checkbox = getElement(id);
  const applyVisibility = () => (checkbox.checked ? layer.addTo(map) : layer.remove());
  checkbox.parentElement.hidden = false;
  checkbox.addEventListener("change", applyVisibility);
  applyVisibility();
}

/** One hotspot is drawn at a time, since the fields of several classes usually overlap. */
function addHotspots(slideMap, { hotspots, hotspot_diameter_um: diameter }) {
  const group = L.layerGroup();
  bindCheckbox("show-hotspots", slideMap.map, group);
  const entries = hotspots.map(({ class: name, hotspot_count: count, hotspot_x: x, hotspot_y: y }) => {
    const color = state.corrections.classes.find((entry) => entry.name === name)?.color ?? "#fff";
    const label = `${name} hotspot: ${formatNumber(count)} in a field of ${diameter / 1000} mm`;
    const properties = { type: "button", title: label, ariaLabel: `Go to the ${label}` };
    const button = createElement("button", properties, createSwatch(color), `${name} ${formatNumber(count)}`);
    const show = () => {
      group.clearLayers().addLayer(createCasedLine(traceCircle(x, y, diameter), color, label, "8 7"));
      for (const other of entries) other.button.ariaPressed = String(other.button === button);
    };
    button.addEventListener("click", () => {
      show();
      slideMap.map.fitBounds(traceCircle(x, y, diameter), { animate: false });
    });
    return { name, button, show };
  });
  getElement("hotspot-list").replaceChildren(...entries.map(({ button }) => button));
  (entries.find(({ name }) => name === DEFAULT_HOTSPOT_CLASS) ?? entries[0]).show();
}

function addExclusions(map, { exclusions, mask_size: maskSize }) {
  const options = { opacity: 0.45, className: "exclusions", pane: "tilePane", zIndex: 3 };
  bindCheckbox(
    "show-exclusions",
    map,
    L.imageOverlay(buildApiUrl("exclusions"), [[0, 0], toLatLng(maskSize)], options),
  );
  const entries = exclusions.map(({ cause, color }) => createElement("span", {}, createSwatch(color), cause));
  Object.assign(getElement("exclusion-legend"), { hidden: false }).replaceChildren("Excluded: ", ...entries);
}

function renderMeasureNote(status) {
  const command = createElement("code", {}, state.corrections.commands.measure);
  const notes = {
    never: ["For hotspots and regions, run ", command, " and reload."],
    current: ["Hotspots are counts per high-power field, and are up to date."],
    outdated: ["The hotspots predate the latest corrections or prediction. Run ", command, " again, and reload."],
  };
  Object.assign(getElement("measure-note"), { hidden: false }).replaceChildren(...notes[status]);
}

function addCountedCenter(map) {
  const { count_margin: margin, width, height } = state.result;
  const corners = [
    [margin, margin],
    [width - margin, margin],
    [width - margin, height - margin],
    [margin, height - margin],
  ];
  const label = "The challenge counts the nuclei that reach this square";
  bindCheckbox("show-regions", map, createCasedLine(corners.map(toLatLng), "#b8f7ff", label, "8 7"));
}

export async function addOverlayLayers(slideMap) {
  const { map } = slideMap;
  const pane = map.createPane("annotations");
  subscribe(["showsNuclei"], () => {
    pane.hidden = !state.showsNuclei;
  });
  if (state.result.kind === "stack") return addCountedCenter(map);
  const overlays = await fetchJson("overlays");
  if (overlays.regions.length) bindCheckbox("show-regions", map, L.layerGroup(overlays.regions.map(createRegion)));
  if (overlays.hotspots.length) addHotspots(slideMap, overlays);
  if (overlays.exclusions.length) addExclusions(map, overlays);
  getElement("warnings").append(...overlays.errors.map((error) => createElement("p", { className: "error" }, error)));
  const { revision } = state.corrections;
  subscribe(["corrections"], () => {
    const hasChanged = overlays.measured === "current" && state.corrections.revision !== revision;
    renderMeasureNote(hasChanged ? "outdated" : overlays.measured);
  });
}
