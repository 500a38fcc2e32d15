// Turns gestures into actions. One gesture gives at most one answer: a double click is one gesture, as is a held key.

const NAVIGATION_KEYS = {
  j: (state) => stepCase(state, 1),
  k: (state) => stepCase(state, -1),
  arrowdown: (state) => stepCase(state, 1),
  arrowup: (state) => stepCase(state, -1),
  arrowright: (state) => stepMap(state, 1),
  arrowleft: (state) => stepMap(state, -1),
  home: (state) => openCase(state, state.worklist[0]),
  end: (state) => openCase(state, state.worklist.at(-1)),
};

const COMMAND_KEYS = {
  a: acceptAndStep,
  n: markNegative,
  u: undoLastAction,
  o: toggleOverlay,
  x: (state) => toggleClass(state, getMapClass(state)),
  ...Object.fromEntries(
    results.shortcuts.flatMap((digit, classIndex) => (digit ? [[digit, (state) => toggleClass(state, classIndex)]] : [])),
  ),
};

/** Whether the focused control has its own use for the key. */
function isControlKey({ target, key }) {
  return target.matches("select, [type=search], [type=text], [type=number]") || (target.matches("[type=range]") && key.length > 1);
}

function handleKeyDown(store, event) {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (event.defaultPrevented || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") return getElement("list").focus();
  if (isControlKey(event)) return;
  // The browser would click the focused button again for each repeat.
  if (event.repeat && event.key === "Enter") return event.preventDefault();

  const key = event.key.toLowerCase();
  const navigation = getOwnProperty(NAVIGATION_KEYS, key);
  const command = getOwnProperty(COMMAND_KEYS, key);
  if (!navigation && !command) return;
  event.preventDefault();
  if (navigation || !event.repeat) store.dispatch(navigation ?? command);
}

function bindClickGesture(element, callback) {
  element.onclick = (event) => {
    event.stopPropagation();
    if (event.detail > 1) event.preventDefault();
    else callback();
  };
}

function saveTable(store) {
  const table = buildCohortTable(store.getState());
  if (table.rows.length) downloadCsv(table.rows);
  store.dispatch(recordSavedTable, table);
}

function connectInput(store) {
  const { dispatch } = store;
  addEventListener("keydown", (event) => handleKeyDown(store, event));
  addEventListener("beforeunload", (event) => {
    if (countUnsavedReviews(store.getState())) event.preventDefault();
  });

  for (const id of Object.keys(store.getState().query)) {
    getElement(id).oninput = () => dispatch(setQuery, id, getElement(id).value);
  }
  getElement("overlay-opacity").oninput = () => dispatch(setOverlayOpacity, getElement("overlay-opacity").valueAsNumber);
  getElement("threshold").oninput = () => dispatch(setThreshold, getElement("threshold").valueAsNumber);
  getElement("independent").oninput = () => dispatch(setIndependentImages, getElement("independent").checked);
  // Rows are recreated when a view arrives, and a click needs the same element at press and at release.
  getElement("rows").onmousedown = ({ target }) => {
    const imageCase = target.closest(".row")?.imageCase;
    getElement("list").focus();
    if (imageCase) dispatch(openCase, imageCase);
  };

  const buttonActions = {
    accept: acceptAndStep,
    negative: markNegative,
    clear: clearReview,
    undo: undoLastAction,
    reset: resetThresholds,
    import: (state) => importReviews(state, getElement("import-source").value),
  };
  for (const [id, action] of Object.entries(buttonActions)) bindClickGesture(getElement(id), () => dispatch(action));
  bindClickGesture(getElement("save"), () => saveTable(store));
  for (const [classIndex, row] of [...getElement("score-rows").rows].entries()) {
    row.onclick = () => dispatch(selectMap, classIndex);
    const input = row.querySelector("input");
    if (input) bindClickGesture(input, () => dispatch(toggleClass, classIndex));
  }
}
