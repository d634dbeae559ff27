/** The commands that fine-tune on the corrections and predict again. */

import { createElement, getElement } from "./dom.js";

function createCommand(id, text) {
  const button = createElement("button", { type: "button" }, "Copy");
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => button.replaceChildren("Copy"), 1500);
  });
  // Each word is an element, so that a line does not break inside an option.
  const words = text.split(/(\s)/).map((part) => (part.trim() ? createElement("span", {}, part) : part));
  return createElement("div", { className: "command" }, createElement("pre", { id }, ...words), button);
}

export function renderCommands(commands) {
  const directory = createElement("code", {}, commands.working_directory);
  getElement("commands").replaceChildren(
    createElement("p", {}, "In ", directory, ", fine-tune the model on the corrections of all inputs:"),
    createCommand("finetune-command", commands.finetune),
    createElement("p", {}, "Then predict again with the new model. Your corrections are kept."),
    createCommand("predict-command", commands.predict),
  );
}
