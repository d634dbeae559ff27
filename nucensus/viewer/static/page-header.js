/** The viewer's title, navigation, warnings and the form for a moved input. */

import { buildViewerUrl, pageInput, postJson } from "./api.js";
import { createElement, formatNumber, getElement } from "./dom.js";

function setLink(id, url) {
  if (url) Object.assign(getElement(id), { href: url, hidden: false });
}

function bindPatchNavigation({ name, patch_count: patchCount }) {
  const { patch } = pageInput;
  setLink("previous-link", patch > 0 && buildViewerUrl(name, patch - 1));
  setLink("next-link", patch + 1 < patchCount && buildViewerUrl(name, patch + 1));
  const field = Object.assign(getElement("patch-index"), { value: patch, max: patchCount - 1 });
  field.after(` of 0–${formatNumber(patchCount - 1)}`);
  Object.assign(getElement("patch-form"), { hidden: false }).addEventListener("submit", (event) => {
    event.preventDefault();
    location.assign(buildViewerUrl(name, field.valueAsNumber));
  });
}

function bindRelocationForm(result) {
  const status = getElement("relocation-status");
  getElement("input-problem").textContent = result.input_problem;
  getElement("input-path").placeholder = result.input_path;
  Object.assign(getElement("relocation"), { hidden: false }).addEventListener("submit", async (event) => {
    event.preventDefault();
    status.textContent = "Comparing the file with the one that was predicted…";
    try {
      await postJson("input-path", { path: getElement("input-path").value });
      location.reload();
    } catch (error) {
      status.textContent = error.message;
    }
  });
}

export function renderHeader(result) {
  document.title = `${result.name} · Nucensus`;
  Object.assign(getElement("name"), { textContent: result.name, title: result.input_path });
  const pixelSizes = new Set(result.mpp_xy.map((mpp) => Number(mpp.toPrecision(3))));
  getElement("properties").textContent = [
    `${formatNumber(result.width)} × ${formatNumber(result.height)} px`,
    `${[...pixelSizes].join(" × ")} µm/px${result.mpp_source === "assumed" ? " (assumed)" : ""}`,
    ...(result.tissue_mm2 === null ? [] : [`${formatNumber(result.tissue_mm2, 3)} mm² of tissue`]),
    `model ${result.model}`,
  ].join(" · ");
  if (result.kind === "stack") {
    bindPatchNavigation(result);
  } else {
    setLink("previous-link", result.previous_name && buildViewerUrl(result.previous_name));
    setLink("next-link", result.next_name && buildViewerUrl(result.next_name));
  }
  getElement("warnings").append(...result.warnings.map((text) => createElement("p", { className: "warning" }, text)));
  if (result.input_problem) bindRelocationForm(result);
}
