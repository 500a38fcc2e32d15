// Starts the upload page: files go to the service one at a time, and rendering follows the state.

async function requestPrediction(file) {
  const token = getElement("token").value;
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const url = `predict?pictures=true&name=${encodeURIComponent(file.name)}`;
  const httpResponse = await fetch(url, { method: "POST", body: file, headers });
  const content = await httpResponse.json();
  if (!httpResponse.ok) throw new Error(content.detail);
  return content;
}

function startUploadPage() {
  const store = createStore(createInitialState());
  const { dispatch } = store;
  store.subscribe(renderPage);

  // In sequence, so that a large drop cannot fill the service's queue.
  let uploadQueue = Promise.resolve();
  function uploadFiles(files) {
    dispatch(addFiles, files);
    for (const file of files) {
      uploadQueue = uploadQueue
        .then(() => requestPrediction(file))
        .then((response) => ({ response }), (error) => ({ error: error.message }))
        .then((outcome) => dispatch(finishUpload, file, outcome));
    }
  }

  getElement("file").onchange = ({ target }) => {
    uploadFiles([...target.files]);
    target.value = "";
  };
  addEventListener("dragover", (event) => event.preventDefault());
  addEventListener("drop", (event) => {
    event.preventDefault();
    uploadFiles([...event.dataTransfer.files]);
  });
  getElement("uploads").onclick = ({ target }) => {
    const button = target.closest(".upload");
    if (button) dispatch(selectFile, button.file);
  };
  getElement("scores").onclick = ({ target }) => dispatch(selectMap, target.closest("tr")?.mapName);
  getElement("overlay-opacity").oninput = () => dispatch(setOverlayOpacity, getElement("overlay-opacity").valueAsNumber);
  getElement("frame").oninput = () => dispatch(selectFrame, getElement("frame").valueAsNumber);
}

startUploadPage();
