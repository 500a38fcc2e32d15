// What a response of POST /predict says about a file and its frames.

const NO_VERDICT = "No verdict";

function describePrediction(resultType, prediction) {
  if (prediction.unfamiliar) return NO_VERDICT;
  if (resultType === ResultType.ANOMALY) return prediction.answer.length ? "Anomalous" : "Not anomalous";
  return prediction.answer.join(", ") || "No finding reaches its threshold";
}

/** The familiar frame with the highest score, on which a volume's verdict rests. */
function findDecisiveFrameIndex({ predictions }) {
  const scores = predictions.map(({ unfamiliar, scores }) => (unfamiliar ? -Infinity : Math.max(...Object.values(scores))));
  return scores.indexOf(Math.max(...scores));
}

/** The verdict of the whole file, which for a volume is not that of any one frame. */
function describeFile(response) {
  const prediction = response.predictions[findDecisiveFrameIndex(response)];
  if (!response.volume) return describePrediction(response.kind, prediction);
  const { anomalous } = response.volume;
  if (anomalous === null) return NO_VERDICT;
  return anomalous ? `Anomalous volume, most of all at frame ${prediction.frame}` : "Not anomalous";
}

function describeFrame(response, prediction) {
  const position = `Frame ${prediction.frame} of ${response.predictions.length}`;
  if (prediction.unfamiliar) return `${position} is unfamiliar.`;
  return `${position} is ${prediction.answer.length ? "over" : "under"} the threshold for a single scan.`;
}
