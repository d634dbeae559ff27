/** The state of the viewer page. Modules change it with `updateState`, and render it in `subscribe` callbacks. */

export const state = {
  /** The properties of the input. */
  result: null,
  /** The classes, counts and edit ids. */
  corrections: null,
  /** null, or {kind: "nucleus", nucleus}, {kind: "missed", position} or {kind: "area", polygon, counts}. */
  selection: null,
  /** "select", "area" or "missed". */
  tool: "select",
  /** The indices of the hidden classes. */
  hiddenClasses: [],
  showsNuclei: true,
  showsDensity: false,
  /** The number of nuclei that the review has passed over, or null if no review is under way. */
  reviewIndex: null,
};

const subscriptions = [];

/** Call `callback` now, and whenever one of `keys` is assigned. */
export function subscribe(keys, callback) {
  subscriptions.push({ keys, callback });
  callback();
}

export function updateState(changes) {
  Object.assign(state, changes);
  for (const { keys, callback } of subscriptions) {
    if (keys.some((key) => key in changes)) callback();
  }
}

export function toggleClass(index) {
  if (index >= state.corrections.classes.length) return;
  const others = state.hiddenClasses.filter((hidden) => hidden !== index);
  updateState({ hiddenClasses: state.hiddenClasses.includes(index) ? others : [...others, index] });
}
