"""A t-SNE projection of a classifier's features, as in the CovD paper's Figure 5."""

import numpy as np
import torch
import torch.nn.functional as F

from melaflow.resource_errors import translate_resource_errors
from melaflow.training.classifier import Classifier
from melaflow.training.examples import RowReader
from melaflow.training.geometry import resize_images, to_images
from melaflow.training.hardware import create_autocast, get_device

_ROWS_PER_CLASS = 150


def sample_rows(labels: np.ndarray) -> np.ndarray:
    """The indexes of a fixed sample, so that projections of it can be compared."""
    order = np.random.default_rng(0).permutation(len(labels))
    return np.concatenate([order[labels[order] == label][:_ROWS_PER_CLASS] for label in (0, 1)])


@translate_resource_errors(oom_message="The backbone ran out of memory. Lower image_size.")
def project_features(classifier: Classifier, pixels: RowReader) -> list[list[float]]:
    from sklearn.manifold import TSNE

    classifier.to(get_device()).eval()
    with torch.no_grad(), create_autocast():
        images = map(to_images, pixels.iterate_sequentially(16))
        batches = [classifier(resize_images(batch, classifier.size))[1] for batch in images]
    features = F.normalize(torch.cat(batches).float().nan_to_num()).cpu().numpy()
    perplexity = min(30, (len(features) - 1) / 3)
    tsne = TSNE(perplexity=perplexity, max_iter=400, init="random", random_state=0)
    return tsne.fit_transform(features).astype(float).round(2).tolist()
