// The reviews as a cohort table.

/**
 * One row per reviewed file. A volume is anomalous once one frame is, and normal only when all frames are.
 * Returns the rows, the reviews that they rest on, and the volumes that are omitted because frames are unreviewed.
 */
function buildCohortTable(state) {
  const table = { rows: [], reviews: new Map(), incompleteVolumes: [] };
  const casesWithFiles = results.cases.filter((imageCase) => imageCase.row);
  for (const frames of Map.groupBy(casesWithFiles, (imageCase) => JSON.stringify(imageCase.row)).values()) {
    const reviewedFrames = frames.filter((frame) => getReview(state, frame));
    if (!reviewedFrames.length) continue;
    const answer = [...new Set(reviewedFrames.flatMap((frame) => getReview(state, frame)))];
    if (!answer.length && reviewedFrames.length < frames.length) {
      const unreviewedFrames = frames.filter((frame) => !getReview(state, frame)).map(({ frame }) => frame);
      table.incompleteVolumes.push({ image: frames[0].image, frameCount: frames.length, unreviewedFrames });
      continue;
    }
    table.rows.push(buildCohortRow(frames[0].row, answer, state.hasIndependentImages));
    for (const frame of reviewedFrames) table.reviews.set(frame.key, getReview(state, frame));
  }
  return table;
}

function buildCohortRow({ image, patient, ...otherColumns }, answer, hasIndependentImages) {
  const names = answer.map((classIndex) => results.names[classIndex]);
  const labelColumn =
    capabilities.isMultilabel ? { findings: names.join("|") || "No Finding" } : { label: names[0] ?? "normal" };
  return { image, patient: patient || (hasIndependentImages ? image : ""), ...labelColumn, ...otherColumns };
}

function describeIncompleteVolume({ image, frameCount, unreviewedFrames }) {
  const reviewedCount = frameCount - unreviewedFrames.length;
  return `${getFileName(image)} (${reviewedCount} of ${frameCount} frames reviewed; next is frame ${unreviewedFrames[0]})`;
}

function describeSavedTable({ rows, incompleteVolumes }) {
  if (!rows.length && !incompleteVolumes.length) return "Nothing is reviewed yet. Accept or correct an image.";
  const sentences = [rows.length ? `Saved ${formatCount(rows.length, "row")}.` : "Nothing was saved."];
  if (incompleteVolumes.length) {
    sentences.push(
      `Left out ${formatCount(incompleteVolumes.length, "volume")}, since a volume is normal only when all its ` +
        `frames are reviewed: ${incompleteVolumes.map(describeIncompleteVolume).join(", ")}.`,
    );
  }
  const missingPatientCount = rows.filter((row) => !row.patient).length;
  if (missingPatientCount) {
    sentences.push(
      `${missingPatientCount} of its rows have no patient, which training needs. Fill that column, ` +
        "train with --patient-from, or tick the box above and save again.",
    );
  }
  return sentences.join(" ");
}

/** The rule of io/tables.py: an apostrophe before text that a spreadsheet would run as a formula. */
function formatCsvCell(value) {
  let text = String(value ?? "");
  if (/^('*\s*[=+\-@]|'*[\t\r])/.test(text) && !/^-\d+(\.\d+)?$/.test(text)) text = `'${text}`;
  return `"${text.replaceAll('"', '""')}"`;
}

function downloadCsv(rows) {
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const records = [columns, ...rows.map((row) => columns.map((column) => row[column]))];
  const lines = records.map((record) => `${record.map(formatCsvCell).join(",")}\r\n`);
  const file = new Blob(["\ufeff", ...lines], { type: "text/csv" }); // Excel needs the byte order mark
  createElement("a", { href: URL.createObjectURL(file), download: "reviewed.csv" }).click();
}
