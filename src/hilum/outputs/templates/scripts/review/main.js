// Starts the review page: input dispatches actions, and storage, loading and rendering follow the state.

function renderPage(state, previousState) {
  renderToolbar(state);
  renderWorklist(state, previousState);
  renderCase(state, previousState, { renderView: renderImageViewer, renderText: clearImageViewer });
}

function startReviewPage() {
  const store = createStore(createInitialState());
  initializeToolbar();
  initializeScoreTable();
  connectStorage(store);
  connectViewLoader(store, loadScriptView);
  connectInput(store);

  renderPage(store.getState());
  store.subscribe(renderPage);
  const renderVisibleRows = () => renderWorklist(store.getState(), store.getState());
  getElement("list").onscroll = renderVisibleRows;
  addEventListener("resize", renderVisibleRows);
}

startReviewPage();
