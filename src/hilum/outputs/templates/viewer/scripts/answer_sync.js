// Keeps the reader's answers on the server. `savedReviews` holds those that it has confirmed.

const SYNC_INTERVAL_MS = 2000;
const CASES_BY_KEY = new Map(results.cases.map((imageCase) => [imageCase.key, imageCase]));

/** The [key, answer or null] pairs that turn `previousReviews` into `reviews`. */
function listReviewChanges(reviews, previousReviews) {
  const keys = [...new Set([...reviews.keys(), ...previousReviews.keys()])];
  return keys.filter((key) => !isSameAnswer(reviews.get(key), previousReviews.get(key))).map((key) => [key, reviews.get(key) ?? null]);
}

async function fetchReviews() {
  const answers = Object.entries(await getJson("/api/answers", { reader: pageOptions.reader }));
  return new Map(answers.map(([key, names]) => [key, names.map((name) => results.names.indexOf(name))]));
}

function setMessage(_state, message) {
  return { message };
}

/** `storedReviews` are the answers that the server had when the page loaded. */
function connectAnswerSync(store, storedReviews) {
  let confirmedReviews = storedReviews;
  const unsentChanges = new Map(); // they stay here until the server confirms them, and are retried
  let errorMessage = "";

  const enqueue = createTaskQueue((error) => {
    errorMessage = unsentChanges.size ? `${formatCount(unsentChanges.size, "answer")} not stored. ${error.message}` : error.message;
    store.dispatch(setMessage, errorMessage);
  });

  function confirmReviews(reviews) {
    confirmedReviews = reviews;
    if (listReviewChanges(reviews, store.getState().savedReviews).length) store.dispatch(receiveSavedReviews, reviews);
    if (errorMessage && store.getState().message === errorMessage) store.dispatch(setMessage, "");
  }

  /** A rejected answer is dropped, so that it does not block the others. `synchronize` then reverts it on the page. */
  async function sendChanges(changes = [...unsentChanges]) {
    try {
      await postChanges(changes);
    } catch (error) {
      if (!error.isRejected) throw error;
      if (changes.length > 1) {
        for (const change of changes) await sendChanges([change]);
        return;
      }
      const [[key, answer]] = changes;
      if (unsentChanges.get(key) === answer) unsentChanges.delete(key);
      store.dispatch(setMessage, `An answer is not stored. ${error.message}`);
    }
  }

  async function postChanges(changes) {
    if (!changes.length) return;
    const toNames = (answer) => answer && answer.map((classIndex) => results.names[classIndex]);
    await postJson("/api/answers", { ...READER, answers: Object.fromEntries(changes.map(([key, answer]) => [key, toNames(answer)])) });
    for (const [key, answer] of changes) if (unsentChanges.get(key) === answer) unsentChanges.delete(key);
    confirmReviews(applyReviews(confirmedReviews, changes));
  }

  /** Take over what another tab or browser has stored for this reader. */
  async function synchronize() {
    await sendChanges();
    const reviews = await fetchReviews();
    for (const [key, answer] of listReviewChanges(reviews, store.getState().reviews)) {
      if (!unsentChanges.has(key)) store.dispatch(receiveReview, key, answer);
    }
    confirmReviews(reviews);
  }

  store.subscribe((state, previousState, action) => {
    if (action === recordSavedTable) store.dispatch(receiveSavedReviews, confirmedReviews);
    if (action === receiveReview || state.reviews === previousState.reviews) return;
    for (const [key, answer] of listReviewChanges(state.reviews, previousState.reviews)) unsentChanges.set(key, answer);
    enqueue(() => sendChanges());
  });
  const scheduleSync = () => setTimeout(() => enqueue(synchronize).then(scheduleSync), SYNC_INTERVAL_MS);
  scheduleSync();
}
