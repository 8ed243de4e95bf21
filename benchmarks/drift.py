"""The drift test's rates on random batches, for a run that was trained on HAM10000.

Only the groups with an odd CRC-32 are used, since the others served to choose the test's design.
"""

import argparse
import io
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import melaflow
from melaflow.evaluation.drift import compare_with_reference
from melaflow.model.drift_reference import DriftReference, extract_thumbnail_features
from melaflow.sources.stream import list_image_locations, read_pixels
from melaflow.training.examples import RowReader

BATCH_SIZES = (10, 20, 50, 1000)
REFERENCE_COUNT = 20
BATCHES_PER_REFERENCE = 25
SMALL_REFERENCE_SIZE = 100

type ImageSet = tuple[torch.Tensor, pd.Series]
"""The features and the group of each image."""


def list_images(source: str) -> pd.DataFrame:
    locations = list_image_locations([source])
    ids = [Path(location).stem for location in locations]
    return pd.DataFrame({"location": locations, "group": ids}, ids)


def select_held_out(table: pd.DataFrame) -> pd.DataFrame:
    return table[[zlib.crc32(group.encode()) % 2 == 1 for group in table["group"]]]


def recompress_image(pixels: np.ndarray) -> np.ndarray:
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", quality=75)
    return np.asarray(Image.open(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("run", "ham10000", "isic2017", "msk", "milk10k"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    model, generator = melaflow.load(arguments.run), np.random.default_rng(0)

    def extract_features(table: pd.DataFrame, is_recompressed: bool = False) -> torch.Tensor:
        images = [image.pixels for image in read_pixels(table["location"], model.image_size)]
        pixels = np.stack([*map(recompress_image, images)] if is_recompressed else images)
        reader = RowReader((pixels, np.arange(len(pixels))))
        return extract_thumbnail_features(model.network.member_list[0], reader)

    home = pd.read_parquet(Path(arguments.run, "split.parquet")).set_index("image_id")
    home["location"] = list_images(arguments.ham10000)["location"]
    validation = home[home["split"] == "validation"]
    test = select_held_out(home[home["split"] == "test"])
    milk = pd.read_csv(
        Path(arguments.milk10k, "MILK10k_Training_Metadata.csv"), index_col="isic_id"
    )
    milk = milk.assign(location=list_images(arguments.milk10k)["location"], group=milk["lesion_id"])
    others = {
        "ISIC 2017": list_images(arguments.isic2017),
        "MSK": list_images(arguments.msk),
        **{f"MILK10k, {kind}": rows for kind, rows in milk.groupby("image_type")},
    }
    tables = {"test": test, "test, melanomas": test[test["label"] == 1]}
    tables |= {f"test, {source}": rows for source, rows in test.groupby("source")}
    tables |= {name: select_held_out(rows) for name, rows in others.items()}
    sets = {name: (extract_features(rows), rows["group"]) for name, rows in tables.items()}
    sets["test, JPEG quality 75"] = extract_features(test, is_recompressed=True), test["group"]

    results = []

    def measure_rates(label: str, reference: DriftReference, sets: dict[str, ImageSet]) -> None:
        for name, (features, groups) in sets.items():
            embeddings = reference(features).numpy()
            for size in [s for s in BATCH_SIZES if s <= len(groups)] * BATCHES_PER_REFERENCE:
                rows = generator.permutation(len(groups))[:size]
                result = compare_with_reference(reference, embeddings[rows], groups.array[rows])
                is_drift = result.status == "drift"
                results.append((f"{name} ({len(groups)})", label, size, 100 * is_drift))

    features, reference = extract_features(validation), DriftReference()
    for reference_size in [len(validation), SMALL_REFERENCE_SIZE] * REFERENCE_COUNT:
        rows = generator.permutation(len(validation))[:reference_size]
        reference.fit(features[rows], validation.iloc[rows])
        measure_rates(str(reference_size), reference, sets)
    # As after adapt: the reference is 100 of a clinic's images, and the batches are its others.
    for name in [*others] * REFERENCE_COUNT:
        features, groups = sets[name]
        rows, rest = np.split(generator.permutation(len(groups)), [SMALL_REFERENCE_SIZE])
        reference.fit(features[rows], pd.DataFrame({"source": name, "group": groups.array[rows]}))
        measure_rates("own", reference, {f"{name}, adapted": (features[rest], groups.iloc[rest])})
    table = pd.DataFrame(results, columns=["images", "reference", "batch", "percent"])
    print(table.pivot_table("percent", "images", ["reference", "batch"]).round(1).to_string())


if __name__ == "__main__":
    main()
