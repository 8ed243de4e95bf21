"""A training step with mining and the CovD loss, against the same step without them."""

from collections.abc import Callable

import torch

from benchmarks.timing import measure_median_seconds
from melaflow.covd.settings import CovdSettings
from melaflow.covd.step import build_objective
from melaflow.training.classifier import Classifier
from melaflow.training.cuda_graph import CudaGraphStep
from melaflow.training.hardware import create_autocast, get_device

ON_GPU = get_device().type == "cuda"
BATCH_SIZE, STEP_COUNT = (64, 20) if ON_GPU else (32, 1)


def build_workload(classifier: Classifier, loss: str) -> Callable[[], None]:
    images = torch.rand(BATCH_SIZE, 3, 224, 224, device=get_device())
    classes = torch.arange(BATCH_SIZE) % 7
    objective = build_objective(classes, CovdSettings.parse({"covd_loss": loss}))
    optimizer = torch.optim.AdamW(classifier.parameters(), 1e-5, fused=True, capturable=ON_GPU)
    targets = classes.to(get_device())

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        with create_autocast():
            value = objective(classifier(batch), targets)
        value.backward()
        optimizer.step()

    run_step = CudaGraphStep(step) if ON_GPU else step

    def run_steps() -> None:
        for _ in range(STEP_COUNT):
            run_step(images)

    return run_steps


if __name__ == "__main__":
    network = Classifier("resnest14d", 7, 224).to(get_device(), memory_format=torch.channels_last)
    with_loss, without_loss = measure_median_seconds(
        build_workload(network, "covd_contrastive"), build_workload(network, "none"), repeats=9
    )
    scale = 1000 / STEP_COUNT
    print(
        f"Step of {BATCH_SIZE} images, {get_device()}: {without_loss * scale:.2f} ms without the "
        f"embedding loss, {with_loss * scale:.2f} ms with it, {with_loss / without_loss - 1:+.1%}"
    )
