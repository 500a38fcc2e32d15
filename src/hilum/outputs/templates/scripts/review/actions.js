// The review page's state, and the actions that change it. Each action returns the fields to change.

function createInitialState() {
  return {
    query: { finding: String(ANY_CLASS), sort: "score", filter: "all", search: "" },
    thresholds: results.thresholds,
    worklist: [], // a review does not recompute it, so that rows never move under the pointer
    currentCase: undefined,
    selectedMapClass: undefined,
    overlayOpacity: 0.5,
    lastVisibleOpacity: 0.5,
    views: new Map(), // case name -> { view } or { error }, for the cases near the current one
    reviews: new Map(), // case key -> answer
    savedReviews: new Map(), // the same, as of the last saved table
    undoStack: [], // { imageCase, previousReviews: Map(case key -> answer or null) }, the latest last
    otherSources: new Map(), // another results directory, or an earlier release -> its reviews of these files
    hasIndependentImages: false,
    hasStorageFailed: false,
    message: "",
  };
}

// Navigation

function openCase(_state, imageCase) {
  return { currentCase: imageCase, selectedMapClass: undefined };
}

function stepCase(state, offset) {
  const nextCase = state.worklist[state.worklist.indexOf(state.currentCase) + offset];
  return nextCase ? openCase(state, nextCase) : {};
}

/** Apply `changes`, recompute the worklist, and open `preferredCase` if it is listed, or else the first case. */
function rebuildWorklist(state, changes, preferredCase) {
  const worklist = computeWorklist({ ...state, ...changes });
  return { ...changes, worklist, ...openCase(state, worklist.includes(preferredCase) ? preferredCase : worklist[0]) };
}

/** Open a case, and widen the query if that hides it. */
function revealCase(state, imageCase) {
  if (state.worklist.includes(imageCase)) return openCase(state, imageCase);
  const isMatch = computeWorklist(state).includes(imageCase);
  return rebuildWorklist(state, isMatch ? {} : { query: { ...state.query, filter: "all", search: "" } }, imageCase);
}

function setQuery(state, field, value) {
  return rebuildWorklist(state, { query: { ...state.query, [field]: value } });
}

function setThreshold(state, threshold) {
  const thresholds = state.thresholds.with(getFocusedClass(state), threshold);
  return rebuildWorklist(state, { thresholds }, state.currentCase);
}

function resetThresholds(state) {
  return rebuildWorklist(state, { thresholds: results.thresholds }, state.currentCase);
}

// Display

function selectMap(_state, classIndex) {
  return { selectedMapClass: classIndex };
}

function stepMap(state, offset) {
  const classCount = CLASS_INDICES.length;
  const startIndex = getMapClass(state) ?? (offset > 0 ? -1 : 0);
  return selectMap(state, (startIndex + offset + classCount) % classCount);
}

function setOverlayOpacity(state, opacity) {
  return { overlayOpacity: opacity, lastVisibleOpacity: opacity || state.lastVisibleOpacity };
}

function toggleOverlay(state) {
  return setOverlayOpacity(state, state.overlayOpacity ? 0 : state.lastVisibleOpacity);
}

function setViews(_state, views) {
  return { views };
}

// Reviews

function applyReviews(reviews, changes) {
  const updatedReviews = new Map(reviews);
  for (const [key, answer] of changes) {
    if (answer) updatedReviews.set(key, answer);
    else updatedReviews.delete(key);
  }
  return updatedReviews;
}

/** Apply [key, answer or null] pairs as one step of the undo stack. */
function commitReviews(state, changes, imageCase) {
  const previousReviews = new Map(changes.map(([key]) => [key, state.reviews.get(key) ?? null]));
  const undoStack = [...state.undoStack, { imageCase, previousReviews }];
  return { reviews: applyReviews(state.reviews, changes), undoStack, message: "" };
}

/** Set the review of the displayed image to `computeAnswer(imageCase)`. Null removes it. */
function reviewDisplayedCase(state, computeAnswer) {
  const imageCase = getAnswerableCase(state);
  if (!imageCase) return {};
  const answer = computeAnswer(imageCase);
  if (isSameAnswer(answer, getReview(state, imageCase))) return {};
  return commitReviews(state, [[imageCase.key, answer]], imageCase);
}

/** Accept the checked answer and step. An unfamiliar image with no review has no answer, so it is only skipped. */
function acceptAndStep(state) {
  const imageCase = getAnswerableCase(state);
  if (!imageCase) return {};
  if (imageCase === state.worklist.at(-1)) return reviewDisplayedCase(state, () => getCheckedAnswer(state, imageCase));
  const changes = [[imageCase.key, getCheckedAnswer(state, imageCase)]];
  return { ...commitReviews(state, changes, imageCase), ...stepCase(state, 1) };
}

function toggleClass(state, classIndex) {
  if (classIndex === undefined) return {};
  return reviewDisplayedCase(state, (imageCase) => {
    if (results.kind === ResultType.SINGLE_LABEL) return [classIndex];
    const checkedAnswer = getCheckedAnswer(state, imageCase) ?? [];
    if (!checkedAnswer.includes(classIndex)) return [...checkedAnswer, classIndex];
    const remainingClasses = checkedAnswer.filter((index) => index !== classIndex);
    // Removing the only checked class of an unfamiliar image restores its blank form. It does not call the image normal.
    return !hasProposal(imageCase) && !remainingClasses.length ? null : remainingClasses;
  });
}

function markNegative(state) {
  return capabilities.hasThresholds ? reviewDisplayedCase(state, () => []) : {};
}

function clearReview(state) {
  return reviewDisplayedCase(state, () => null);
}

/** Undo the last action, and return to its image. */
function undoLastAction(state) {
  const lastAction = state.undoStack.at(-1);
  if (!lastAction) return {};
  const reviews = applyReviews(state.reviews, lastAction.previousReviews);
  const navigation = lastAction.imageCase ? revealCase({ ...state, reviews }, lastAction.imageCase) : {};
  return { reviews, undoStack: state.undoStack.slice(0, -1), message: "", ...navigation };
}

function importReviews(state, sourceName, changes = getImportableReviews(state, sourceName)) {
  if (!changes.length) return {};
  const message = `Imported ${formatCount(changes.length, "answer")} from ${sourceName}. Undo takes this back.`;
  return { ...commitReviews(state, changes), message };
}

/** Take over a review from another tab. Undo here must not overwrite it. */
function receiveReview(state, key, answer) {
  const undoStack = state.undoStack.filter(({ previousReviews }) => !previousReviews.has(key));
  return { reviews: applyReviews(state.reviews, [[key, answer]]), undoStack };
}

// Saving

function setIndependentImages(_state, hasIndependentImages) {
  return { hasIndependentImages };
}

function recordSavedTable(_state, table) {
  return { savedReviews: table.reviews, message: describeSavedTable(table) };
}

function receiveSavedReviews(_state, savedReviews) {
  return { savedReviews };
}

function recordStorageFailure() {
  return { hasStorageFailed: true };
}
