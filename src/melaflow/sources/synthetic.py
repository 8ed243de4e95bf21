"""A small synthetic data set that resembles dermoscopy and contains no patient data."""

import csv
from pathlib import Path

import numpy as np
from PIL import Image

SOURCE = "synthetic"
_WIDTH, _HEIGHT = 160, 120
# Lesions take these diagnoses in turn, so that every size of data set has the same mix.
_CYCLE = ("mel", "nv", "bkl", "nv", "mel", "nv", "bcc", "nv", "mel", "nv")
_BROWN = (135, 90, 65)
_COLORS = {"mel": _BROWN, "nv": _BROWN, "bkl": (160, 125, 80), "bcc": (190, 115, 120)}
_SITES = ("back", "chest", "face", "lower extremity", "upper extremity", "unknown")


def generate_dataset(directory: Path, *, lesions: int = 240, seed: int = 0) -> None:
    """Write images, masks and a table. More lesions with the same seed give a superset."""
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    with (directory / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image_id", "lesion_id", "dx", "dx_type", "age", "sex", "site", "source"])
        for number in range(lesions):
            random = np.random.default_rng([seed, number])
            diagnosis = _CYCLE[number % len(_CYCLE)]
            lesion_id = f"SYN{seed}_{number:06}"
            biopsied = diagnosis != "nv" or random.random() < 0.4
            metadata = [
                "histo" if biopsied else "follow_up",
                5 * random.integers(4, 18),
                random.choice(["female", "male"]),
                random.choice(_SITES),
            ]
            # The two ranges overlap, so that no classifier can be perfect.
            atypia = np.clip(random.normal(0.75 if diagnosis == "mel" else 0.2, 0.17), 0, 1)
            for view in range(1 + (random.random() < 0.2)):
                lesion = np.random.default_rng([seed, number, 1])
                pixels, mask = _render_view(diagnosis, atypia, lesion, camera=random)
                image_id = f"{lesion_id}_{view}"
                Image.fromarray(pixels).save(directory / "images" / f"{image_id}.jpg", quality=90)
                Image.fromarray(mask).save(directory / "masks" / f"{image_id}_segmentation.png")
                table.writerow([image_id, lesion_id, diagnosis, *metadata, SOURCE])


def _render_view(
    diagnosis: str, atypia: float, lesion: np.random.Generator, camera: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pixels and mask of one view. Atypia makes a lesion ragged, blotchy and blue-black."""
    frame = np.arange(_WIDTH) - _WIDTH / 2 + 1j * (np.arange(_HEIGHT)[:, None] - _HEIGHT / 2)
    center = complex(*camera.uniform(-10, 10, 2))
    pose = np.exp(2j * np.pi * camera.random()) / camera.uniform(0.9, 1.1)
    position = ((frame - center) * pose / lesion.uniform(24, 40)).astype(np.complex64)

    angle = np.angle(position)
    border = 1 + sum(
        lesion.uniform(0, 0.1 + 0.35 * atypia) / lobes * np.cos(lobes * angle + 7 * lesion.random())
        for lobes in (2, 3, 5, 8)
    )
    depth = border - np.abs(position)
    blotches = sum(
        np.cos(position.real * x_frequency + position.imag * y_frequency + phase)
        for x_frequency, y_frequency, phase in lesion.normal(0, 4, (5, 3)).tolist()
    )
    veil = (atypia * np.clip(0.75 + 0.25 * blotches, 0, 1))[..., None]
    pigment = (_COLORS[diagnosis] + lesion.normal(0, 5, 3)) * (1 - veil) + veil * [35, 40, 70]
    skin = np.array([222, 180, 165]) * lesion.uniform(0.9, 1.05) + lesion.normal(0, 3, 3)
    opacity = np.clip(0.5 + 5 * depth, 0, 1)[..., None]

    noise = Image.fromarray(camera.normal(0, 4, (_HEIGHT // 4, _WIDTH // 4)).astype(np.float32))
    texture = np.asarray(noise.resize((_WIDTH, _HEIGHT), Image.Resampling.BICUBIC))
    light = camera.uniform(0.95, 1.05) - 0.15 * (np.abs(frame) / 100) ** 2
    pixels = (skin + opacity * (pigment - skin)) * light[..., None] + texture[..., None]
    return pixels.clip(0, 255).astype(np.uint8), depth > 0
