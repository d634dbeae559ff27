/** The list of inputs. */

import { buildViewerUrl, fetchJson } from "./api.js";
import { renderCommands } from "./commands.js";
import { createElement, createNumberCell, createSwatch, formatCount, getElement, showError, sumValues } from "./dom.js";

const view = { showsDensities: false, sortIndex: 0, sortSign: 1 };

function describeInput({ kind, patch_count: patchCount, correction_count: correctionCount }) {
  const isStack = kind === "stack";
  const kindLabel = isStack ? `stack of ${formatCount(patchCount, "patch", "patches")}` : kind;
  if (!correctionCount) return `${kindLabel} · no corrections`;
  return `${kindLabel} · ${formatCount(correctionCount, "correction")} ${isStack ? "not included" : "included"}`;
}

/** A warning starts with a short flag and a colon. */
function createWarning(warning) {
  const [flag, ...details] = warning.split(": ");
  if (!details.length) return createElement("span", { className: "flag" }, flag);
  return createElement("details", {}, createElement("summary", { className: "flag" }, flag), details.join(": "));
}

/** Each column has a heading, a value to sort by and, unless it is a number, the content of its cell. */
function listColumns(classes) {
  const scaleCount = (count, input) => (view.showsDensities ? count / (input.tissue_mm2 || Number.NaN) : count);
  return [
    {
      heading: ["Input"],
      getValue: (input) => input.name,
      getContent: (input) => [
        createElement("a", { href: buildViewerUrl(input.name) }, input.name),
        createElement("div", { className: "note" }, describeInput(input)),
        ...input.warnings.map(createWarning),
      ],
    },
    { heading: ["Tissue (mm²)"], getValue: (input) => input.tissue_mm2 ?? Number.NaN, digitCount: 3 },
    {
      heading: [view.showsDensities ? "All per mm²" : "All nuclei"],
      getValue: (input) => scaleCount(sumValues(input.counts.map(([, count]) => count)), input),
    },
    ...classes.map(({ name, color }) => ({
      heading: [createSwatch(color), name],
      getValue: (input) => scaleCount(new Map(input.counts).get(name) ?? Number.NaN, input),
    })),
  ];
}

function compareValues(first, second) {
  if (typeof first === "string") return first.localeCompare(second, undefined, { numeric: true });
  return (Number.isNaN(first) ? -1 : first) - (Number.isNaN(second) ? -1 : second);
}

function createHeading(column, index, catalog) {
  const button = createElement("button", { type: "button", id: `sort-${index}` }, ...column.heading);
  button.addEventListener("click", () => {
    view.sortSign = view.sortIndex === index ? -view.sortSign : 1;
    view.sortIndex = index;
    renderTable(catalog);
    getElement(button.id).focus();
  });
  const order = view.sortSign > 0 ? "ascending" : "descending";
  const properties = {
    className: column.getContent ? "" : "number",
    ariaSort: view.sortIndex === index ? order : null,
  };
  return createElement("th", properties, button);
}

function renderTable(catalog) {
  const columns = listColumns(catalog.classes);
  const { getValue } = columns[view.sortIndex];
  const filter = getElement("filter").value.toLowerCase();
  const inputs = catalog.inputs
    .filter((input) => input.name.toLowerCase().includes(filter))
    .sort((first, second) => view.sortSign * compareValues(getValue(first), getValue(second)));
  const createCell = (column, input) =>
    column.getContent
      ? createElement("td", {}, ...column.getContent(input))
      : createNumberCell(column.getValue(input), column.digitCount);
  const table = getElement("inputs");
  const headings = columns.map((column, index) => createHeading(column, index, catalog));
  table.tHead.replaceChildren(createElement("tr", {}, ...headings));
  table.tBodies[0].replaceChildren(
    ...inputs.map((input) => createElement("tr", {}, ...columns.map((column) => createCell(column, input)))),
  );
  getElement("show-counts").ariaPressed = String(!view.showsDensities);
  getElement("show-densities").ariaPressed = String(view.showsDensities);
}

function renderPage(catalog) {
  const failureNote = catalog.failures.length ? `, and ${catalog.failures.length} failed` : "";
  getElement("directory").textContent = catalog.directory;
  getElement("summary").textContent = formatCount(catalog.inputs.length, "input") + failureNote;
  getElement("results").hidden = getElement("training").hidden = !catalog.inputs.length;
  getElement("failures").hidden = !catalog.failures.length;
  getElement("failure-list").replaceChildren(
    ...catalog.failures.map(({ name, error }) =>
      createElement("p", { className: "error" }, createElement("b", {}, name), `: ${error}`),
    ),
  );
  getElement("filter").addEventListener("input", () => renderTable(catalog));
  for (const id of ["show-counts", "show-densities"]) {
    getElement(id).addEventListener("click", () => {
      view.showsDensities = id === "show-densities";
      renderTable(catalog);
    });
  }
  renderTable(catalog);
  renderCommands(catalog.commands);
}

// A page from the back-forward cache would show the counts from before the latest corrections.
addEventListener("pageshow", (event) => event.persisted && location.reload());
fetchJson("inputs").then(renderPage, (error) => showError(error.message));
