/** DOM construction and number formats. Strings always become text nodes, so a name is never parsed as HTML. */

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function createSwatch(color) {
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.background = color;
  return swatch;
}

const numberFormats = new Map();

/** Format `value` with `digitCount` decimals. An undefined value gives a dash. */
export function formatNumber(value, digitCount = 0) {
  if (!Number.isFinite(value)) return "–";
  if (!numberFormats.has(digitCount)) {
    const options = { minimumFractionDigits: digitCount, maximumFractionDigits: digitCount };
    numberFormats.set(digitCount, new Intl.NumberFormat("en-US", options));
  }
  return numberFormats.get(digitCount).format(value);
}

export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatNumber(count)} ${count === 1 ? singular : plural}`;

export const formatNuclei = (count) => formatCount(count, "nucleus", "nuclei");

export const createNumberCell = (value, digitCount) =>
  createElement("td", { className: "number" }, formatNumber(value, digitCount));

export const sumValues = (values) => values.reduce((total, value) => total + value, 0);

/** Show `message` in the page's error banner, or hide the banner if it is empty. */
export function showError(message) {
  Object.assign(getElement("page-error"), { textContent: message, hidden: !message });
}
