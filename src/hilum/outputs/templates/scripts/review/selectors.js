// Values that are derived from the state.

function getFocusedClass(state) {
  return results.kind === ResultType.ANOMALY ? 0 : Number(state.query.finding);
}

function getReview(state, imageCase) {
  return state.reviews.get(imageCase?.key) ?? null;
}

/** The checked answer of a case: its review, or else the model's proposal, or null if it has neither. */
function getCheckedAnswer(state, imageCase) {
  return getReview(state, imageCase) ?? getProposedAnswer(imageCase, state.thresholds);
}

function getReviewStatus(state, imageCase) {
  const review = getReview(state, imageCase);
  if (!review) return "";
  if (!hasProposal(imageCase)) return "answered";
  return isSameAnswer(review, imageCase.answer) ? "accepted" : "corrected";
}

/** The view on the screen. A view enters the state only once its image is decoded, and rendering is synchronous. */
function getDisplayedView(state) {
  return state.views.get(state.currentCase?.name)?.view;
}

/** The one case that can be given an answer: the one whose image is on the screen. */
function getAnswerableCase(state) {
  return capabilities.isReviewable && getDisplayedView(state) && state.currentCase.key ? state.currentCase : undefined;
}

/** The class whose heat map is displayed, if any. */
function getMapClass(state) {
  if (!state.currentCase || !hasProposal(state.currentCase)) return undefined;
  if (state.selectedMapClass !== undefined) return state.selectedMapClass;
  const focusedClass = getFocusedClass(state);
  return focusedClass === ANY_CLASS ? getProposedAnswer(state.currentCase, state.thresholds)[0] : focusedClass;
}

function getMovedThresholdClasses(state) {
  return CLASS_INDICES.filter((index) => state.thresholds[index] !== results.thresholds[index]);
}

/** The number of reviews that were added, changed or removed since the table was last saved. */
function countUnsavedReviews({ reviews, savedReviews }) {
  const keys = new Set([...reviews.keys(), ...savedReviews.keys()]);
  return [...keys].filter((key) => !isSameAnswer(reviews.get(key), savedReviews.get(key))).length;
}

/** The reviews of another source that this directory lacks, as [key, answer] pairs. */
function getImportableReviews(state, sourceName) {
  return [...(state.otherSources.get(sourceName) ?? [])].filter(([key]) => !state.reviews.has(key));
}

// Browsers store the keys of CASE_FILTERS and SORT_KEYS.
const CASE_FILTERS = {
  all: () => true,
  positive: (state, imageCase) => isPositive(imageCase, getFocusedClass(state), state.thresholds),
  negative: (state, imageCase) => hasProposal(imageCase) && !CASE_FILTERS.positive(state, imageCase),
  open: (state, imageCase) => !getReview(state, imageCase),
  reviewed: (state, imageCase) => getReview(state, imageCase),
  corrected: (state, imageCase) => getReviewStatus(state, imageCase) === "corrected",
  unfamiliar: (_state, imageCase) => imageCase.unfamiliar,
};

const SORT_KEYS = {
  score: (state, imageCase) => -getScore(imageCase, getFocusedClass(state)),
  doubt: (state, imageCase) => getDecisionMargin(imageCase, getFocusedClass(state), state.thresholds),
  input: () => 0,
};

/** The cases that match the query. Unfamiliar ones come last and in input order, since their scores mean nothing. */
function computeWorklist(state) {
  const { filter, sort, search } = state.query;
  const searchText = search.toLowerCase();
  const hasSearchText = ({ image, row }) => `${image}\n${row?.patient ?? ""}`.toLowerCase().includes(searchText);
  const matches = results.cases.filter((imageCase) => CASE_FILTERS[filter](state, imageCase) && hasSearchText(imageCase));
  const familiarCases = matches
    .filter((imageCase) => !imageCase.unfamiliar)
    .map((imageCase) => ({ imageCase, sortKey: SORT_KEYS[sort](state, imageCase) }))
    .sort((first, second) => first.sortKey - second.sortKey)
    .map(({ imageCase }) => imageCase);
  return [...familiarCases, ...matches.filter((imageCase) => imageCase.unfamiliar)];
}
