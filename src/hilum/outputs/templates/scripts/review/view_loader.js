// Loads the pictures of the current case and its neighbors. A page on disk may run a script, but may not fetch data.

const SCRIPT_NONCE = document.currentScript.nonce;

/** Each script in index_files calls this with its view. */
function registerView(view) {
  document.currentScript.view = view;
}

async function loadScriptView(imageCase) {
  const script = createElement("script", { nonce: SCRIPT_NONCE, src: `index_files/${imageCase.name}.js` });
  await new Promise((resolve) => {
    script.onload = script.onerror = resolve;
    document.head.append(script);
  });
  script.remove();
  const { view } = script;
  if (!view) throw new Error("The picture is missing. Keep the index_files folder beside this page.");
  if (view.key !== (imageCase.key ?? null)) throw new Error("These results have been replaced. Reload the page.");
  const decodedPreview = createElement("img", { src: view.preview, alt: "The image" });
  await decodedPreview.decode();
  return { ...view, decodedPreview };
}

function getNearbyCases({ worklist, currentCase }) {
  const index = worklist.indexOf(currentCase);
  return worklist.slice(Math.max(index - 1, 0), index + 3);
}

/** `loadView(imageCase)` resolves once the case's image can be drawn. */
function connectViewLoader(store, loadView) {
  const pendingNames = new Set();

  async function requestView(imageCase) {
    pendingNames.add(imageCase.name);
    const entry = await loadView(imageCase).then((view) => ({ view }), (error) => ({ error: error.message }));
    pendingNames.delete(imageCase.name);
    const state = store.getState();
    const nearbyNames = getNearbyCases(state).map(({ name }) => name);
    const entries = [...state.views, [imageCase.name, entry]];
    store.dispatch(setViews, new Map(entries.filter(([name]) => nearbyNames.includes(name))));
  }

  function requestNearbyViews() {
    const state = store.getState();
    const isAbsent = ({ name }) => !state.views.has(name) && !pendingNames.has(name);
    // The current case comes first, and alone, so that its neighbors never delay it.
    const cases = state.views.has(state.currentCase?.name) ? getNearbyCases(state) : [state.currentCase];
    cases.filter((imageCase) => imageCase && isAbsent(imageCase)).forEach(requestView);
  }
  store.subscribe(requestNearbyViews);
  requestNearbyViews();
}
