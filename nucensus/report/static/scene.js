// The drawing of an image with its nuclei on a canvas, for the screen and for saved figures. panels.py has the format.

{
  const CASING = "rgba(20, 10, 30, 0.75)";
  const FONT = "13px system-ui, sans-serif";
  const MIN_OUTLINE_PIXELS_PER_UM = 0.7;
  const DENSITY_COLORS = ["#440154", "#3b528b", "#21918c", "#5ec962", "#fde725"];

  /** Return the outline of delta-encoded corners, with each corner cut by up to `maxCut` to smooth the pixel steps. */
  const buildOutline = (deltas, unit, maxCut) => {
    const corners = [];
    for (let index = 0, x = 0, y = 0; index < deltas.length; index += 2) {
      x += deltas[index] * unit;
      y += deltas[index + 1] * unit;
      corners.push([x, y]);
    }
    const path = new Path2D();
    for (const [index, [x, y]] of corners.entries()) {
      const [nextX, nextY] = corners[(index + 1) % corners.length];
      const cut = Math.min(0.5, maxCut / (Math.hypot(nextX - x, nextY - y) || 1));
      path.lineTo(x + (nextX - x) * cut, y + (nextY - y) * cut);
      path.lineTo(nextX - (nextX - x) * cut, nextY - (nextY - y) * cut);
    }
    path.closePath();
    const [xs, ys] = [0, 1].map((axis) => corners.map((corner) => corner[axis]));
    const [left, right, top, bottom] = [Math.min(...xs), Math.max(...xs), Math.min(...ys), Math.max(...ys)];
    return { path, x: (left + right) / 2, y: (top + bottom) / 2, radius: Math.hypot(right - left, bottom - top) / 2 };
  };

  const buildShapePath = ({ rings = [], circle }) => {
    const path = new Path2D();
    if (circle) path.arc(...circle, 0, 2 * Math.PI);
    for (const ring of rings) {
      path.moveTo(...ring[0]);
      for (const point of ring) path.lineTo(...point);
      path.closePath();
    }
    return path;
  };

  /** The dark casing separates a line from the tissue. It vanishes on the thinnest lines, whose color it would dull. */
  const strokeWithCasing = (context, path, color, width, scale) => {
    for (const [style, lineWidth] of [
      [CASING, width + Math.min(1.5, 3 * (width - 1.4))],
      [color, width],
    ]) {
      Object.assign(context, { strokeStyle: style, lineWidth: lineWidth / scale });
      context.stroke(path);
    }
  };

  const drawLabel = (context, text, x, y) => {
    context.fillStyle = CASING;
    context.fillRect(x, y - 18, context.measureText(text).width + 8, 18);
    context.fillStyle = "#fff";
    context.fillText(text, x + 4, y - 5);
  };

  const getDensityColor = (fraction) => {
    const position = fraction * (DENSITY_COLORS.length - 1);
    const index = Math.min(Math.floor(position), DENSITY_COLORS.length - 2);
    const percent = Math.round(100 * (position - index));
    return `color-mix(in srgb, ${DENSITY_COLORS[index + 1]} ${percent}%, ${DENSITY_COLORS[index]})`;
  };

  nucensus.Scene = class {
    image = null;
    hiddenClassIds = new Set();
    showsOutlines = true;
    showsMistakesOnly = false;
    hiddenShapeKinds = new Set();
    density = null;
    selectedPoint = null;

    constructor(data) {
      this.data = data;
      const { outlines, unit, class_ids: classIds, descriptions, styles } = data.nuclei;
      this.nuclei = outlines.map((deltas, index) => ({
        ...buildOutline(deltas, unit, 0.25 / data.mpp),
        classId: classIds[index],
        description: descriptions[index],
        style: styles?.[index],
      }));
      this.shapes = data.shapes.map((shape) => ({ ...shape, path: buildShapePath(shape) }));
    }

    getClass(classId) {
      return this.data.classes[classId - 1] ?? { name: "no class", color: "#b0b0b0" };
    }

    /** Show the density map of a class id, of all classes for 0, or none for null. */
    selectDensity(classId) {
      const values = classId === null ? null : this.data.densities[classId];
      this.density = values && { classId, values, max: Math.max(...values.map((row) => Math.max(...row))) };
      if (!this.density) return;
      const canvas = nucensus.createElement("canvas", { width: values[0].length, height: values.length });
      const context = canvas.getContext("2d");
      for (const [row, rowValues] of values.entries()) {
        for (const [column, value] of rowValues.entries()) {
          if (!value) continue;
          context.fillStyle = getDensityColor(value / this.density.max);
          context.fillRect(column, row, 1, 1);
        }
      }
      this.density.canvas = canvas;
    }

    getDensityAt(x, y) {
      const [left, top, width, height] = this.data.box;
      const row = this.density?.values[Math.floor(((y - top) / height) * this.density.values.length)];
      return row?.[Math.floor(((x - left) / width) * row.length)];
    }

    listVisibleNuclei() {
      if (!this.showsOutlines) return [];
      const isShown = ({ classId, style }) =>
        !this.hiddenClassIds.has(classId) && (!this.showsMistakesOnly || style === "mistake");
      return this.nuclei.filter(isShown);
    }

    listVisibleShapes() {
      const densityClassId = this.density?.classId;
      const isClassShown = (classId) =>
        !this.hiddenClassIds.has(classId) && (!densityClassId || classId === densityClassId);
      const shapes = this.shapes.filter(({ kind }) => !this.hiddenShapeKinds.has(kind));
      return shapes.filter(({ class_id: classId }) => !classId || isClassShown(classId));
    }

    /** Return the nucleus at (x, y) or, failing that, the nearest one whose center is within `tolerance`. */
    findNucleus(context, x, y, tolerance) {
      const getDistance = (nucleus) => Math.hypot(nucleus.x - x, nucleus.y - y);
      const candidates = this.listVisibleNuclei().filter(
        (nucleus) => getDistance(nucleus) <= nucleus.radius + tolerance,
      );
      candidates.sort((first, second) => getDistance(first) - getDistance(second));
      const containing = candidates.find(({ path }) => context.isPointInPath(path, x, y));
      return containing ?? candidates.find((nucleus) => getDistance(nucleus) <= tolerance);
    }

    /** Draw a view of `width` x `height` CSS pixels, whose corner is at image position (`left`, `top`). */
    draw(context, view) {
      const { left, top, scale, width, height } = view;
      context.save();
      Object.assign(context, { fillStyle: "#f5f3f8", font: FONT, lineJoin: "round" });
      context.fillRect(0, 0, width, height);
      context.save();
      context.transform(scale, 0, 0, scale, -left * scale, -top * scale);
      this.#drawRaster(context);
      this.#drawNuclei(context, view);
      const shapes = this.listVisibleShapes();
      for (const { path, kind, class_id: classId } of shapes) {
        context.setLineDash(kind === "close-up" ? [] : [7 / scale, 5 / scale]);
        strokeWithCasing(context, path, classId ? this.getClass(classId).color : "#fff", 2, scale);
      }
      context.setLineDash([]);
      if (this.selectedPoint) {
        strokeWithCasing(context, buildShapePath({ circle: [...this.selectedPoint, 6 / scale] }), "#fff", 2, scale);
      }
      context.restore();
      for (const { label, anchor } of shapes.filter((shape) => shape.label)) {
        drawLabel(context, label, (anchor[0] - left) * scale, (anchor[1] - top) * scale + 18);
      }
      this.#drawScaleBar(context, view);
      if (this.density?.max) this.#drawColorBar(context, view);
      context.restore();
    }

    #drawRaster(context) {
      context.fillStyle = "#d8d4dc";
      context.fillRect(...this.data.box);
      if (this.image) context.drawImage(this.image, ...this.data.box);
      if (!this.density) return;
      context.save();
      Object.assign(context, { globalAlpha: 0.75, imageSmoothingEnabled: false });
      context.drawImage(this.density.canvas, ...this.data.box);
      context.restore();
    }

    #drawNuclei(context, { left, top, scale, width, height }) {
      const pixelsPerUm = scale / this.data.mpp;
      const lineWidth = Math.min(2, Math.max(1.4, pixelsPerUm / 1.7));
      for (const { path, x, y, radius, classId, style } of this.listVisibleNuclei()) {
        if (x + radius < left || y + radius < top) continue;
        if (x - radius > left + width / scale || y - radius > top + height / scale) continue;
        const { color } = this.getClass(classId);
        context.fillStyle = color;
        if (pixelsPerUm < MIN_OUTLINE_PIXELS_PER_UM) {
          context.fillRect(x - 1 / scale, y - 1 / scale, 2 / scale, 2 / scale);
          continue;
        }
        context.setLineDash(style === "uncounted" ? [3 / scale, 4 / scale] : []);
        strokeWithCasing(context, path, color, lineWidth, scale);
        if (style !== "mistake") continue;
        context.globalAlpha = 0.45;
        context.fill(path);
        context.globalAlpha = 1;
        const arm = Math.min(4 / scale, radius / 2);
        const cross = new Path2D(`M${x - arm} ${y - arm}l${2 * arm} ${2 * arm}m0 ${-2 * arm}l${-2 * arm} ${2 * arm}`);
        for (const [strokeStyle, crossWidth] of [
          ["#fff", 3.5],
          ["#000", 1.5],
        ]) {
          Object.assign(context, { strokeStyle, lineWidth: crossWidth / scale });
          context.stroke(cross);
        }
      }
    }

    #drawScaleBar(context, { scale, width, height }) {
      const maxLengthUm = ((width / 4) * this.data.mpp) / scale;
      const power = 10 ** Math.floor(Math.log10(maxLengthUm));
      const lengthUm = power * [5, 2, 1].find((factor) => factor * power <= maxLengthUm * 1.0001);
      const length = (lengthUm / this.data.mpp) * scale;
      drawLabel(context, lengthUm < 1000 ? `${lengthUm} µm` : `${lengthUm / 1000} mm`, 8, height - 16);
      context.fillStyle = CASING;
      context.fillRect(8, height - 16, length + 4, 8);
      context.fillStyle = "#fff";
      context.fillRect(10, height - 14, length, 4);
    }

    #drawColorBar(context, { width, height }) {
      const text = `0 to ${nucensus.formatNumber(this.density.max)} per mm²`;
      const barWidth = context.measureText(text).width + 8;
      const left = width - barWidth - 8;
      const gradient = context.createLinearGradient(left, 0, left + barWidth, 0);
      for (const [index, color] of DENSITY_COLORS.entries()) {
        gradient.addColorStop(index / (DENSITY_COLORS.length - 1), color);
      }
      drawLabel(context, text, left, height - 18);
      context.fillStyle = gradient;
      context.fillRect(left, height - 18, barWidth, 10);
    }

    /** Return a canvas with `view` between its title and a legend, at twice the resolution. */
    drawFigure(view, title) {
      const margin = 10;
      const width = Math.max(view.width, 420);
      const entries = this.nuclei.length && this.showsOutlines ? this.data.classes : [];
      const shown = entries.filter((_, index) => !this.hiddenClassIds.has(index + 1));
      const columnCount = Math.floor(width / 210);
      const height = 32 + view.height + Math.ceil(shown.length / columnCount) * 22 + margin;
      const canvas = nucensus.createElement("canvas", { width: 2 * width, height: 2 * height });
      const context = canvas.getContext("2d");
      context.scale(2, 2);
      context.fillStyle = "#fff";
      context.fillRect(0, 0, width, height);
      Object.assign(context, { fillStyle: "#1d1b22", font: `bold ${FONT}` });
      context.fillText(title, margin, 21, width - 2 * margin);
      context.font = FONT;
      for (const [index, { name, color }] of shown.entries()) {
        const x = margin + (index % columnCount) * 210;
        const y = 32 + view.height + margin + Math.floor(index / columnCount) * 22;
        context.fillStyle = color;
        context.fillRect(x, y, 12, 12);
        context.strokeRect(x, y, 12, 12);
        context.fillStyle = "#1d1b22";
        context.fillText(name, x + 18, y + 11, 185);
      }
      context.translate((width - view.width) / 2, 32);
      context.rect(0, 0, view.width, view.height);
      context.clip();
      this.draw(context, view);
      return canvas;
    }
  };
}
