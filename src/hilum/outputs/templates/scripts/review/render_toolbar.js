// Renders the controls, counts and notices above the worklist.

const STORAGE_FAILURE_NOTICE = "This browser will not store your answers. Save the table before you close or reload the page.";

/** Create the parts that depend on the results alone. */
function initializeToolbar() {
  getElement("finding").append(...results.names.map((name, value) => createElement("option", { value }, name)));
  const [min, max] = getThresholdRange();
  Object.assign(getElement("threshold"), { min, max });
  getElement("independent-control").hidden = !capabilities.isReviewable || results.cases.every(({ row }) => !row || row.patient);
}

function renderToolbar(state) {
  for (const [id, value] of Object.entries(state.query)) {
    if (getElement(id).value !== value) getElement(id).value = value;
  }
  getElement("independent").checked = state.hasIndependentImages;
  renderOverlayOpacity(state.overlayOpacity);
  renderThresholds(state);
  renderCounts(state);
  renderImportControls(state);
  setNotice("message", [state.message, state.hasStorageFailed ? STORAGE_FAILURE_NOTICE : ""].join(" ").trim());
}

function renderThresholds(state) {
  const classIndex = getFocusedClass(state);
  const slider = getElement("threshold");
  slider.disabled = !capabilities.hasThresholds || classIndex === ANY_CLASS || !results.cases.length;
  if (slider.disabled) {
    getElement("threshold-value").value = "choose a finding";
  } else {
    const positiveCases = results.cases.filter((imageCase) => isPositive(imageCase, classIndex, state.thresholds));
    slider.value = state.thresholds[classIndex];
    getElement("threshold-value").value = `${formatResultScore(state.thresholds[classIndex])}, ${positiveCases.length} over`;
  }

  const movedThresholds = getMovedThresholdClasses(state).map((index) => {
    const [moved, original] = [state, results].map(({ thresholds }) => formatResultScore(thresholds[index]));
    return `${results.names[index]} ${moved} (the model's is ${original})`;
  });
  getElement("reset").disabled = !movedThresholds.length;
  const notice = `You moved a threshold, so the proposed answers are not the model's until you Reset: ${movedThresholds.join(", ")}.`;
  setNotice("threshold-notice", movedThresholds.length ? notice : "");
}

function renderCounts(state) {
  const counts = [`${state.worklist.length} of ${results.cases.length} listed`];
  const unfamiliarCount = results.cases.filter((imageCase) => imageCase.unfamiliar).length;
  if (unfamiliarCount) counts.push(`${unfamiliarCount} unfamiliar (listed last)`);
  if (capabilities.isReviewable) counts.push(`${results.cases.filter((imageCase) => getReview(state, imageCase)).length} reviewed`);
  const unsavedCount = countUnsavedReviews(state);
  if (unsavedCount) counts.push(`${unsavedCount} unsaved`);
  getElement("counts").textContent = counts.join(", ");
}

function renderImportControls(state) {
  const select = getElement("import-source");
  const sourceNames = [...state.otherSources.keys()].sort();
  getElement("import-controls").hidden = !sourceNames.length;
  if (!select.options.length) select.append(...sourceNames.map((value) => createElement("option", { value })));
  for (const option of select.options) {
    const label = option.value.split("/").filter(Boolean).slice(-2).join("/");
    option.text = `${getImportableReviews(state, option.value).length} from ${label}`;
  }
}
