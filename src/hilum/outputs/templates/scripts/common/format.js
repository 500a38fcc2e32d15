// Text for scores, counts and image names.

function formatScore(score, unit = "") {
  return unit ? `${Number(score.toPrecision(4))} ${unit}` : score.toFixed(3);
}

function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

function formatImageTitle({ image, frame, crop }) {
  const title = frame ? `${image}, frame ${frame}` : image;
  return crop ? `${title}, rectangle at ${crop[0]}, ${crop[1]}` : title;
}

function getFileName(path) {
  return path.split(/[\\/]/).pop();
}
