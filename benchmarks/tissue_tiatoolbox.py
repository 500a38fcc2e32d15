"""TIAToolbox's SemanticSegmentor, from a slide to its Zarr mask. It runs in that library's own environment.

    python tissue_tiatoolbox.py NETWORK SLIDE OUT MPP INPUT_SIZE OUTPUT_SIZE

NETWORK is TorchScript, from (B, H, W, 3) uint8 to logits. The seconds after the imports are written to OUT/seconds.
"""

import sys
import time
from pathlib import Path

import torch
import zarr
from tiatoolbox.models import IOSegmentorConfig, SemanticSegmentor
from tiatoolbox.models.architecture.utils import argmax_last_axis, centre_crop
from tiatoolbox.models.models_abc import ModelABC

start_time = time.perf_counter()
network_path, slide_path, output_directory = map(Path, sys.argv[1:4])
mpp = float(sys.argv[4])
input_size, output_size = map(int, sys.argv[5:7])


class TorchScriptModel(ModelABC):
    def __init__(self):
        super().__init__()
        self.network = torch.jit.load(network_path)

    def forward(self, images):
        return self.network(images)

    @staticmethod
    def infer_batch(model, batch_data, *, device):
        with torch.inference_mode():
            probabilities = model(batch_data).softmax(1)
        if output_size < input_size:
            probabilities = centre_crop(probabilities, [input_size - output_size] * 2)
        return probabilities.permute(0, 2, 3, 1).numpy()

    @staticmethod
    def postproc(image):
        return argmax_last_axis(image)


resolution = {"units": "mpp", "resolution": mpp}
io_config = IOSegmentorConfig(
    input_resolutions=[resolution],
    output_resolutions=[resolution],
    save_resolution=resolution,
    patch_input_shape=[input_size] * 2,
    patch_output_shape=[output_size] * 2,
    stride_shape=[output_size] * 2,
)
segmentor = SemanticSegmentor(TorchScriptModel(), batch_size=1, verbose=False)
output_paths = segmentor.run(
    [slide_path],
    ioconfig=io_config,
    patch_mode=False,
    save_dir=output_directory,
    overwrite=True,
    output_type="zarr",
    auto_get_mask=False,
)
(output_directory / "seconds").write_text(str(time.perf_counter() - start_time))
(mask_path,) = output_paths.values()
print("TIAToolbox wrote a mask of", zarr.open(mask_path, mode="r")["predictions"].shape, file=sys.stderr)
