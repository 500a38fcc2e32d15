// Keeps the state in localStorage. All pages on disk share that, so each entry is named after the results directory.
// Each review has an entry of its own, so that two tabs never overwrite each other's work.

const RESULTS_DIRECTORY = new URL(".", location.href).pathname;
const REVIEW_PREFIX = `hilum:review:${RESULTS_DIRECTORY}:`;
const SETTINGS_ENTRY = `hilum:settings:${RESULTS_DIRECTORY}`;
const SAVED_REVIEWS_ENTRY = `hilum:saved:${RESULTS_DIRECTORY}`;
// hilum 0.2.1 named an entry after the image alone. Those entries are read, and never changed.
const REVIEW_ENTRY_PATTERN = /^hilum:(?:review:(?<directory>.*):)?(?<key>[0-9a-f]{16})$/;
const LEGACY_SOURCE = "hilum 0.2.1";
const CASE_KEYS = new Set(results.cases.map((imageCase) => imageCase.key));

/** All entries, by name. A browser that blocks storage has none. */
function readEntries() {
  try {
    return new Map(Object.entries(localStorage));
  } catch {
    return new Map();
  }
}

/** Returns whether the browser stored `value`. Null removes the entry. */
function writeEntry(name, value) {
  try {
    if (value === null) localStorage.removeItem(name);
    else localStorage.setItem(name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

function parseSavedReviews(text) {
  return new Map((JSON.parse(text ?? null) ?? []).filter(([key]) => CASE_KEYS.has(key)));
}

/** The stored reviews of this page's images: source name -> case key -> answer. */
function groupReviewsBySource(entries) {
  const sources = new Map();
  for (const [name, text] of entries) {
    const match = REVIEW_ENTRY_PATTERN.exec(name);
    if (!match || !CASE_KEYS.has(match.groups.key)) continue;
    const sourceName = match.groups.directory ?? LEGACY_SOURCE;
    if (!sources.has(sourceName)) sources.set(sourceName, new Map());
    sources.get(sourceName).set(match.groups.key, JSON.parse(text));
  }
  return sources;
}

/** The action that loads `entries` into the state. */
function restoreState(state, entries) {
  const otherSources = groupReviewsBySource(entries);
  const reviews = otherSources.get(RESULTS_DIRECTORY) ?? new Map();
  otherSources.delete(RESULTS_DIRECTORY);
  const stored = { reviews, otherSources, savedReviews: parseSavedReviews(entries.get(SAVED_REVIEWS_ENTRY)) };

  const settings = JSON.parse(entries.get(SETTINGS_ENTRY) ?? null);
  // Thresholds and positions belong to one prediction, while reviews outlast it.
  if (settings?.job !== results.job) return rebuildWorklist(state, stored);
  const lastCase = results.cases.find((imageCase) => imageCase.name === settings.caseName);
  return rebuildWorklist(state, { ...stored, ...settings.state }, lastCase);
}

/** The action for a directory's first visit. Only a page that replaced one of 0.2.1 inherits that release's answers. */
function adoptOtherReviews(state) {
  const directorySources = [...state.otherSources].filter(([sourceName]) => sourceName !== LEGACY_SOURCE);
  const unclaimedReviews = getImportableReviews(state, LEGACY_SOURCE).filter(
    ([key]) => !directorySources.some(([, reviews]) => reviews.has(key)),
  );
  if (results.replaces_legacy_page && unclaimedReviews.length) {
    return importReviews(state, LEGACY_SOURCE, unclaimedReviews);
  }
  if (!state.otherSources.size) return {};
  return { message: "This browser holds other answers for these files. If they are yours, choose Import above." };
}

function writeChangedReviews(reviews, previousReviews) {
  const keys = [...new Set([...reviews.keys(), ...previousReviews.keys()])];
  const changedKeys = keys.filter((key) => reviews.get(key) !== previousReviews.get(key));
  return changedKeys.map((key) => writeEntry(REVIEW_PREFIX + key, reviews.get(key) ?? null)).every(Boolean);
}

function writeSettings({ query, thresholds, overlayOpacity, hasIndependentImages, currentCase }) {
  const state = { query, thresholds, overlayOpacity, hasIndependentImages };
  writeEntry(SETTINGS_ENTRY, { job: results.job, caseName: currentCase?.name, state });
}

/** Restore the state, write its changes, and follow other tabs of the same directory. */
function connectStorage(store) {
  const entries = readEntries();
  store.dispatch(restoreState, entries);

  store.subscribe((state, previousState, action) => {
    if (action === receiveReview || action === receiveSavedReviews) return;
    writeSettings(state);
    if (state.savedReviews !== previousState.savedReviews) writeEntry(SAVED_REVIEWS_ENTRY, [...state.savedReviews]);
    if (state.reviews !== previousState.reviews && !writeChangedReviews(state.reviews, previousState.reviews)) {
      store.dispatch(recordStorageFailure);
    }
  });
  if (!entries.has(SETTINGS_ENTRY)) store.dispatch(adoptOtherReviews);

  addEventListener("storage", ({ key: name, newValue }) => {
    if (name === SAVED_REVIEWS_ENTRY) store.dispatch(receiveSavedReviews, parseSavedReviews(newValue));
    if (!name?.startsWith(REVIEW_PREFIX)) return;
    const key = name.slice(REVIEW_PREFIX.length);
    if (CASE_KEYS.has(key)) store.dispatch(receiveReview, key, JSON.parse(newValue));
  });
}
