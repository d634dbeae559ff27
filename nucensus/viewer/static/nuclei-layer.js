/** The nuclei above the image: a density map at low zoom, then dots, then outlines. */

import { sendRequest } from "./api.js";
import { formatNumber, getElement, showError } from "./dom.js";
import { decodeNuclei, drawNuclei, findNucleusIndex } from "./nuclei-drawing.js";
import { state, subscribe } from "./state.js";

const MAX_OUTLINE_MPP = 1.1;
const MAX_DOT_MPP = 2.2;
const HIT_RADIUS_UM = 4;
const MIN_HIT_RADIUS = 6;

function reportError(error) {
  if (error.name !== "AbortError") showError(error.message);
}

export class NucleiLayer {
  #tiles = new Map();
  #densityKey = null;
  #pendingReload = null;

  constructor(slideMap) {
    this.slideMap = slideMap;
    const { map, bounds, result } = slideMap;
    map.createPane("nuclei").classList.add("leaflet-overlay-pane");
    this.minZoom = Math.ceil(slideMap.nativeZoom + Math.log2(result.mpp_xy[0] / MAX_DOT_MPP));
    const options = { pane: "nuclei", tileSize: result.tile_size, bounds, minZoom: this.minZoom, keepBuffer: 1 };
    this.gridLayer = L.gridLayer({ ...options, updateWhenIdle: false, updateWhenZooming: false });
    this.gridLayer.createTile = (coordinates, done) => this.#createTile(coordinates, done);
    this.gridLayer.on("tileunload", ({ tile }) => {
      this.#tiles.get(tile)?.controller.abort();
      this.#tiles.delete(tile);
    });
    this.densityLayer = L.imageOverlay("data:,", bounds, { opacity: 0, pane: "tilePane", zIndex: 2 }).addTo(map);
    subscribe(["corrections"], () => this.#reloadTiles());
    subscribe(["hiddenClasses"], () => this.#drawTiles());
    subscribe(["showsNuclei"], () => {
      map.getPane("nuclei").hidden = !state.showsNuclei;
    });
    subscribe(["corrections", "hiddenClasses", "showsNuclei", "showsDensity"], () => this.#renderDensity());
    map.on("moveend", () => this.#renderDensity());
    this.gridLayer.addTo(map);
  }

  get showsDensityOnly() {
    return Math.round(this.slideMap.map.getZoom()) < this.minZoom;
  }

  #createTile({ x, y, z }, done) {
    const { tile_size: tileSize } = this.slideMap.result;
    const canvas = document.createElement("canvas");
    canvas.width = canvas.height = Math.round(tileSize * devicePixelRatio);
    const downsample = this.slideMap.getDownsample(z);
    const size = tileSize * downsample;
    const frame = { left: x * size, top: y * size, size, downsample, screenMpp: this.slideMap.getScreenMpp(z) };
    const tile = { canvas, frame, zoom: z, nuclei: null, controller: null };
    this.#tiles.set(canvas, tile);
    // Leaflet would apply `done` to a newer tile at the same coordinates.
    this.#loadTile(tile).then(() => this.#tiles.has(canvas) && done(null, canvas));
    return canvas;
  }

  async #loadTile(tile) {
    const { left, top, size, screenMpp } = tile.frame;
    tile.controller?.abort();
    tile.controller = new AbortController();
    const parameters = { x: left, y: top, size, outlines: screenMpp <= MAX_OUTLINE_MPP };
    try {
      const response = await sendRequest("nuclei", parameters, { signal: tile.controller.signal });
      tile.nuclei = decodeNuclei(await response.arrayBuffer(), parameters.outlines);
      this.#drawTile(tile);
    } catch (error) {
      reportError(error);
    }
  }

  #reloadTiles() {
    this.#pendingReload = Promise.all([...this.#tiles.values()].map((tile) => this.#loadTile(tile)));
  }

  #drawTiles() {
    for (const tile of this.#tiles.values()) this.#drawTile(tile);
  }

  #drawTile({ canvas, frame, nuclei }) {
    if (!nuclei) return;
    const context = canvas.getContext("2d");
    const pixelRatio = canvas.width / this.slideMap.result.tile_size;
    context.reset();
    context.scale(pixelRatio, pixelRatio);
    drawNuclei(context, nuclei, frame, state.corrections.classes, state.hiddenClasses);
  }

  async #renderDensity() {
    const isShown = state.showsNuclei && (state.showsDensity || this.showsDensityOnly);
    getElement("density-legend").hidden = !isShown;
    this.densityLayer.setOpacity(isShown ? 0.6 : 0);
    const key = `${state.corrections.revision} ${state.hiddenClasses}`;
    if (!isShown || key === this.#densityKey) return;
    this.#densityKey = key;
    try {
      const response = await sendRequest("density", { hidden: state.hiddenClasses });
      const blob = await response.blob();
      if (key !== this.#densityKey) return;
      URL.revokeObjectURL(this.densityLayer.getElement().src);
      this.densityLayer.setUrl(URL.createObjectURL(blob));
      getElement("density-max").textContent = formatNumber(Number(response.headers.get("X-Max-Per-Mm2")));
    } catch (error) {
      this.#densityKey = null;
      reportError(error);
    }
  }

  /** Return the visible nucleus at `position`, from the loaded tiles, or null. */
  findNucleus(position) {
    const [x, y] = position;
    const zoom = Math.round(this.slideMap.map.getZoom());
    const containsPosition = ({ left, top, size }) => x >= left && x < left + size && y >= top && y < top + size;
    const tile = [...this.#tiles.values()].find((tile) => tile.zoom === zoom && containsPosition(tile.frame));
    if (!tile?.nuclei) return null;
    const { nuclei, frame } = tile;
    const maxDistance = Math.max(HIT_RADIUS_UM / frame.screenMpp, MIN_HIT_RADIUS) * frame.downsample;
    const index = findNucleusIndex(nuclei, [x - frame.left, y - frame.top], maxDistance, state.hiddenClasses);
    if (index === null) return null;
    return {
      position: [frame.left + nuclei.x[index], frame.top + nuclei.y[index]],
      classIndex: nuclei.classes[index],
      state: nuclei.states[index],
      confidence: nuclei.confidence[index],
      area: nuclei.area[index],
    };
  }

  /** Resolve once every tile of the viewport has arrived, with the latest corrections. */
  async waitForTiles() {
    await this.#pendingReload;
    if (this.gridLayer.isLoading()) await new Promise((resolve) => this.gridLayer.once("load", resolve));
  }
}
