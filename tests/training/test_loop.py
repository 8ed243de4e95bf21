import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from melaflow import Refusal, events
from melaflow.store import open_cache_store
from melaflow.training.augment import Augmentation, augment_batch
from melaflow.training.examples import Examples, RowReader, sample_epoch_order
from melaflow.training.geometry import to_images, warp_images
from melaflow.training.loop import Recipe, fit_network


class TinyNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))

    def forward(self, images):
        features = self.body(images)
        return self.head(features), features


def compute_cross_entropy(outputs, classes):
    return F.cross_entropy(outputs[0].float(), classes)


def train_tiny_network(objective=compute_cross_entropy, data_hash="data", seed=0, frozen=False):
    """33 images in batches of 8, which leaves a last batch of one."""
    classes = torch.arange(33) % 2
    pixels = np.random.default_rng(0).integers(0, 100, (33, 16, 16, 3), np.uint8)
    pixels[classes.numpy() == 1, :, :, 0] += 150
    examples = Examples(
        pixels=RowReader((pixels, np.arange(33))), classes=classes, checkpoint_inputs=[data_hash]
    )
    network = TinyNetwork()
    network.body.requires_grad_(not frozen)
    recipe = Recipe(
        size=16, early_sizes=(8, 12), epochs=6, batch_size=8, seed=seed, learning_rate=0.05
    )
    return fit_network("tiny", network, objective, examples, recipe), network.state_dict()


def interrupt_in_epoch_4():
    calls = iter(range(17))

    def objective(outputs, classes):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return compute_cross_entropy(outputs, classes)

    with pytest.raises(KeyboardInterrupt):
        train_tiny_network(objective)


def test_the_loss_decreases_and_the_seed_determines_the_result():
    losses, weights = train_tiny_network()
    assert losses[-1] < losses[0] / 2
    open_cache_store().delete_directory("checkpoints")
    torch.testing.assert_close(train_tiny_network()[1], weights, rtol=0, atol=0)
    assert train_tiny_network(seed=1)[0] != losses


def test_resuming_from_a_checkpoint_gives_identical_weights():
    expected = train_tiny_network()
    open_cache_store().delete_directory("checkpoints")
    interrupt_in_epoch_4()
    emitted = []
    with events.add_listener(emitted.append):
        torch.testing.assert_close(train_tiny_network(), expected, rtol=0, atol=0)
    assert [e.text for e in emitted if e.kind == "note"] == ["tiny resumes after epoch 3 of 6."]


@pytest.mark.parametrize(
    ("epochs", "expected"), [(1, [16]), (2, [12, 16]), (6, [8, 8, 12, 12, 16, 16])]
)
def test_progressive_resizing_ends_at_full_size(epochs, expected):
    pixels = RowReader((np.zeros((2, 16, 16, 3), np.uint8), np.arange(2)))
    network, sizes = TinyNetwork(), []
    network.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[-1]))
    recipe = Recipe(
        size=16, early_sizes=(8, 12), epochs=epochs, batch_size=2, seed=0, learning_rate=0.05
    )
    examples = Examples(pixels=pixels, classes=torch.arange(2))
    fit_network("tiny", network, compute_cross_entropy, examples, recipe)
    assert sizes == expected


def test_the_final_checkpoint_prevents_retraining():
    expected = train_tiny_network()
    torch.testing.assert_close(train_tiny_network(objective=None), expected, rtol=0, atol=0)


@pytest.mark.parametrize("change", ["other data", "frozen layers", "damaged checkpoint"])
def test_training_restarts_without_a_matching_intact_checkpoint(change):
    interrupt_in_epoch_4()
    if change == "damaged checkpoint":
        (key,) = open_cache_store().list("checkpoints")
        open_cache_store().write(key, open_cache_store().read(key)[:-9])
    emitted = []
    with events.add_listener(emitted.append):
        train_tiny_network(
            data_hash="new" if change == "other data" else "data", frozen="frozen" in change
        )
    assert emitted[0].kind == "progress"
    assert emitted[0].done == 0


def test_a_loss_that_turns_nan_stops_the_run():
    with pytest.raises(Refusal, match="loss of tiny turned NaN in epoch 1"):
        train_tiny_network(
            lambda outputs, classes: compute_cross_entropy(outputs, classes) * torch.nan
        )


def test_running_out_of_memory_names_the_setting():
    with pytest.raises(Refusal, match=r"Training tiny ran out of memory\. Lower batch_size"):
        train_tiny_network(lambda *_: torch.empty(2**58))


def test_batches_are_stratified_by_class():
    classes, generator = (torch.arange(640) >= 64).long(), torch.Generator().manual_seed(0)
    unbalanced = sample_epoch_order(classes, 640, 0, generator)
    assert sorted(unbalanced.tolist()) == list(range(640))
    assert (classes[unbalanced].reshape(-1, 32) == 0).sum(1).min() >= 2
    assert (classes[sample_epoch_order(classes, 640, 0.5, generator)] == 0).sum() == 160


def test_balanced_sources_have_equal_prevalence_and_every_row_is_still_drawn():
    # By source, the rows of melanoma and of two other diagnoses. The last has no melanoma.
    counts = torch.tensor([[100, 150, 50], [10, 900, 90], [0, 100, 0]]).flatten()
    strata = torch.arange(9).repeat_interleave(counts)
    classes, sources, generator = strata % 3, strata // 3, torch.Generator().manual_seed(0)
    plain = sample_epoch_order(classes, 20_000, 0.5, generator)
    order = sample_epoch_order(classes, 20_000, 0.5, generator, sources)
    first, second = ((classes[order][sources[order] == s] == 0).numpy().mean() for s in (0, 1))
    assert first == pytest.approx(second, abs=0.002)
    assert abs((classes[order] == 0).sum() - (classes[plain] == 0).sum()) <= 2
    assert len(order.unique()) == len(classes)


def test_an_image_and_its_mask_get_the_same_transform():
    mask = torch.zeros(1, 1, 32, 32)
    mask[..., 5:14, 9:25] = 1
    pixels = (mask[:, 0, :, :, None] * 255).byte().expand(16, -1, -1, 3)
    windows = torch.tensor([0.0, 0.0, 1.0]).expand(16, 3)
    parameters = Augmentation(jitter=0, channel_gain=0, erase_size=0).sample(
        windows, torch.Generator().manual_seed(0)
    )
    images = augment_batch(pixels, parameters, 32)
    torch.testing.assert_close(
        images[:, :1], warp_images(mask.expand(16, -1, -1, -1), parameters.transforms, 32)
    )
    assert (images - to_images(pixels)).abs().mean((1, 2, 3)).min() > 0.01
