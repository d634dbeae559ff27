/** The keyboard shortcuts, and the dialog that lists them. */

import { createElement, getElement } from "./dom.js";
import { toPosition } from "./slide-map.js";
import { state, toggleClass, updateState } from "./state.js";

const PAN_STEP = 120;
const FINE_PAN_STEP = 8;
const PAN_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const HELP_ROWS = [
  [["←", "↑", "→", "↓"], "Pan. With Shift, move the crosshair in small steps."],
  [["+", "−", "F"], "Zoom in, zoom out, fit the whole input."],
  [["Enter"], "Click at the crosshair."],
  [["S"], "Select a nucleus."],
  [["A"], "Draw an area: drag around it, or click its corners."],
  [["M"], "Mark a missed nucleus."],
  [["N", "P"], "Review from the lowest confidence up: next, previous."],
  [["1", "…", "9", "0"], "Give the selection that class."],
  [["C"], "Confirm the selection's class."],
  [["X", "Delete"], "Delete the selection as a false positive."],
  [["Z"], "Undo."],
  [["Esc"], "Clear the selection, and end the review."],
  [["H"], "Hide or show all outlines."],
  [["Shift", "1", "…", "0"], "Hide or show that class."],
  [["D"], "Show the density map at any zoom."],
  [["[", "]"], "Open the previous or next input, or patch of a stack."],
  [["Tab"], "Move through the buttons and fields."],
];

function listShortcuts(slideMap, editor) {
  const followLink = (id) => getElement(id).hidden || getElement(id).click();
  return {
    "+": () => slideMap.zoomBy(1),
    "=": () => slideMap.zoomBy(1),
    "-": () => slideMap.zoomBy(-1),
    f: () => slideMap.fitInput(),
    s: () => editor.setTool("select"),
    a: () => editor.setTool("area"),
    m: () => editor.setTool("missed"),
    escape: () => editor.setTool("select"),
    n: () => editor.review(1),
    p: () => editor.review(-1),
    c: () => editor.correct("confirm"),
    x: () => editor.correct("delete"),
    delete: () => editor.correct("delete"),
    z: () => editor.undo(),
    h: () => updateState({ showsNuclei: !state.showsNuclei }),
    d: () => updateState({ showsDensity: !state.showsDensity }),
    "[": () => followLink("previous-link"),
    "]": () => followLink("next-link"),
    "?": () => getElement("help").showModal(),
  };
}

/** Return the class index of a digit key. It is found by position, since Shift changes the character. */
function getClassIndex(event) {
  const digit = event.code.match(/^Digit(\d)$/)?.[1] ?? event.key.match(/^\d$/)?.[0];
  return digit === undefined ? null : (Number(digit) + 9) % 10;
}

export function bindKeyboard(slideMap, editor) {
  const { map } = slideMap;
  const container = map.getContainer();
  const shortcuts = listShortcuts(slideMap, editor);

  /** Return the action for `event`, or undefined if the browser should handle the key. */
  function findAction(event) {
    const key = event.key.toLowerCase();
    const isAltGraph = event.getModifierState("AltGraph");
    if (!isAltGraph && (event.ctrlKey || event.metaKey))
      return key === "z" && !event.shiftKey ? shortcuts.z : undefined;
    if (event.altKey && !isAltGraph) return undefined;
    if (event.key in PAN_DIRECTIONS) {
      const offset = L.point(PAN_DIRECTIONS[event.key]).multiplyBy(event.shiftKey ? FINE_PAN_STEP : PAN_STEP);
      return () => {
        container.focus({ preventScroll: true });
        container.classList.add("uses-keyboard");
        map.panBy(offset, { animate: false });
      };
    }
    if (key === "enter" && [container, document.body].includes(event.target)) {
      return () => editor.applyTool(toPosition(map.getCenter()));
    }
    // On some layouts, a digit key also carries "+" or "-".
    if (Object.hasOwn(shortcuts, key)) return shortcuts[key];
    const classIndex = isAltGraph ? null : getClassIndex(event);
    if (classIndex === null) return undefined;
    return event.shiftKey ? () => toggleClass(classIndex) : () => editor.correct("classify", classIndex);
  }

  document.addEventListener("keydown", (event) => {
    if (getElement("help").open || event.target.matches("input:not([type=checkbox])")) return;
    const action = findAction(event);
    if (!action) return;
    event.preventDefault();
    // A key that is held down during a review would correct a series of nuclei unseen.
    if (!event.repeat || event.key in PAN_DIRECTIONS) action();
  });
  container.addEventListener("keyup", (event) => event.key === "Tab" && container.classList.add("uses-keyboard"));
  container.addEventListener("pointerdown", () => {
    container.classList.remove("uses-keyboard");
    container.focus({ preventScroll: true });
  });

  const createRow = ([keys, description]) => {
    const labels = keys.map((key) => (key === "…" ? "… " : createElement("kbd", {}, key)));
    return createElement("tr", {}, createElement("td", {}, ...labels), createElement("td", {}, description));
  };
  getElement("help")
    .querySelector("tbody")
    .append(...HELP_ROWS.map(createRow));
  getElement("show-help").addEventListener("click", shortcuts["?"]);
}
