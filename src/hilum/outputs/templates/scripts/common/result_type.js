// The values of `ResultType` in display_result.py.

const ResultType = Object.freeze({
  MULTILABEL: "several",
  SINGLE_LABEL: "one",
  ANOMALY: "anomaly",
  SEGMENTATION: "areas",
});
