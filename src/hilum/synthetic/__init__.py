"""Generated data with known labels, for the demo, the tests and the benchmarks. None of it comes from a patient."""
