// Renders the list of uploads and the selected result.

function describeUpload({ response, error }) {
  if (!response) return error ?? "Waiting…";
  const verdict = describeFile(response);
  return verdict === NO_VERDICT ? `${verdict}: unlike the training images` : verdict;
}

/** Buttons are updated in place, so that a response does not interrupt a click or take the keyboard focus. */
function renderUploadList(state) {
  const list = getElement("uploads");
  while (list.children.length < state.uploads.length) {
    list.append(createElement("button", { className: "upload" }, createElement("span"), createElement("span")));
  }
  for (const [index, upload] of state.uploads.entries()) {
    const button = list.children[index];
    Object.assign(button, { file: upload.file, ariaCurrent: upload.file === state.selectedFile });
    button.firstChild.textContent = upload.file.name;
    button.lastChild.textContent = button.title = describeUpload(upload);
  }
}

function createScoreRow(prediction, name, mapName) {
  const threshold = prediction.unfamiliar ? undefined : getOwnProperty(prediction.thresholds, name);
  const row = createElement(
    "tr",
    { mapName: name },
    createElement("td", { title: name }, name),
    createElement("td", {}, formatScore(prediction.scores[name])),
    createElement("td", { className: "quiet" }, threshold === undefined ? "" : `threshold ${formatScore(threshold)}`),
  );
  row.classList.toggle("answer", prediction.answer.includes(name));
  row.classList.toggle("drawn", name === mapName);
  return row;
}

function getMapName(state, resultType, prediction) {
  if (prediction.unfamiliar) return undefined;
  return state.selectedMapName ?? (resultType === ResultType.ANOMALY ? "anomalous" : prediction.answer[0]);
}

function renderResult(state, response) {
  const frameIndex = state.selectedFrameIndex ?? findDecisiveFrameIndex(response);
  const prediction = response.predictions[frameIndex];
  const mapName = getMapName(state, response.kind, prediction);
  const isInAnswer = prediction.answer.includes(mapName);

  getElement("name").textContent = formatImageTitle(prediction);
  getElement("answer").textContent = describeFile(response);
  getElement("frames").hidden = !response.volume;
  Object.assign(getElement("frame"), { max: response.predictions.length - 1, value: frameIndex });
  setNotice("frame-verdict", response.volume ? describeFrame(response, prediction) : "");
  setNotice("unfamiliar", prediction.warning ?? "");
  getElement("map-caution").hidden = response.kind === ResultType.ANOMALY || mapName === undefined || isInAnswer;

  const rows = Object.keys(prediction.scores).map((name) => createScoreRow(prediction, name, mapName));
  getElement("scores").replaceChildren(...rows);
  getElement("scores").classList.toggle("withheld", prediction.unfamiliar);
  renderImageViewer(prediction.view, mapName, isInAnswer);
  renderNotes(prediction.unfamiliar ? [] : prediction.view.notes);
}

function renderPage(state) {
  const upload = state.uploads.find(({ file }) => file === state.selectedFile);
  renderUploadList(state);
  renderOverlayOpacity(state.overlayOpacity);
  setNotice("message", upload?.error ?? "");
  getElement("result").hidden = !upload?.response;
  if (upload?.response) renderResult(state, upload.response);
}
