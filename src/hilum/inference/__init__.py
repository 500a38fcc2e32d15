"""The model directory and the engine that runs it, without PyTorch."""
