// The upload page's state, and the actions that change it. Each action returns the fields to change.

function createInitialState() {
  return {
    uploads: [], // { file, response, error }, the latest drop first. One with neither response nor error is pending.
    selectedFile: undefined,
    selectedFrameIndex: undefined,
    selectedMapName: undefined,
    overlayOpacity: 0.5,
  };
}

function selectFile(_state, file) {
  return { selectedFile: file, selectedFrameIndex: undefined, selectedMapName: undefined };
}

function addFiles(state, files) {
  if (!files.length) return {};
  return { uploads: [...files.map((file) => ({ file })), ...state.uploads], ...selectFile(state, files[0]) };
}

/** `outcome` is { response } or { error }. */
function finishUpload(state, file, outcome) {
  return { uploads: state.uploads.map((upload) => (upload.file === file ? { file, ...outcome } : upload)) };
}

function selectFrame(_state, frameIndex) {
  return { selectedFrameIndex: frameIndex };
}

function selectMap(_state, mapName) {
  return { selectedMapName: mapName };
}

function setOverlayOpacity(_state, overlayOpacity) {
  return { overlayOpacity };
}
