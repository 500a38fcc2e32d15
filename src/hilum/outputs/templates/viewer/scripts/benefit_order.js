// The worklist order for retraining: doubtful cases, spread over classes and patients, with test patients last.

const TEST_CASE_NAMES = new Set(pageOptions.testCases);

/** The class that a case's label would say most about. */
function getMostDoubtfulClass(imageCase, thresholds) {
  if (!capabilities.isMultilabel) return imageCase.answer[0];
  const margins = CLASS_INDICES.map((classIndex) => getDecisionMargin(imageCase, classIndex, thresholds));
  return margins.indexOf(Math.min(...margins));
}

/**
 * Each case's sort key. Among each class's cases, the most doubtful comes first, and the classes take turns.
 * A patient's further images, which are nearly the same lesson, follow every other patient's first.
 */
function computeBenefitRanks(focusedClass, thresholds) {
  const entries = results.cases
    .map((imageCase) => ({ imageCase, margin: getDecisionMargin(imageCase, focusedClass, thresholds) }))
    .sort((first, second) => first.margin - second.margin);
  const takeTurn = (counts, key) => counts.set(key, (counts.get(key) ?? -1) + 1).get(key);
  const [patientCounts, classCounts, ranks] = [new Map(), new Map(), new Map()];
  const caseCount = entries.length;
  for (const [marginRank, { imageCase }] of entries.entries()) {
    const patient = imageCase.row?.patient || imageCase.image;
    const patientTurn = TEST_CASE_NAMES.has(imageCase.name) ? caseCount : takeTurn(patientCounts, patient);
    const classIndex = focusedClass === ANY_CLASS ? getMostDoubtfulClass(imageCase, thresholds) : focusedClass;
    const classTurn = takeTurn(classCounts, `${patientTurn} ${classIndex}`);
    ranks.set(imageCase, patientTurn * caseCount + classTurn + marginRank / caseCount);
  }
  return ranks;
}

function addBenefitOrder() {
  const ranksByState = new WeakMap();
  SORT_KEYS.benefit = (state, imageCase) => {
    if (!ranksByState.has(state)) ranksByState.set(state, computeBenefitRanks(getFocusedClass(state), state.thresholds));
    return ranksByState.get(state).get(imageCase);
  };
  getElement("sort").append(createElement("option", { value: "benefit" }, "Benefit"));
}
