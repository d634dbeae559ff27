/** The viewer page: opens the input, connects the modules, and polls for changes on disk. */

import { ConnectionError, fetchJson, pageInput } from "./api.js";
import { bindClassTable } from "./class-table.js";
import { renderCommands } from "./commands.js";
import { formatNumber, getElement, showError } from "./dom.js";
import { Editor } from "./editor.js";
import { bindKeyboard } from "./keyboard.js";
import { NucleiLayer } from "./nuclei-layer.js";
import { addOverlayLayers } from "./overlay-layers.js";
import { renderHeader } from "./page-header.js";
import { bindPointer } from "./pointer.js";
import { bindSelectionPanel } from "./selection-panel.js";
import { SlideMap } from "./slide-map.js";
import { state, subscribe, updateState } from "./state.js";

const POLL_INTERVAL_MS = 2000;

/** Wait until the server has opened the input. Each request blocks briefly, and then reports the progress. */
async function openResult() {
  while (true) {
    const response = await fetchJson("result");
    if (response.result) return response;
    if (response.index_progress !== null) {
      getElement("index-progress").value = response.index_progress;
      const percent = formatNumber(100 * response.index_progress);
      getElement("loading-text").textContent = `Indexing the nuclei, which is needed only once: ${percent}%`;
    }
  }
}

function bindToolbar(slideMap, editor) {
  const container = slideMap.map.getContainer();
  const bindButton = (button, action) =>
    button.addEventListener("click", () => {
      action();
      if (button.dataset.tool) container.focus({ preventScroll: true });
    });
  for (const button of document.querySelectorAll("button[data-tool]")) {
    bindButton(button, () => editor.setTool(button.dataset.tool));
    subscribe(["tool"], () => {
      button.ariaPressed = String(state.tool === button.dataset.tool);
    });
  }
  bindButton(getElement("review"), () => editor.review(1));
  bindButton(getElement("undo"), () => editor.undo());
  bindButton(getElement("zoom-in"), () => slideMap.zoomBy(1));
  bindButton(getElement("zoom-out"), () => slideMap.zoomBy(-1));
  bindButton(getElement("zoom-fit"), () => slideMap.fitInput());
  subscribe(["corrections", "reviewIndex"], () => {
    getElement("undo").disabled = !state.corrections.edit_ids.length;
    getElement("review").ariaPressed = String(state.reviewIndex !== null);
  });
  for (const [id, key] of Object.entries({ "show-nuclei": "showsNuclei", "show-density": "showsDensity" })) {
    const checkbox = getElement(id);
    checkbox.addEventListener("change", () => updateState({ [key]: checkbox.checked }));
    subscribe([key], () => {
      checkbox.checked = state[key];
    });
  }
}

/** Follow another tab's corrections, a new prediction and a restart of the server. */
async function pollRevisions(slideMap, editor) {
  let failure = null;
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    if (document.hidden) continue;
    try {
      const revisions = await fetchJson("revisions");
      if (revisions.result !== state.result.result_revision || revisions.input_problem !== state.result.input_problem) {
        return location.reload();
      }
      if (failure && getElement("page-error").textContent === failure.message) showError("");
      if (failure instanceof ConnectionError) slideMap.imageLayer.redraw();
      if (failure || revisions.corrections !== state.corrections.revision) {
        await editor.enqueue(async () => {
          updateState({ corrections: await fetchJson("corrections") });
          await editor.refreshSelection();
        });
      }
      failure = null;
    } catch (error) {
      // The message that a correction was not saved stays until the next one is.
      if (getElement("page-error").hidden) showError(error.message);
      failure = error;
    }
  }
}

async function startViewer() {
  getElement("name").textContent = pageInput.name;
  try {
    updateState(await openResult());
  } finally {
    getElement("loading").hidden = true;
  }
  renderHeader(state.result);
  getElement("workspace").hidden = false;
  const slideMap = new SlideMap(state.result);
  const nucleiLayer = new NucleiLayer(slideMap);
  const editor = new Editor(slideMap, nucleiLayer);
  bindToolbar(slideMap, editor);
  bindPointer(slideMap, nucleiLayer, editor);
  bindKeyboard(slideMap, editor);
  bindSelectionPanel(editor);
  bindClassTable(editor);
  subscribe(["corrections"], () => renderCommands(state.corrections.commands));
  subscribe(["hiddenClasses"], () => editor.enqueue(() => editor.refreshSelection()));
  slideMap.map.getContainer().focus({ preventScroll: true });
  pollRevisions(slideMap, editor);
  await addOverlayLayers(slideMap);
}

startViewer().catch((error) => showError(error.message));
