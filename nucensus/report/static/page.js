// The helpers of every page. These are classic scripts, since browsers refuse modules from file: URLs.

const nucensus = {};

nucensus.createElement = (tag, properties = {}, ...children) => {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
};

nucensus.createButton = (label, onclick) => nucensus.createElement("button", { type: "button", onclick }, label);

/** Return a checked checkbox with a label and, if `color` is given, a swatch. */
nucensus.createCheckbox = (label, color, onChange) => {
  const input = nucensus.createElement("input", { type: "checkbox", checked: true });
  input.onchange = () => onChange(input.checked);
  const swatches = color
    ? [nucensus.createElement("span", { className: "swatch", style: `background: ${color}` })]
    : [];
  return nucensus.createElement("label", {}, input, ...swatches, label);
};

nucensus.createSelect = (label, options, onChange) => {
  const select = nucensus.createElement("select", {}, ...options.map((text, index) => new Option(text, index)));
  select.onchange = () => onChange(select.selectedIndex);
  return nucensus.createElement("label", {}, label, select);
};

nucensus.formatNumber = (value) => value.toLocaleString("en-US");

nucensus.saveImage = (url, title) => {
  const download = `${title.replace(/[^\p{L}\p{N}.-]+/gu, "_").slice(0, 100)}.png`;
  nucensus.createElement("a", { href: url, download }).click();
};

/** Load a data file, which calls `receiveData`. A script element can read a file: URL, and `fetch` cannot. */
{
  const requests = new Map();
  const resolvers = new Map();
  nucensus.loadData = (path) => {
    if (!requests.has(path)) {
      const request = new Promise((resolve) => {
        resolvers.set(path, resolve);
        document.head.append(nucensus.createElement("script", { src: path, onerror: () => resolve(null) }));
      });
      requests.set(path, request);
    }
    return requests.get(path);
  };
  nucensus.receiveData = (path, data) => resolvers.get(path)?.(data);
}

/** Call `render(element, data)` for each match of `selector`, one per task, so that long pages respond at once. */
nucensus.renderFigures = (selector, render) => {
  for (const element of document.querySelectorAll(selector)) {
    setTimeout(() => render(element, JSON.parse(element.querySelector("script").textContent)));
  }
};

for (const button of document.querySelectorAll("thead th button")) {
  button.onclick = () => {
    const heading = button.parentElement;
    const body = heading.closest("table").tBodies[0];
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compareRows = (firstRow, secondRow) => {
      const [first, second] = [firstRow, secondRow].map((row) => row.cells[heading.cellIndex]);
      if (!("value" in first.dataset)) {
        return sign * first.textContent.localeCompare(second.textContent, undefined, { numeric: true });
      }
      // Empty cells come last in either direction.
      return !first.dataset.value - !second.dataset.value || sign * (first.dataset.value - second.dataset.value);
    };
    body.append(...[...body.rows].sort(compareRows));
  };
}
