"""Predicting an anomaly score and a heat map for each frame of a file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import cv2
import numpy as np

from hilum.inference.engine import EngineMode, NetworkOutputs
from hilum.inference.model_config import Calibration
from hilum.io.geometry import Region
from hilum.io.image_source import ImageSource
from hilum.metrics.calibration import sigmoid
from hilum.outputs.display_result import ANOMALOUS, DisplayResult, ResultType, VolumeResult, resize_to_file_pixels
from hilum.outputs.overlays import encode_png
from hilum.tasks.anomalies.preprocessing import FramePreprocessor, PreprocessedFile, PreprocessedFrame
from hilum.tasks.anomalies.retina import RetinaBand
from hilum.tasks.anomalies.thresholds import ScoreReference
from hilum.tasks.base import InputResult, LoadedModel, Prediction, PredictOptions, Predictor
from hilum.tasks.common.image_predictor import get_map_function
from hilum.utils.atomic_write import write_bytes
from hilum.utils.errors import Unreadable
from hilum.utils.logging import create_progress_bar, logger

OUTLINE_LEVEL = 128  # the gray level, in every map, that few healthy scans reach anywhere
RECONSTRUCTION_NOTE = (
    "The reconstruction is the GAN's copy of this scan. It can redraw a lesion or lose healthy detail, "
    "so it does not show how the tissue would look if healthy."
)
_VOLUMES_TABLE = "volumes.csv"
# An overlay is transparent well below OUTLINE_LEVEL, and saturated well above it.
_OVERLAY_LUT = np.interp(np.arange(256), [0.75 * OUTLINE_LEVEL, 1.25 * OUTLINE_LEVEL], [0, 255]).astype(np.uint8)


@dataclass(frozen=True, eq=False, kw_only=True)
class AnomalyPrediction(Prediction):
    """The result for one image, or for one frame of a volume.

    Attributes:
        image: The input's name.
        width: The file's width, in pixels.
        height: The file's height, in pixels.
        unfamiliar: Whether the image is out of distribution, or lacks the retina that the model expects.
        score: 0 for the median healthy scan, in units of the healthy scans' spread.
        threshold: The lowest score that is `anomalous`.
        healthy_exceeded: The fraction of healthy scans that score lower.
        terms: The recipe's additional scores, by name.
        frame: The 1-based frame number in a volume, and otherwise None.
        volume: The result of the whole volume, and otherwise None.
        volume_exceeded: `healthy_exceeded` of the whole file.
        region: The part of the file that the network saw.
        band: The position of the flattened retina in `region`, if the model flattens one.
        heat: The uint8 heat map, in the coordinates of the network's input.
        reconstruction: A GAN's uint8 reconstruction, in the same coordinates.
        features: The network's features of the most anomalous part.
        embedding: The network's features of the whole image. The default recipe weights its healthiest parts most.
        tile_scores: A GAN's (T, 1 + terms) uncalibrated scores of each tile, if its network outputs them.
        preview: A small copy of `region`, if previews were requested.
        map: The relative path of the map's PNG file, if one was written.
    """

    image: str
    width: int
    height: int
    unfamiliar: bool
    score: float
    threshold: float
    healthy_exceeded: float
    terms: dict[str, float]
    frame: int | None
    volume: VolumeResult | None
    volume_exceeded: float = field(repr=False)
    region: Region = field(repr=False)
    band: RetinaBand | None = field(repr=False)
    heat: np.ndarray = field(repr=False)
    reconstruction: np.ndarray | None = field(repr=False)
    features: np.ndarray = field(repr=False)
    embedding: np.ndarray = field(repr=False)
    tile_scores: np.ndarray | None = field(default=None, repr=False)
    preview: np.ndarray | None = field(default=None, repr=False)
    map: str = ""

    @property
    def anomalous(self) -> bool:
        """Whether `score` reaches `threshold`."""
        return self.score >= self.threshold

    def grey_map(self) -> np.ndarray:
        """Return the (height, width) uint8 heat map in the file's own pixels, on one scale for all images."""
        region_map = self._warp_to_region(self.heat, self.region.shape)
        return resize_to_file_pixels(region_map, self.region, (self.height, self.width))

    def heat_map(self) -> np.ndarray:
        """Return `grey_map` as float32 in 0..1."""
        return self.grey_map() / np.float32(255)

    def to_row(self) -> list[Any]:
        cells = [self.image, self.unfamiliar, self.score, self.anomalous, self.healthy_exceeded, self.map]
        return [*cells, self.frame or "", *self.terms.values()]

    def to_extra_rows(self) -> Mapping[str, Iterable[Iterable[Any]]]:
        if self.volume and self.frame == 1:
            return {_VOLUMES_TABLE: [[self.image, *self.volume, self.volume_exceeded]]}
        return {}

    def to_display_result(self) -> DisplayResult:
        shape = self.heat.shape if self.preview is None else self.preview.shape[:2]
        notes = [f"Its score exceeds {self.healthy_exceeded:.0%} of healthy scans."]
        comparison_images = {}
        if self.reconstruction is not None:
            notes.append(RECONSTRUCTION_NOTE)
            comparison_images["GAN reconstruction"] = self._warp_to_region(self.reconstruction, shape)
        return DisplayResult(
            image=self.image,
            width=self.width,
            height=self.height,
            unfamiliar=self.unfamiliar,
            result_type=ResultType.ANOMALY,
            scores={ANOMALOUS: self.score},
            predicted_labels=[ANOMALOUS] if self.anomalous else [],
            thresholds={ANOMALOUS: self.threshold},
            region=self.region,
            preview=self.preview,
            maps={ANOMALOUS: cv2.LUT(self._warp_to_region(self.heat, shape), _OVERLAY_LUT)},
            comparison_images=comparison_images,
            frame=self.frame,
            volume=self.volume,
            files={"map": self.map} if self.map else {},
            notes=notes,
        )

    def _warp_to_region(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Map an image from the coordinates of the network's input to one of `shape` that spans `region`."""
        if self.band:
            return self.band.unflatten_image(values, shape)
        height, width = shape
        return cv2.resize(values, (width, height), interpolation=cv2.INTER_LINEAR)


def calibrate_scores(calibration: Calibration, outputs: NetworkOutputs) -> np.ndarray:
    """Standardize the first column of the network's (..., 1 + terms) `scores`."""
    raw_scores = outputs["scores"][..., 0].astype(float)
    return (raw_scores * calibration.slopes[0] + calibration.intercepts[0]).round(4)


class _DecodedInput(NamedTuple):
    number: int
    source: ImageSource
    file: PreprocessedFile | Unreadable


class AnomalyPredictor(Predictor[AnomalyPrediction]):
    """Runs the network on every frame, and compares the scores with the model's `ScoreReference`."""

    extra_tables: ClassVar[Mapping[str, Sequence[str]]] = {
        _VOLUMES_TABLE: ["image", *VolumeResult._fields, "healthy_exceeded"]
    }

    def __init__(self, model: LoadedModel) -> None:
        super().__init__(model)
        self.reference = ScoreReference.from_model_config(model.config)
        self.preprocessor = FramePreprocessor.from_settings(model.config.preprocessing, model.config.settings)

    def get_columns(self) -> list[str]:
        return ["image", "unfamiliar", "score", "anomalous", "healthy_exceeded", "map", "frame", *self.reference.terms]

    @staticmethod
    def compute_probabilities(calibration: Calibration, outputs: NetworkOutputs) -> np.ndarray:
        """Squash the scores into 0..1, with a slope that exposes an engine's error up to the scores of disease."""
        return sigmoid(calibrate_scores(calibration, outputs) / 2 - 1)

    def select_engine_mode(self, input_count: int) -> EngineMode:
        """Prefer a GPU for a network without an ONNX file: AnoGAN's search takes seconds for each frame."""
        if not self.model.config.precisions:
            return EngineMode.BULK
        return super().select_engine_mode(input_count)

    def predict_sources(
        self, sources: Sequence[ImageSource], options: PredictOptions
    ) -> Iterator[InputResult[AnomalyPrediction]]:
        for result, _ in self.predict_with_inputs(sources, options):
            yield result

    def predict_with_inputs(
        self, sources: Sequence[ImageSource], options: PredictOptions
    ) -> Iterator[tuple[InputResult[AnomalyPrediction], list[np.ndarray]]]:
        """Yield each result of `predict_sources` with the (C + 2, H, W) network input of each of its frames."""
        preprocess_file = partial(self.preprocessor.preprocess_file, include_previews=options.include_previews)
        files = get_map_function(self.model, sources)(preprocess_file, sources)  # decoded while the engine loads
        engine = self.get_engine(len(sources), options)

        def generate_frame_inputs() -> Iterator[tuple[_DecodedInput, np.ndarray | None]]:
            numbered_sources = options.enumerate_sources(create_progress_bar("Predicting", sources, unit="file"))
            for (number, source), file in zip(numbered_sources, files, strict=True):
                decoded_input = _DecodedInput(number, source, file)
                if isinstance(file, Unreadable):
                    yield decoded_input, None
                else:
                    yield from ((decoded_input, frame.network_input) for frame in file.frames)

        frame_outputs: list[NetworkOutputs] = []
        has_warned_about_channels = False
        for (number, source, file), outputs in engine.run_inputs(generate_frame_inputs()):
            if isinstance(file, Unreadable):
                yield InputResult.from_error(source, file), []
                continue
            frame_outputs.append(outputs)
            if len(frame_outputs) < len(file.frames):
                continue
            if file.unused_channels and not has_warned_about_channels:
                has_warned_about_channels = True
                logger.warning(
                    f"{source.name} has more channels than a model takes, so it omits {file.unused_channels} of "
                    "them, and possibly some of other inputs. Select up to 3 with --channels."
                )
            predictions = self._create_predictions(source.name, file, frame_outputs)
            frame_outputs = []
            if options.output_directory and not options.table_only:
                predictions = [_write_map(prediction, options.output_directory, number) for prediction in predictions]
            yield InputResult(source, predictions), [frame.network_input for frame in file.frames]

    def _create_predictions(
        self, name: str, file: PreprocessedFile, frame_outputs: Sequence[NetworkOutputs]
    ) -> list[AnomalyPrediction]:
        config, reference = self.model.config, self.reference
        scores = [float(calibrate_scores(config.calibration, outputs)) for outputs in frame_outputs]
        frame_count, max_score = len(scores), max(scores)
        volume = None
        if frame_count > 1:
            volume_threshold = reference.get_threshold(frame_count)
            volume = VolumeResult(frame_count, max_score, volume_threshold, max_score >= volume_threshold)

        height, width = file.shape
        predictions = []
        for index, (frame, outputs, score) in enumerate(zip(file.frames, frame_outputs, scores, strict=True)):
            term_values = outputs["scores"][1:].astype(float).round(4).tolist()
            prediction = AnomalyPrediction(
                image=name,
                width=width,
                height=height,
                unfamiliar=self._is_unfamiliar(frame, outputs),
                score=score,
                threshold=config.thresholds[0],
                healthy_exceeded=reference.compute_exceeded_fraction(score),
                terms=dict(zip(reference.terms, term_values, strict=True)),
                frame=index + 1 if volume else None,
                volume=volume,
                volume_exceeded=reference.compute_exceeded_fraction(max_score, frame_count),
                region=file.region,
                band=frame.band,
                heat=_to_uint8(outputs["heat"] / (outputs["heat"] + reference.outline)),
                reconstruction=_to_uint8(outputs["healthy"].clip(0, 1)) if reference.has_reconstruction else None,
                features=outputs["features"],
                embedding=outputs["embedding"],
                tile_scores=outputs.get("tile_scores"),
                preview=file.previews[index] if file.previews else None,
            )
            predictions.append(prediction)
        return predictions

    def _is_unfamiliar(self, frame: PreprocessedFrame, outputs: NetworkOutputs) -> bool:
        if frame.band and not frame.band.surfaces.is_retina:
            return True
        embedding = outputs["embedding"] if frame.scanner_features is None else frame.scanner_features
        return self.model.ood_detector.is_unfamiliar(embedding)


def _to_uint8(image: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(image, alpha=255)


def _write_map(prediction: AnomalyPrediction, output_directory: Path, input_number: int) -> AnomalyPrediction:
    """Write the heat map as a PNG file, and return `prediction` with its path."""
    relative_path = f"maps/{prediction.to_display_result().get_file_stem(input_number)}.png"
    write_bytes(output_directory / relative_path, encode_png(prediction.grey_map()))
    return replace(prediction, map=relative_path)
