/** The table of counts and densities, whose checkboxes hide classes. */

import {
  createElement,
  createNumberCell,
  createSwatch,
  formatCount,
  formatNumber,
  getElement,
  sumValues,
} from "./dom.js";
import { state, subscribe, toggleClass } from "./state.js";

const createCountCells = (count) => [
  createNumberCell(count),
  createNumberCell(count / (state.result.tissue_mm2 || Number.NaN)),
];

function createClassRow({ name, color, count }, index) {
  const checked = !state.hiddenClasses.includes(index);
  const checkbox = createElement("input", { type: "checkbox", id: `show-class-${index}`, checked });
  checkbox.addEventListener("change", () => toggleClass(index));
  const nameLabel = createElement("span", { className: "class-name" }, name);
  const label = createElement("label", {}, checkbox, createSwatch(color), nameLabel);
  return createElement("tr", {}, createElement("td", {}, label), ...createCountCells(count));
}

function describeCountBasis({ state_counts: stateCounts, inactive_count: inactiveCount }) {
  const total = sumValues(Object.values(stateCounts));
  const parts = Object.entries(stateCounts)
    .filter(([, count]) => count)
    .map(([name, count]) => `${formatNumber(count)} ${name}`);
  const sentences = [
    total
      ? `These numbers include ${formatCount(total, "correction")}: ${parts.join(", ")}.`
      : "These are the model's numbers, with no corrections.",
  ];
  if (state.result.kind === "stack") sentences.push("They count the whole patch, and not only its center.");
  if (inactiveCount) sentences.push(`Not applied: ${formatCount(inactiveCount, "edit")} of a different input file.`);
  return sentences.join(" ");
}

/** Offer the classes that were added to other inputs, so that they keep one spelling. */
function renderOtherClasses(editor) {
  const ownNames = state.corrections.classes.map(({ name }) => name.toLowerCase());
  const names = state.result.other_class_names.filter((name) => !ownNames.includes(name.toLowerCase()));
  const createButton = (name) =>
    createElement(
      "button",
      { type: "button", title: "Add this class of another input", onclick: () => editor.addClass(name) },
      `+ ${name}`,
    );
  getElement("other-classes").replaceChildren(...names.map(createButton));
}

export function bindClassTable(editor) {
  const table = getElement("class-table");
  subscribe(["corrections", "hiddenClasses"], () => {
    const { classes } = state.corrections;
    const focusedId = table.contains(document.activeElement) && document.activeElement.id;
    const totalCells = createCountCells(sumValues(classes.map(({ count }) => count)));
    table.tBodies[0].replaceChildren(...classes.map(createClassRow));
    table.tFoot.replaceChildren(createElement("tr", {}, createElement("th", {}, "All"), ...totalCells));
    getElement("count-basis").textContent = describeCountBasis(state.corrections);
    if (focusedId) getElement(focusedId)?.focus();
  });
  subscribe(["corrections"], () => renderOtherClasses(editor));
  getElement("class-form").addEventListener("submit", (event) => {
    event.preventDefault();
    editor.addClass(getElement("class-name").value);
  });
}
