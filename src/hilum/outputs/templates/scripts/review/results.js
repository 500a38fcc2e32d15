// The model's results, as review_page.py wrote them. Nothing here changes or depends on the reader's answers.
// A case is one image or frame. An answer is an array of indices into `results.names`.

const results = JSON.parse(getElement("index").textContent);
const { capabilities } = results;
const ANY_CLASS = -1;
const CLASS_INDICES = [...results.names.keys()];
const NEGATIVE_LABEL = { [ResultType.MULTILABEL]: "No finding", [ResultType.ANOMALY]: "normal" }[results.kind] ?? "";

function formatResultScore(score) {
  return formatScore(score, capabilities.scoreUnit);
}

function isSameAnswer(first, second) {
  if (!first || !second) return !first && !second;
  return first.length === second.length && first.every((classIndex) => second.includes(classIndex));
}

function formatAnswer(answer) {
  return answer.map((classIndex) => results.names[classIndex]).join(", ") || NEGATIVE_LABEL;
}

/** Whether the page shows a model's answer for a case. It does not for an unfamiliar image, or to a blind reader. */
function hasProposal(imageCase) {
  return !imageCase.unfamiliar && !results.hides_model;
}

/** The model's answer at `thresholds`, the highest score first, or null if there is no proposal. */
function getProposedAnswer(imageCase, thresholds) {
  if (!hasProposal(imageCase)) return null;
  const { scores, answer } = imageCase;
  const isProposed = (index) =>
    thresholds[index] === results.thresholds[index] ? answer.includes(index) : scores[index] >= thresholds[index];
  return CLASS_INDICES.filter(isProposed).sort((first, second) => scores[second] - scores[first]);
}

function isPositive(imageCase, classIndex, thresholds) {
  const answer = getProposedAnswer(imageCase, thresholds) ?? [];
  return classIndex === ANY_CLASS ? answer.length > 0 : answer.includes(classIndex);
}

function getScore({ scores, answer }, classIndex) {
  if (classIndex !== ANY_CLASS) return scores[classIndex];
  if (results.kind === ResultType.SEGMENTATION) return scores.reduce((total, area) => total + area, 0);
  return results.kind === ResultType.SINGLE_LABEL ? scores[answer[0]] : Math.max(...scores);
}

function computeLogit(probability) {
  return Math.log((probability + 1e-9) / (1 - probability + 1e-9));
}

/** The distance to a different answer: the smallest margin is the most uncertain. */
function getDecisionMargin({ scores, answer, uncertainty }, classIndex, thresholds) {
  if (results.kind === ResultType.SEGMENTATION) return -(uncertainty ?? 0);
  if (results.kind === ResultType.ANOMALY) return Math.abs(scores[0] - thresholds[0]);
  if (results.kind === ResultType.SINGLE_LABEL) {
    const candidate = classIndex === ANY_CLASS ? answer[0] : classIndex;
    const lead = scores[candidate] - Math.max(...scores.filter((_, index) => index !== candidate));
    return classIndex === ANY_CLASS ? lead : Math.abs(lead);
  }
  const getDistance = (index) => Math.abs(computeLogit(scores[index]) - computeLogit(thresholds[index]));
  return classIndex === ANY_CLASS ? Math.min(...CLASS_INDICES.map(getDistance)) : getDistance(classIndex);
}

function getThresholdRange() {
  if (capabilities.hasProbabilities || !capabilities.hasThresholds) return [0, 1];
  const familiarCases = results.cases.filter((imageCase) => !imageCase.unfamiliar);
  const scores = [results.thresholds[0], ...familiarCases.map((imageCase) => imageCase.scores[0])];
  scores.sort((first, second) => first - second);
  return [scores[0], scores.at(-1)];
}
