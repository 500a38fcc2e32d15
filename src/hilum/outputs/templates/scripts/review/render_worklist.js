// Renders the list of cases. Only the rows in the viewport exist in the DOM.

const ROW_HEIGHT = parseInt(getComputedStyle(getElement("list")).getPropertyValue("--row-height")); // pixels

/** The worklist, with null where the heading of the unfamiliar cases goes. */
function getListItems({ worklist }) {
  const headingIndex = worklist.findIndex((imageCase) => imageCase.unfamiliar);
  return headingIndex < 0 ? worklist : worklist.toSpliced(headingIndex, 0, null);
}

function createCaseRow(state, imageCase) {
  const title = formatImageTitle(imageCase);
  const answer = getCheckedAnswer(state, imageCase);
  const emptyAnswerText = results.hides_model ? "" : "No verdict";
  const status = getReviewStatus(state, imageCase);
  const score = hasProposal(imageCase) ? formatResultScore(getScore(imageCase, getFocusedClass(state))) : "";
  return createElement(
    "div",
    { className: "row", role: "option", ariaSelected: imageCase === state.currentCase, title, imageCase },
    createElement("span", {}, getFileName(title)),
    createElement("span", {}, score),
    createElement("small", {}, imageCase.unfamiliar ? "⚠ " : "", answer ? formatAnswer(answer) : emptyAnswerText),
    createElement("small", { className: status }, status),
  );
}

function renderWorklist(state, previousState) {
  const list = getElement("list");
  const items = getListItems(state);
  getElement("rows").style.height = `${items.length * ROW_HEIGHT}px`;
  if (state.currentCase !== previousState?.currentCase || state.worklist !== previousState?.worklist) {
    const index = items.indexOf(state.currentCase);
    const top = (items[index - 1] === null ? index - 1 : index) * ROW_HEIGHT;
    list.scrollTop = Math.min(top, Math.max(list.scrollTop, (index + 1) * ROW_HEIGHT - list.clientHeight));
  }

  const firstIndex = Math.floor(list.scrollTop / ROW_HEIGHT);
  const visibleItems = items.slice(firstIndex, firstIndex + Math.ceil(list.clientHeight / ROW_HEIGHT) + 1);
  const rows = visibleItems.map((imageCase, offset) => {
    const row = imageCase
      ? createCaseRow(state, imageCase)
      : createElement("div", { className: "group-heading" }, "Unfamiliar images");
    row.style.top = `${(firstIndex + offset) * ROW_HEIGHT}px`;
    return row;
  });
  getElement("rows").replaceChildren(...rows);
}
