"""Synthetic chest radiographs with lesions at known positions, and a report for each."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

FINDINGS = ("Cardiomegaly", "Effusion", "Mass")
_PREVALENCE = 0.3
_POSITIVE_SENTENCES = {
    "Cardiomegaly": ["The heart is enlarged.", "Moderate cardiomegaly."],
    "Effusion": ["There is a {side} pleural effusion.", "New {side} effusion."],
    "Mass": ["A round mass is seen in the {side} lung.", "{side} lung mass."],
}
_NEGATIVE_SENTENCES = {
    "Cardiomegaly": ["Heart size is normal."],
    "Effusion": ["No pleural effusion.", ""],
    "Mass": ["No evidence of a mass.", ""],
}
_RIGHT, _LEFT = -1, 1  # the sign of x on each of the patient's sides


@dataclass(frozen=True)
class Chest:
    """One synthetic study.

    Attributes:
        pixels: (H, W) float32 in 0..1.
        boxes: The x, y, width and height in pixels of each finding that is present.
        report: The report's text.
    """

    pixels: np.ndarray
    boxes: dict[str, tuple[int, ...]]
    report: str


def draw_chest(rng: np.random.Generator, width: int = 256, height: int = 288) -> Chest:
    """Draw a radiograph of `width` x `height` pixels, in which each of FINDINGS is present at random."""
    y, x = np.mgrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j].astype(np.float32)
    x = (x + rng.uniform(-0.06, 0.06)) * rng.uniform(0.92, 1.08)
    y = (y + rng.uniform(-0.06, 0.06)) * rng.uniform(0.92, 1.08)

    def draw_ellipse(center_x: float, center_y: float, radius_x: float, radius_y: float) -> np.ndarray:
        """Return an (H, W) mask with a soft edge."""
        distance = np.hypot((x - center_x) / radius_x, (y - center_y) / radius_y)
        return np.clip((1 - distance) * min(radius_x, radius_y) * 30 + 0.5, 0, 1)

    findings = [name for name in FINDINGS if rng.random() < _PREVALENCE]
    lateralities = {name: rng.choice([_RIGHT, _LEFT]) for name in FINDINGS}
    heart_scale = rng.uniform(1.5, 1.75) if "Cardiomegaly" in findings else rng.uniform(0.9, 1.1)
    heart_radius = np.float64(0.24) * heart_scale
    heart = draw_ellipse(0.08, 0.3, heart_radius, heart_radius)
    lungs = {}
    for sign in (_RIGHT, _LEFT):
        diaphragm = draw_ellipse(0.4 * sign, 0.95, 0.6, 0.36)
        lungs[sign] = draw_ellipse(0.42 * sign, 0.15, 0.33, 0.85) * (1 - diaphragm)
    both_lungs = lungs[_RIGHT] + lungs[_LEFT]

    meniscus = rng.uniform(0.1, 0.35) - 0.6 * (np.abs(x) - 0.3) ** 2
    mass_radius = rng.uniform(0.11, 0.17)
    mass_x = lateralities["Mass"] * rng.uniform(0.38, 0.5)
    lesions = {
        "Cardiomegaly": heart,
        "Effusion": lungs[lateralities["Effusion"]] * np.clip((y - meniscus) * 12, 0, 1),
        "Mass": draw_ellipse(mass_x, rng.uniform(-0.42, -0.05), mass_radius, mass_radius),
    }
    air = both_lungs * (1 - heart)
    for name in findings:
        air *= 1 - 0.9 * lesions[name]
    ribs = np.sin((y - 0.35 * x**2) * rng.uniform(26, 32) + rng.uniform(0, 6)).clip(0) * both_lungs
    noise = cv2.GaussianBlur(rng.standard_normal((height, width), np.float32), (0, 0), 2)
    spine = np.exp(-((x / 0.09) ** 2))
    body = draw_ellipse(0, 0.45, 0.92, 1.35) * (0.66 + 0.12 * spine + 0.08 * heart)
    pixels = 0.05 + body - 0.48 * air + 0.08 * ribs + 0.16 * noise

    return Chest(
        pixels=pixels.clip(0, 1).astype(np.float32),
        boxes={name: tuple(cv2.boundingRect((lesions[name] > 0.5).view(np.uint8))) for name in findings},
        report=_compose_report(rng, findings, lateralities),
    )


def _compose_report(rng: np.random.Generator, findings: Collection[str], lateralities: Mapping[str, int]) -> str:
    sentences = []
    for name in FINDINGS:
        template = rng.choice(_POSITIVE_SENTENCES[name] if name in findings else _NEGATIVE_SENTENCES[name])
        if template:
            sentences.append(template.format(side="left" if lateralities[name] == _LEFT else "right").capitalize())
    return f"INDICATION: Cough. Rule out effusion.\nFINDINGS: {' '.join([*sentences, 'No pneumothorax.'])}"
