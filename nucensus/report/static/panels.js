// Image panels. Leaflet handles the mouse, touch and keyboard, and a Scene draws on the canvas below it.

{
  const { createElement, createButton, createCheckbox, createSelect, formatNumber } = nucensus;
  const IMAGE_CRS = L.extend({}, L.CRS.Simple, { transformation: new L.Transformation(1, 0, 1, 0) });
  const SHAPE_TITLES = { region: "regions", hotspot: "hotspots", "close-up": "close-ups" };
  const KEYBOARD_TOLERANCE_PIXELS = 40;
  const panels = new Set();

  class Panel {
    constructor(element, data) {
      Object.assign(this, { element, data, scene: new nucensus.Scene(data) });
      element.panel = this;
      const [left, top, width, height] = data.box;
      this.bounds = L.latLngBounds([top, left], [top + height, left + width]);
      this.canvas = createElement("canvas");
      this.tooltip = createElement("div", { className: "tooltip", role: "status", hidden: true });
      this.status = createElement("p", { className: "status", role: "status", hidden: !data.densities });
      this.toolbar = createElement("div", { className: "toolbar" });
      const mapElement = createElement("div", { className: "map", role: "application", ariaLabel: data.title });
      const style = `aspect-ratio: ${width} / ${height}`;
      const view = createElement("div", { className: "view", style }, this.canvas, mapElement, this.tooltip);
      element.replaceChildren(createElement("figcaption", {}, data.title), view, this.toolbar, this.status);
      // The wheel scrolls the page. With Ctrl, which a touchpad's pinch also sets, it reaches the map.
      view.addEventListener("wheel", (event) => event.ctrlKey || event.metaKey || event.stopPropagation(), true);
      this.#createMap(mapElement);
      this.#createControls();
      if (data.densities) this.#selectDensity(0);
      panels.add(this);
      this.#loadImage();
    }

    #createMap(mapElement) {
      this.map = L.map(mapElement, {
        crs: IMAGE_CRS,
        minZoom: -20,
        maxZoom: 5,
        zoomSnap: 0,
        zoomAnimation: false,
        attributionControl: false,
        keyboardPanDelta: 40,
        dragging: !matchMedia("(pointer: coarse)").matches, // One finger scrolls the page, and two move the image.
      });
      this.resetView();
      this.map.on("move zoom resize", () => {
        this.redraw();
        for (const other of this.#listLinkedPanels()) other.#followView(this);
      });
      this.map.on("mousemove", ({ latlng }) => this.#describePoint(latlng, 3));
      this.map.on("click", ({ latlng }) => this.#selectPoint(latlng));
      this.map.on("mouseout", () => (this.tooltip.hidden = true));
      this.map.on(
        "moveend",
        () => this.usesKeyboard && this.#describePoint(this.map.getCenter(), KEYBOARD_TOLERANCE_PIXELS),
      );
      this.map.on("keydown", ({ originalEvent: { key } }) => {
        this.usesKeyboard = true;
        if (key === "o") this.outlineSwitch?.click();
        if (key === "0") this.resetView();
        if (key === "Enter") this.#selectPoint(this.map.getCenter());
      });
      for (const type of ["pointerdown", "blur"]) {
        mapElement.addEventListener(type, () => {
          this.usesKeyboard = false;
          this.tooltip.hidden = true;
          this.redraw();
        });
      }
    }

    #createControls() {
      const { data, scene, toolbar } = this;
      const addSwitch = (label, color, apply) => {
        const checkbox = createCheckbox(label, color, (isChecked) => {
          apply(isChecked);
          this.redraw();
        });
        return toolbar.appendChild(checkbox).control;
      };
      const toggleHidden = (hidden, key) => (isShown) => (isShown ? hidden.delete(key) : hidden.add(key));
      if (data.densities) {
        const options = ["all classes", ...data.classes.map(({ name }) => name), "none"];
        toolbar.append(
          createSelect("Density", options, (index) => this.#selectDensity(index < options.length - 1 ? index : null)),
        );
      } else {
        for (const [index, { label, color }] of data.classes.entries()) {
          addSwitch(label, color, toggleHidden(scene.hiddenClassIds, index + 1));
        }
        this.outlineSwitch = addSwitch("all outlines", null, (isShown) => (scene.showsOutlines = isShown));
      }
      if (data.link) addSwitch("correct nuclei", null, (isShown) => (scene.showsMistakesOnly = !isShown));
      for (const [kind, title] of Object.entries(SHAPE_TITLES)) {
        if (scene.shapes.some((shape) => shape.kind === kind))
          addSwitch(title, null, toggleHidden(scene.hiddenShapeKinds, kind));
      }
      toolbar.append(
        createButton("Reset", () => this.resetView()),
        createButton("Save PNG", () => this.#saveFigure()),
      );
    }

    async #loadImage() {
      const { uri, path, index = 0 } = this.data.image ?? {};
      const source = uri ?? (path && (await nucensus.loadData(path))?.[index]);
      if (source) {
        const image = createElement("img", { src: source });
        await image.decode();
        this.scene.image = image;
      }
      this.redraw();
    }

    #listLinkedPanels() {
      if (!this.data.link || this.isFollowing) return [];
      return [...panels].filter((other) => other !== this && other.data.link === this.data.link);
    }

    #followView({ map }) {
      this.isFollowing = true;
      this.map.setView(map.getCenter(), map.getZoom(), { animate: false });
      this.isFollowing = false;
    }

    #selectDensity(classId) {
      this.scene.selectDensity(classId);
      const isEmpty = this.scene.density?.max === 0;
      this.status.textContent = isEmpty
        ? `No ${this.#getDensityName()} were found.`
        : "Click a place for its coordinates.";
      this.redraw();
    }

    #getDensityName() {
      const { classId } = this.scene.density;
      return classId ? `${this.scene.getClass(classId).name} nuclei` : "nuclei";
    }

    /** Show the nucleus or the density at a position in the tooltip, and return that text. */
    #describePoint({ lng: x, lat: y }, tolerance) {
      const nucleus = this.scene.findNucleus(this.canvas.getContext("2d"), x, y, tolerance / this.getView().scale);
      const density = this.scene.getDensityAt(x, y);
      let text = density === undefined ? "" : `${formatNumber(density)} ${this.#getDensityName()} per mm²`;
      if (nucleus) text = `${this.scene.getClass(nucleus.classId).name}, ${nucleus.description}`;
      const point = this.map.latLngToContainerPoint(nucleus ? [nucleus.y, nucleus.x] : [y, x]);
      const size = this.map.getSize();
      const side = point.x < size.x / 2 ? `left: ${point.x + 12}px` : `right: ${size.x - point.x + 12}px`;
      Object.assign(this.tooltip, { textContent: text, hidden: !text, style: `top: ${point.y - 12}px; ${side}` });
      if (this.usesKeyboard) {
        this.scene.selectedPoint = nucleus ? [nucleus.x, nucleus.y] : [x, y];
        this.redraw();
      }
      return text;
    }

    /** Report the coordinates of a position, and link to the nearest close-up. */
    #selectPoint(position) {
      const description = this.#describePoint(position, 8);
      if (!this.data.densities || !this.bounds.contains(position)) return;
      const { lng: x, lat: y } = position;
      this.scene.selectedPoint = [x, y];
      this.status.textContent = `x ${Math.round(x)}, y ${Math.round(y)} px${description && `: ${description}`}. `;
      const getDistance = ({ center }) => Math.hypot(center[0] - x, center[1] - y);
      const closeUps = this.scene.shapes.filter((shape) => shape.target);
      const [nearest] = closeUps.sort((first, second) => getDistance(first) - getDistance(second));
      if (nearest) {
        const link = createElement("a", { href: `#${nearest.target}` }, `close-up ${nearest.label}`);
        const isInside = this.canvas.getContext("2d").isPointInPath(nearest.path, x, y);
        const distance = formatNumber(Math.round(getDistance(nearest) * this.data.mpp));
        this.status.append(isInside ? "It is in " : "The nearest is ", link, isInside ? "." : `, ${distance} µm away.`);
        if (isInside) link.click();
      }
      this.redraw();
    }

    #saveFigure() {
      const parts = [this.data.subject, this.data.title, this.scene.density && `${this.#getDensityName()} per mm²`];
      const title = parts.filter(Boolean).join(": ");
      nucensus.saveImage(this.scene.drawFigure(this.getView(), title).toDataURL(), title);
    }

    getView() {
      const { x: width, y: height } = this.map.getSize();
      const { lng: left, lat: top } = this.map.containerPointToLatLng([0, 0]);
      return { left, top, width, height, scale: 2 ** this.map.getZoom() };
    }

    resetView() {
      this.map.setMinZoom(-20).fitBounds(this.bounds, { animate: false });
      this.map.setMinZoom(this.map.getZoom() - 1);
    }

    redraw() {
      this.frameRequest ??= requestAnimationFrame(() => {
        this.frameRequest = null;
        const view = this.getView();
        Object.assign(this.canvas, { width: view.width * devicePixelRatio, height: view.height * devicePixelRatio });
        const context = this.canvas.getContext("2d");
        context.scale(devicePixelRatio, devicePixelRatio);
        this.scene.draw(context, view);
        context.resetTransform();
      });
    }

    remove() {
      cancelAnimationFrame(this.frameRequest);
      this.frameRequest = Infinity; // Ignore later redraws, such as that of an image that is still loading.
      panels.delete(this);
      this.map.remove();
    }
  }

  /** Show any patch of a stack. `paths` are data files of `chunk_size` panels each, and the URL holds the index. */
  const createPatchBrowser = (element, { paths, chunk_size: chunkSize, patch_count: patchCount }) => {
    const figure = createElement("figure", { className: "panel" });
    const input = createElement("input", { type: "number", min: 0, max: patchCount - 1 });
    const clampIndex = (index) => Math.min(patchCount - 1, Math.max(0, Math.trunc(index) || 0));
    const showPatch = async (requestedIndex) => {
      const index = clampIndex(requestedIndex);
      input.value = index;
      history.replaceState(null, "", `#patch=${index}`);
      const chunk = await nucensus.loadData(paths[Math.floor(index / chunkSize)]);
      if (input.valueAsNumber !== index) return;
      const switches = [...figure.querySelectorAll("input")].map(({ checked }) => checked);
      figure.panel?.remove();
      new Panel(figure, chunk[index % chunkSize]);
      for (const [position, checkbox] of figure.querySelectorAll("input").entries()) {
        if (switches[position] === false) checkbox.click();
      }
    };
    const showLinkedPatch = () => showPatch(Number(/patch=(\d+)/.exec(location.hash)?.[1]));
    input.onchange = () => showPatch(input.valueAsNumber);
    const controls = [
      createButton("Previous", () => showPatch(input.valueAsNumber - 1)),
      createElement("label", {}, "Patch", input, `of 0 to ${patchCount - 1}`),
      createButton("Next", () => showPatch(input.valueAsNumber + 1)),
    ];
    element.append(createElement("div", { className: "toolbar" }, ...controls), figure);
    addEventListener("hashchange", showLinkedPatch);
    showLinkedPatch();
  };

  nucensus.renderFigures(".panel", (element, data) => new Panel(element, data));
  nucensus.renderFigures(".patch-browser", createPatchBrowser);
}
