// Renders the current case: its picture, verdict, buttons and scores.

/** Create one row per class. The rows persist, so that they keep their position and the keyboard focus. */
function initializeScoreTable() {
  const rows = results.names.map((name, classIndex) => {
    const type = capabilities.hasThresholds ? "checkbox" : "radio";
    const marks = capabilities.isReviewable
      ? [createElement("small", {}, results.shortcuts[classIndex]), createElement("input", { type, ariaLabel: name })]
      : [createElement("i")];
    const cells = [createElement("td", { title: name }, ...marks, " ", name), createElement("td")];
    if (capabilities.hasThresholds) cells.push(createElement("td", { className: "quiet" }));
    return createElement("tr", {}, ...cells);
  });
  getElement("score-rows").append(...rows);
}

/** `viewer` shows the picture: `renderView(view, mapName, isInAnswer)`, or else `renderText(text)`. */
function renderCase(state, previousState, viewer) {
  const imageCase = state.currentCase;
  getElement("name").textContent = imageCase ? formatImageTitle(imageCase) : "No image is listed.";
  getElement("case").style.visibility = imageCase ? "" : "hidden";
  if (!previousState || hasPictureChanged(state, previousState)) renderPicture(state, viewer);
  if (!imageCase) return;
  renderVerdict(state);
  renderReviewButtons(state);
  renderScoreTable(state);
}

function isMapInAnswer(state) {
  const mapClass = getMapClass(state);
  return mapClass !== undefined && isPositive(state.currentCase, mapClass, state.thresholds);
}

/** All that the picture depends on. */
function getPictureInputs(state) {
  return [state.currentCase, state.views.get(state.currentCase?.name), getMapClass(state), isMapInAnswer(state)];
}

function hasPictureChanged(state, previousState) {
  const previousInputs = getPictureInputs(previousState);
  return getPictureInputs(state).some((input, index) => input !== previousInputs[index]);
}

function renderPicture(state, viewer) {
  const view = getDisplayedView(state);
  if (view) viewer.renderView(view, results.names[getMapClass(state)], isMapInAnswer(state));
  else viewer.renderText(state.views.get(state.currentCase?.name)?.error ?? "");
  renderNotes(view && !state.currentCase.unfamiliar ? view.notes : []);
  const links = Object.entries(view?.links ?? {}).map(([title, path]) =>
    createElement("a", { href: `./${path.split("/").map(encodeURIComponent).join("/")}`, target: "_blank" }, title));
  getElement("links").replaceChildren(...links);
}

function renderVerdict(state) {
  const imageCase = state.currentCase;
  const isMapOfAbsentClass = getMapClass(state) !== undefined && !isMapInAnswer(state);
  getElement("unfamiliar").hidden = !imageCase.unfamiliar;
  setNotice("proposal", capabilities.isReviewable && hasProposal(imageCase) ? `Model: ${formatAnswer(imageCase.answer)}` : "");
  // Accept records the checked classes, and a long table can scroll some of them out of the viewport.
  const checkedAnswer = getCheckedAnswer(state, imageCase);
  const isModelAnswer = hasProposal(imageCase) && isSameAnswer(checkedAnswer, imageCase.answer);
  setNotice("checked-answer", checkedAnswer && !isModelAnswer ? `Ticked: ${formatAnswer(checkedAnswer)}` : "");
  getElement("unreviewable").hidden = !capabilities.isReviewable || Boolean(imageCase.key);
  getElement("map-caution").hidden = !capabilities.hasProbabilities || !isMapOfAbsentClass;
}

function renderReviewButtons(state) {
  const imageCase = state.currentCase;
  const isAnswerable = Boolean(getAnswerableCase(state));
  const status = getReviewStatus(state, imageCase);
  // Unlike `disabled`, aria-disabled keeps the keyboard focus while the next image loads.
  getElement("accept").ariaDisabled = getElement("negative").ariaDisabled = !isAnswerable;
  getElement("clear").ariaDisabled = !isAnswerable || !status;
  getElement("undo").ariaDisabled = !state.undoStack.length;
  getElement("accept").textContent = getCheckedAnswer(state, imageCase) ? "Accept" : "Skip";
  Object.assign(getElement("status"), { textContent: status, className: status });
}

function renderScoreTable(state) {
  const imageCase = state.currentCase;
  const proposedAnswer = getProposedAnswer(imageCase, state.thresholds) ?? [];
  const checkedAnswer = getCheckedAnswer(state, imageCase) ?? [];
  const movedClasses = getMovedThresholdClasses(state);
  const mapClass = getMapClass(state);
  getElement("scores").classList.toggle("withheld", Boolean(imageCase.unfamiliar));
  for (const [classIndex, row] of [...getElement("score-rows").rows].entries()) {
    const [nameCell, scoreCell, thresholdCell] = row.cells;
    row.classList.toggle("answer", proposedAnswer.includes(classIndex));
    row.classList.toggle("drawn", classIndex === mapClass);
    scoreCell.textContent = results.hides_model ? "" : formatResultScore(imageCase.scores[classIndex]);
    if (thresholdCell) {
      thresholdCell.textContent = hasProposal(imageCase) ? formatResultScore(state.thresholds[classIndex]) : "";
      thresholdCell.classList.toggle("moved", movedClasses.includes(classIndex));
    }
    if (capabilities.isReviewable) {
      const input = nameCell.querySelector("input");
      input.checked = checkedAnswer.includes(classIndex);
      input.ariaDisabled = !getAnswerableCase(state);
    } else {
      const color = getOwnProperty(getDisplayedView(state)?.colours ?? {}, results.names[classIndex]);
      nameCell.querySelector("i").style.background = color ? `rgb(${color})` : "";
    }
  }
}
