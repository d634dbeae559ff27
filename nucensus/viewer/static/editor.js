/** Selecting, correcting, reviewing and undoing. Actions run one at a time, in the order of the user's input. */

import { fetchJson, postJson } from "./api.js";
import { formatNuclei, getElement, showError } from "./dom.js";
import { toLatLng } from "./slide-map.js";
import { state, updateState } from "./state.js";

const REVIEW_SCREEN_MPP = 0.125;
const TOAST_DURATION_MS = 3500;
const UNDONE_ACTIONS = {
  classify: "the change of class",
  confirm: "the confirmation",
  delete: "the deletion",
  add: "the addition",
};

let toastTimer;

function showToast(message) {
  clearTimeout(toastTimer);
  getElement("toast").textContent = message;
  toastTimer = setTimeout(() => getElement("toast").replaceChildren(), TOAST_DURATION_MS);
}

const fetchNucleus = ([x, y]) => fetchJson("nucleus", { x, y });
const selectNucleus = (nucleus) => updateState({ selection: nucleus && { kind: "nucleus", nucleus } });

export class Editor {
  #queue = Promise.resolve();
  /** This tab's edits, oldest first, each with the nucleus position that it was made at, if any. */
  #ownEdits = [];

  constructor(slideMap, nucleiLayer) {
    this.slideMap = slideMap;
    this.nucleiLayer = nucleiLayer;
  }

  /** Run `action` after the earlier ones, so that a quick key press applies to the selection before it. */
  enqueue(action, failurePrefix = "") {
    const pending = this.#queue.then(action).catch((error) => showError(failurePrefix + error.message));
    this.#queue = pending;
    getElement("workspace").ariaBusy = "true";
    pending.then(() => {
      if (pending === this.#queue) getElement("workspace").ariaBusy = "false";
    });
    return pending;
  }

  setTool(tool) {
    this.enqueue(() => updateState({ tool, selection: null, reviewIndex: null }));
  }

  /** Apply the current tool at `position`, as a click or Enter does. */
  applyTool(position) {
    this.enqueue(async () => {
      updateState({ reviewIndex: null });
      if (state.tool === "area") return this.#selectArea([...(state.selection?.polygon ?? []), position]);
      if (this.nucleiLayer.showsDensityOnly) {
        return this.slideMap.map.setView(toLatLng(position), this.slideMap.getZoomForMpp(0.5));
      }
      if (state.tool === "missed") return updateState({ selection: { kind: "missed", position } });
      await this.nucleiLayer.waitForTiles();
      const hit = this.nucleiLayer.findNucleus(position);
      selectNucleus(hit && (await fetchNucleus(hit.position)));
    });
  }

  selectArea(polygon) {
    this.enqueue(() => this.#selectArea(polygon));
  }

  async #selectArea(polygon) {
    const counts = polygon.length < 3 ? [] : await postJson("selection", { polygon, hidden: state.hiddenClasses });
    updateState({ selection: { kind: "area", polygon, counts } });
  }

  /** Fetch the selection again, after a change of the corrections or of the hidden classes. */
  async refreshSelection() {
    const { selection } = state;
    if (selection?.kind === "area") await this.#selectArea(selection.polygon);
    if (selection?.kind === "nucleus") selectNucleus(await fetchNucleus([selection.nucleus.x, selection.nucleus.y]));
  }

  /** Go `step` nuclei on in the order of ascending confidence. The first call starts at the lowest. */
  review(step) {
    this.enqueue(() => this.#showReviewed(state.reviewIndex === null ? 0 : Math.max(0, state.reviewIndex + step)));
  }

  async #showReviewed(reviewIndex) {
    const nucleus = await fetchJson("least-confident", { hidden: state.hiddenClasses, skip: reviewIndex });
    updateState({ tool: "select", reviewIndex: nucleus ? reviewIndex : null });
    selectNucleus(nucleus);
    if (nucleus) this.#centerOn([nucleus.x, nucleus.y]);
    else showToast(state.result.kind === "stack" ? "A stack stores no confidence." : "No nucleus is left to review.");
  }

  #centerOn(position) {
    const { map } = this.slideMap;
    const isCloseEnough = this.slideMap.getScreenMpp() <= 2.2 * REVIEW_SCREEN_MPP;
    const zoom = isCloseEnough ? map.getZoom() : this.slideMap.getZoomForMpp(REVIEW_SCREEN_MPP);
    map.setView(toLatLng(position), zoom, { animate: false });
  }

  async #saveEdit(request) {
    const { id, nucleus_count: count, corrections } = await postJson("edits", request);
    this.#ownEdits.push({ id, position: request.position });
    showError("");
    updateState({ corrections });
    return count;
  }

  /** Apply `action` ("classify", "confirm" or "delete") to the selection. */
  correct(action, classIndex) {
    this.enqueue(async () => {
      const { selection } = state;
      const className = state.corrections.classes[classIndex]?.name;
      if (action === "classify" && className === undefined) return;
      if (!selection || selection.polygon?.length < 3) return showToast("Select a nucleus or draw an area first.");
      if (selection.kind === "missed" && action !== "classify") return showToast("Choose the missed nucleus's class.");
      const position = selection.nucleus ? [selection.nucleus.x, selection.nucleus.y] : selection.position;
      const count = await this.#saveEdit({
        action: selection.kind === "missed" ? "add" : action,
        class_name: className,
        position,
        polygon: selection.polygon,
        hidden: state.hiddenClasses,
      });
      const outcome = { classify: `marked as ${className}`, confirm: "confirmed", delete: "deleted" }[action];
      showToast(`Saved: ${formatNuclei(count)} ${outcome}.`);
      if (state.reviewIndex !== null) await this.#showReviewed(state.reviewIndex);
      else selectNucleus(position ? await fetchNucleus(position) : null);
    }, "Not saved: ");
  }

  addClass(name) {
    return this.enqueue(async () => {
      await this.#saveEdit({ action: "add_class", class_name: name });
      getElement("class-form").reset();
      this.slideMap.map.getContainer().focus({ preventScroll: true });
      showToast(`Saved: the class ${state.corrections.classes.at(-1).name}.`);
    }, "Not saved: ");
  }

  /** Undo this tab's latest edit or, once it has none, the latest one in the file. */
  undo() {
    this.enqueue(async () => {
      const editIds = state.corrections.edit_ids;
      const edit = this.#ownEdits.findLast(({ id }) => editIds.includes(id)) ?? { id: editIds.at(-1) };
      if (!edit.id) return showToast("There is nothing to undo.");
      const undone = await fetchJson("edits", { edit_id: edit.id }, { method: "DELETE" });
      showError("");
      updateState({ selection: null, corrections: undone.corrections });
      const subject = UNDONE_ACTIONS[undone.action];
      showToast(subject ? `Undid ${subject} of ${formatNuclei(undone.nucleus_count)}.` : "Undid the new class.");
      if (!edit.position) return;
      selectNucleus(await fetchNucleus(edit.position));
      if (!this.slideMap.map.getBounds().contains(toLatLng(edit.position))) this.#centerOn(edit.position);
    }, "Not undone: ");
  }
}
