/** The part of the side panel that describes the selection and corrects it. */

import { createElement, createSwatch, formatNuclei, formatNumber, getElement, sumValues } from "./dom.js";
import { state, subscribe } from "./state.js";

const EMPTY_SELECTIONS = {
  select: ["Select a nucleus", "Click one, or use Review to see the least confident first."],
  area: ["Draw an area", "Drag around the nuclei, or click the corners. Hidden classes are left unchanged."],
  missed: ["Mark a missed nucleus", "Click its center, then choose its class."],
};

function describeNucleus({ id, class_index: classIndex, state: nucleusState, predicted_class: predicted, features }) {
  const name = state.corrections.classes[classIndex]?.name;
  const sizes = [];
  if (features.area_um2) sizes.push(`Area ${formatNumber(features.area_um2, 1)} µm²`);
  if (features.major_axis_um) {
    sizes.push(`${formatNumber(features.major_axis_um, 1)} × ${formatNumber(features.minor_axis_um, 1)} µm`);
  }
  const confidence = Number.isFinite(features.confidence) ? `, confidence ${formatNumber(features.confidence, 2)}` : "";
  const origin = id === undefined ? "The model did not find it." : `Model: ${predicted}${confidence}`;
  const status = state.reviewIndex === null ? "" : " · in review";
  return [
    nucleusState === "predicted" ? `${name}${status}` : `${name} · ${nucleusState}`,
    `${origin}\n${[...sizes, ...(id === undefined ? [] : [`id ${id}`])].join(" · ")}`,
  ];
}

/** Return the heading and the details for the selection. */
function describeSelection({ selection, tool }) {
  if (!selection || selection.polygon?.length < 3) return EMPTY_SELECTIONS[tool];
  if (selection.kind === "nucleus") return describeNucleus(selection.nucleus);
  if (selection.kind === "missed") return ["Missed nucleus", "Choose its class to add it."];
  return [
    `${formatNuclei(sumValues(selection.counts))} in the area`,
    "Choose a class for all, or confirm or delete them.",
  ];
}

/** Return a class's share of the selection and its label: a probability for a nucleus, and a count for an area. */
function describeShare(selection, name, index) {
  if (selection?.counts?.length) {
    const count = selection.counts[index] ?? 0;
    return [count / (sumValues(selection.counts) || 1), formatNumber(count)];
  }
  const probability = selection?.nucleus?.features[`probability_${name}`];
  return Number.isFinite(probability) ? [probability, `${formatNumber(100 * probability)}%`] : [0, ""];
}

function createClassButton({ name, color }, index, editor) {
  const button = createElement(
    "button",
    { type: "button", id: `assign-${index}` },
    index < 10 ? createElement("kbd", {}, String((index + 1) % 10)) : "",
    createSwatch(color),
    createElement("span", { className: "class-name" }, name),
    createElement("span", { className: "number" }),
  );
  button.addEventListener("click", () => editor.correct("classify", index));
  return button;
}

export function bindSelectionPanel(editor) {
  const list = getElement("class-buttons");
  let listedNames;
  subscribe(["selection", "corrections", "tool", "reviewIndex"], () => {
    const { selection, corrections } = state;
    // The buttons are reused while the classes stay the same, so that they keep the keyboard focus.
    const names = JSON.stringify(corrections.classes.map(({ name }) => name));
    if (names !== listedNames) {
      list.replaceChildren(...corrections.classes.map((entry, index) => createClassButton(entry, index, editor)));
      listedNames = names;
    }
    [getElement("selection-title").textContent, getElement("selection-details").textContent] = describeSelection(state);
    const isEmpty = !selection || (selection.kind === "area" && !sumValues(selection.counts));
    for (const [index, button] of [...list.children].entries()) {
      const [share, label] = describeShare(selection, corrections.classes[index].name, index);
      button.style.setProperty("--share", `${100 * share}%`);
      button.lastElementChild.textContent = label;
      button.ariaCurrent = String(selection?.nucleus?.class_index === index);
      button.disabled = isEmpty;
    }
    getElement("confirm").disabled = getElement("delete").disabled = isEmpty || selection.kind === "missed";
  });
  getElement("confirm").addEventListener("click", () => editor.correct("confirm"));
  getElement("delete").addEventListener("click", () => editor.correct("delete"));
}
