"""Synthetic retinal B-scans, and lesions that can be added to a synthetic or a real one."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from hilum.utils.errors import unknown_name_error

LESIONS = ("cysts", "subretinal fluid", "detachment", "drusen", "exudates", "atrophy", "membrane")
# From the vitreous down: each layer's lower edge, in retinal thicknesses below the top surface, and its intensity.
_LAYERS = [
    (0, 0.06), (0.08, 0.75), (0.22, 0.38), (0.34, 0.5), (0.45, 0.27), (0.53, 0.46), (0.77, 0.18), (0.84, 0.85),
    (0.89, 0.5), (1.0, 0.92), (1.5, 0.33), (2.0, 0.16), (np.inf, 0.06),
]  # fmt: skip
_INNER_LAYERS_DEPTH = 0.6  # the foveal pit thins only the layers above this


@dataclass(frozen=True)
class BScan:
    """A B-scan with known surfaces.

    Attributes:
        pixels: (H, W) float32 in 0..1.
        top: (W,) depth of the inner limiting membrane, in pixels.
        bottom: (W,) depth of the pigment epithelium's lower edge, in pixels.
        lesion: (H, W) boolean mask.
    """

    pixels: np.ndarray
    top: np.ndarray
    bottom: np.ndarray
    lesion: np.ndarray


def draw_bscan(rng: np.random.Generator, width: int = 384, height: int = 256) -> BScan:
    """Draw a healthy scan through the fovea, of `width` x `height` pixels."""
    x = np.linspace(-1, 1, width)
    y = np.arange(height)[:, None] + 0.5
    bottom = height * (rng.uniform(0.55, 0.68) + rng.uniform(-0.08, 0.08) * x - rng.uniform(0, 0.12) * x**2)
    thickness = height * rng.uniform(0.2, 0.24)
    pit = rng.uniform(0.3, 0.4) * np.exp(-(((x - rng.uniform(-0.1, 0.1)) / rng.uniform(0.11, 0.15)) ** 2))
    depth = (y - bottom) / thickness + 1
    thinned_depth = (depth - pit) * _INNER_LAYERS_DEPTH / (_INNER_LAYERS_DEPTH - pit)
    depth = np.where(depth < _INNER_LAYERS_DEPTH, thinned_depth, depth)

    lower_edges, intensities = np.array(_LAYERS).T
    intensities = intensities * rng.uniform(0.93, 1.07, len(intensities))
    pixels = intensities[np.searchsorted(lower_edges, depth)].astype(np.float32)
    choroid_texture = cv2.GaussianBlur(rng.standard_normal((height, width), np.float32), (0, 0), thickness / 14)
    pixels *= np.where(depth > 1.08, 1 + 0.25 * choroid_texture / choroid_texture.std(), 1)
    for shadow_x in rng.uniform(-1, 1, 3):  # cast by vessels
        pixels *= 1 - 0.3 * np.exp(-(((x - shadow_x) / 0.012) ** 2)) * (depth > 0.2)
    speckle = rng.gamma(60, 1 / 60, pixels.shape)
    pixels = cv2.GaussianBlur(pixels, (0, 0), 0.8) * speckle
    pixels += rng.normal(0, 0.02, pixels.shape)
    top = bottom - thickness * (1 - pit)
    return BScan(pixels.clip(0, 1).astype(np.float32), top, bottom, np.zeros((height, width), bool))


def add_lesion(scan: BScan, kind: str, rng: np.random.Generator, severity: float = 1.0) -> BScan:
    """Return a copy of `scan` with one lesion, and with that lesion's mask.

    Args:
        scan: A healthy scan.
        kind: One of LESIONS.
        rng: Draws the lesion's position and texture.
        severity: In 0..1. It sets the lesion's size.
    """
    renderer = _LesionRenderer(scan, rng, severity)
    render_functions = {
        "cysts": renderer.add_cysts,
        "subretinal fluid": lambda: renderer.add_fluid_pocket(floor_height=0.12),
        "detachment": lambda: renderer.add_fluid_pocket(floor_height=0),
        "drusen": renderer.add_drusen,
        "exudates": renderer.add_exudates,
        "atrophy": renderer.add_atrophy,
        "membrane": renderer.add_membrane,
    }
    if kind not in render_functions:
        raise unknown_name_error("lesion", kind, LESIONS)
    return render_functions[kind]()


class _LesionRenderer:
    """Draws one lesion at a random position, with intensities and noise that it measures on the scan."""

    def __init__(self, scan: BScan, rng: np.random.Generator, severity: float) -> None:
        self._scan = scan
        self._rng = rng
        self._severity = severity
        height, self._width = scan.pixels.shape
        self._x = np.arange(self._width) + 0.5
        self._y = y = np.arange(height)[:, None] + 0.5
        self._thickness = float(np.median(scan.bottom - scan.top))
        self._center_x = self._width * rng.uniform(0.25, 0.75)
        self._radius = self._width * (0.03 + 0.13 * severity)

        is_retina = (y > scan.top) & (y < scan.bottom)
        is_vitreous = (y < scan.top - 3) & (y > scan.top - 3 - self._thickness / 2)
        dark_level, self._tissue_level, peak_level = np.quantile(scan.pixels[is_retina], [0.1, 0.6, 0.98])
        self._vitreous_level = np.median(scan.pixels[is_vitreous])
        self._fluid_level = self._vitreous_level + rng.uniform(0.1, 0.7) * (dark_level - self._vitreous_level)
        self._bright_level = self._tissue_level + (0.6 + 0.4 * severity) * (peak_level - self._tissue_level)
        self._noise_samples = (scan.pixels - cv2.blur(scan.pixels, (3, 3)))[is_retina]

    def add_cysts(self) -> BScan:
        thickness, severity = self._thickness, self._severity
        elevation = 0.7 * severity * thickness * self._create_dome(self._radius) ** 2
        swollen = _elevate_tissue(self._scan, elevation, self._scan.bottom - 0.25 * thickness, 0.6 * thickness)
        mask = self._draw_spots(swollen, 2 + round(6 * severity), (0.35, 0.6), 0.07 + 0.2 * severity)
        return self._fill_mask(swollen, mask, self._fluid_level)

    def add_exudates(self) -> BScan:
        severity = self._severity
        mask = self._draw_spots(self._scan, 3 + round(12 * severity), (0.3, 0.7), 0.035 + 0.04 * severity)
        return self._fill_mask(self._scan, mask, self._bright_level)

    def add_atrophy(self) -> BScan:
        scan, y, dome = self._scan, self._y, self._create_dome(self._radius)
        mask = (dome > 0) & (y > scan.bottom - 0.25 * self._thickness) & (y < scan.bottom - 0.05 * self._thickness)
        hypertransmission = 0.6 * (scan.pixels - self._vitreous_level) * np.sqrt(dome) * (y > scan.bottom)
        return self._fill_mask(replace(scan, pixels=scan.pixels + hypertransmission), mask, self._tissue_level)

    def add_membrane(self) -> BScan:
        thickness, dome = self._thickness, self._create_dome(2 * self._radius)
        ripple = 0.04 * self._severity * np.sin(self._x / self._width * self._rng.uniform(150, 250)) * (dome > 0)
        elevation = thickness * (0.4 * self._severity * dome + ripple)
        swollen = _elevate_tissue(self._scan, elevation, self._scan.bottom - 0.3 * thickness, 0.6 * thickness)
        mask = (dome > 0) & (np.abs(self._y - swollen.top + thickness * (0.05 - ripple)) < 0.03 * thickness)
        return self._fill_mask(swollen, mask, self._bright_level)

    def add_fluid_pocket(self, floor_height: float) -> BScan:
        """Add a dome of fluid whose floor is `floor_height` retinal thicknesses above the bottom surface."""
        elevation = self._thickness * (0.05 + 0.65 * self._severity) * self._create_dome(self._radius)
        floor = self._scan.bottom - floor_height * self._thickness
        mask = (self._y > floor - elevation) & (self._y < floor)
        return self._fill_mask(_elevate_tissue(self._scan, elevation, floor), mask, self._fluid_level)

    def add_drusen(self) -> BScan:
        bumps = np.cos((self._x - self._center_x) / self._width * self._rng.uniform(70, 120)).clip(0)
        elevation = self._thickness * (0.05 + 0.2 * self._severity) * bumps * (self._create_dome(self._radius) > 0)
        floor = self._scan.bottom
        mask = (self._y > floor - elevation) & (self._y < floor)
        elevated = _elevate_tissue(self._scan, elevation, floor, decay_height=self._thickness)
        return self._fill_mask(elevated, mask, self._tissue_level)

    def _create_dome(self, radius: float) -> np.ndarray:
        """Return a (W,) parabola that is 1 at the lesion's center and 0 from `radius` pixels away."""
        return (1 - ((self._x - self._center_x) / radius) ** 2).clip(0)

    def _draw_spots(self, scan: BScan, count: int, depth_range: tuple[float, float], radius: float) -> np.ndarray:
        """Return a mask of `count` ellipses. `depth_range` and `radius` are in retinal thicknesses."""
        mask = np.zeros(scan.pixels.shape, bool)
        for spot_x in (self._center_x + self._radius * self._rng.uniform(-0.7, 0.7, count)).astype(int):
            spot_y = scan.top[spot_x] + self._rng.uniform(*depth_range) * (scan.bottom[spot_x] - scan.top[spot_x])
            size = radius * self._rng.uniform(0.5, 1.2)
            offsets_x = (self._x - spot_x) / (0.11 * self._width * size)
            mask |= np.hypot(offsets_x, (self._y - spot_y) / (self._thickness * size)) < 1
        return mask & (self._y > scan.top + 0.08 * self._thickness)

    def _fill_mask(self, scan: BScan, mask: np.ndarray, intensity: float) -> BScan:
        alpha = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.5 + self._thickness / 100)
        fill = intensity + self._rng.choice(self._noise_samples, mask.shape)
        return replace(scan, pixels=(scan.pixels * (1 - alpha) + fill * alpha).clip(0, 1), lesion=mask)


def _elevate_tissue(
    scan: BScan, elevation: np.ndarray, floor: np.ndarray, ramp_height: float = 0, decay_height: float = np.inf
) -> BScan:
    """Move the tissue above a surface upward. All lengths are in pixels.

    Args:
        scan: The scan to warp.
        elevation: (W,) displacement.
        floor: (W,) depth of the surface.
        ramp_height: The height above `floor` from which tissue moves by the full `elevation`.
        decay_height: The scale of the displacement's exponential decay with height.
    """
    height, width = scan.pixels.shape
    heights = floor - np.arange(height)[:, None] - 0.5
    ramp = (heights / (ramp_height + elevation).clip(1e-3)).clip(0, 1)
    displacement = elevation * ramp * np.exp(-(heights - elevation).clip(0) / decay_height)
    columns, rows = np.meshgrid(np.arange(width, dtype=np.float32), np.arange(height, dtype=np.float32))
    source_rows = (rows + displacement).astype(np.float32)
    pixels = cv2.remap(scan.pixels.astype(np.float32), columns, source_rows, cv2.INTER_LINEAR)
    return replace(scan, pixels=pixels, top=scan.top - elevation * np.exp(-(floor - scan.top) / decay_height))
