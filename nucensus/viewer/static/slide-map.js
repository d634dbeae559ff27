/**
 * The Leaflet map, its image tiles, scale bar and overview, and the viewport in the URL.
 *
 * A LatLng is (y, x) in the input's pixels. At `nativeZoom`, an input pixel is one CSS pixel.
 */

import { buildApiUrl, sendRequest } from "./api.js";
import { getElement, showError } from "./dom.js";

/** Every input can be zoomed from at least `DENSITY_MPP`, where it is a density map, to about `FINEST_MPP`. */
const DENSITY_MPP = 3;
const FINEST_MPP = 0.045;
const OBJECTIVE_TIMES_MPP = 10;
const TOOLBAR_HEIGHT = 50;
const MAX_SCALE_BAR_WIDTH = 140;

export const toLatLng = ([x, y]) => L.latLng(y, x);
export const toPosition = (latLng) => [latLng.lng, latLng.lat];

export class SlideMap {
  constructor(result) {
    this.result = result;
    // Tile zooms must not be negative, and the whole input is one tile at `overviewExponent`.
    this.overviewExponent = Math.max(0, Math.ceil(Math.log2(Math.max(result.width, result.height) / result.tile_size)));
    this.nativeZoom = Math.max(this.overviewExponent + 1, Math.ceil(Math.log2(DENSITY_MPP / result.mpp_xy[0])));
    this.bounds = L.latLngBounds([0, 0], [result.height, result.width]);
    const scale = 2 ** -this.nativeZoom;
    this.map = L.map("map", {
      crs: L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(scale, 0, scale, 0) }),
      minZoom: 0,
      maxZoom: this.nativeZoom + Math.max(1, Math.floor(Math.log2(result.mpp_xy[0] / FINEST_MPP))),
      attributionControl: false,
      zoomControl: false,
      keyboard: false,
      boxZoom: false,
      fadeAnimation: false,
      wheelPxPerZoomLevel: 120,
    });
    this.map.getContainer().tabIndex = 0;
    this.#restoreViewport();
    this.#addImageLayer();
    this.#bindOverview();
    this.map.on("moveend", () => this.#finishMove());
    this.map.on("move", () => this.#renderOverview());
    addEventListener("hashchange", () => this.#restoreViewport());
    new ResizeObserver(() => this.map.invalidateSize()).observe(this.map.getContainer());
    this.#finishMove();
  }

  /** Return the number of input pixels per CSS pixel. */
  getDownsample(zoom = this.map.getZoom()) {
    return 2 ** (this.nativeZoom - zoom);
  }

  /** Return the µm per CSS pixel. */
  getScreenMpp(zoom) {
    return this.result.mpp_xy[0] * this.getDownsample(zoom);
  }

  /** Return the whole zoom that is nearest to `screenMpp`. */
  getZoomForMpp(screenMpp) {
    return Math.round(this.nativeZoom + Math.log2(this.result.mpp_xy[0] / screenMpp));
  }

  /** Set a viewport at a fractional zoom. The user's own zoom steps stay whole, which keeps tiles sharp. */
  #setExactView(center, zoom) {
    this.map.options.zoomSnap = 0;
    this.map.setView(center, zoom, { animate: false });
    this.map.options.zoomSnap = 1;
  }

  fitInput() {
    const { x, y } = this.map.getSize();
    const scale = Math.min(
      (0.97 * x) / this.result.width,
      Math.max(y - 2 * TOOLBAR_HEIGHT, y / 2) / this.result.height,
    );
    this.#setExactView(this.bounds.getCenter(), this.nativeZoom + Math.log2(scale));
  }

  zoomBy(step) {
    const zoom = this.map.getZoom();
    this.map.setZoom(step > 0 ? Math.floor(zoom + 0.3) + 1 : Math.ceil(zoom - 0.3) - 1, { animate: false });
  }

  #restoreViewport() {
    const fragment = new URLSearchParams(location.hash.slice(1));
    const [x, y, scale] = ["x", "y", "scale"].map((key) => Number.parseFloat(fragment.get(key)));
    const zoom = this.nativeZoom + Math.log2(scale);
    if (![x, y, zoom].every(Number.isFinite)) this.fitInput();
    else this.#setExactView(this.#clampCenter([x, y]), Math.round(zoom * 100) / 100);
  }

  #clampCenter([x, y]) {
    const clamp = (value, size) => Math.min(Math.max(value, 0), size);
    return toLatLng([clamp(x, this.result.width), clamp(y, this.result.height)]);
  }

  #finishMove() {
    const [x, y] = toPosition(this.map.getCenter());
    const center = this.#clampCenter([x, y]);
    if (!center.equals([y, x], 2 * this.getDownsample())) {
      this.map.panTo(center, { animate: false });
      return;
    }
    const scale = Number((1 / this.getDownsample()).toPrecision(4));
    history.replaceState(null, "", `#x=${x.toFixed(1)}&y=${y.toFixed(1)}&scale=${scale}`);
    this.map.getContainer().classList.toggle("fractional-zoom", !Number.isInteger(this.map.getZoom()));
    this.#renderScale();
    this.#renderOverview();
  }

  #buildTileUrl(exponent, column, row) {
    return buildApiUrl("tile", { exponent, column, row, revision: this.result.result_revision });
  }

  #addImageLayer() {
    const options = { tileSize: this.result.tile_size, bounds: this.bounds, maxZoom: 99, updateWhenIdle: false };
    this.imageLayer = L.tileLayer("", { ...options, maxNativeZoom: this.nativeZoom });
    this.imageLayer.getTileUrl = ({ x, y, z }) => this.#buildTileUrl(this.nativeZoom - z, x, y);
    // An image element does not expose the server's message, so a failed tile is requested once more.
    this.imageLayer.on("tileerror", ({ coords: { x, y, z } }) => {
      const parameters = { exponent: this.nativeZoom - z, column: x, row: y };
      sendRequest("tile", parameters).catch((error) => showError(error.message));
    });
    this.imageLayer.addTo(this.map);
  }

  #renderScale() {
    const screenMpp = this.getScreenMpp();
    const maxLength = screenMpp * MAX_SCALE_BAR_WIDTH;
    const decade = 10 ** Math.floor(Math.log10(maxLength));
    const length = decade * [5, 2, 1].find((factor) => factor * decade <= maxLength);
    const scaleBar = getElement("scale-bar");
    scaleBar.textContent = length >= 1000 ? `${length / 1000} mm` : `${length} µm`;
    scaleBar.style.width = `${length / screenMpp}px`;
    getElement("magnification").textContent = `${Number((OBJECTIVE_TIMES_MPP / screenMpp).toPrecision(2))}x`;
  }

  #bindOverview() {
    const { width, height } = this.result;
    const overview = getElement("overview");
    overview.style.setProperty("--width", width / Math.max(width, height));
    overview.style.setProperty("--height", height / Math.max(width, height));
    overview.firstElementChild.src = this.#buildTileUrl(this.overviewExponent, 0, 0);
    const moveToPointer = (event) => {
      if (!event.buttons) return;
      overview.setPointerCapture(event.pointerId);
      const box = overview.getBoundingClientRect();
      const position = [((event.x - box.x) / box.width) * width, ((event.y - box.y) / box.height) * height];
      this.map.panTo(this.#clampCenter(position), { animate: false });
    };
    overview.addEventListener("pointerdown", moveToPointer);
    overview.addEventListener(
      "pointermove",
      (event) => overview.hasPointerCapture(event.pointerId) && moveToPointer(event),
    );
  }

  #renderOverview() {
    const bounds = this.map.getBounds();
    getElement("overview").hidden = bounds.contains(this.bounds);
    const toPercent = (length, size) => `${(100 * Math.max(0, length)) / size}%`;
    const { width, height } = this.result;
    Object.assign(getElement("overview").lastElementChild.style, {
      left: toPercent(bounds.getWest(), width),
      right: toPercent(width - bounds.getEast(), width),
      top: toPercent(bounds.getSouth(), height),
      bottom: toPercent(height - bounds.getNorth(), height),
    });
  }
}
