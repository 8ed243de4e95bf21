import pytest
import safetensors.torch
import timm
import torch
from timm.models.res2net import Bottle2neck

from melaflow import Refusal
from melaflow.training import backbones, weights
from melaflow.training.classifier import Classifier, list_progressive_sizes, validate_backbone
from melaflow.training.geometry import stack_symmetries
from melaflow.training.inference import optimize_for_inference


@pytest.mark.parametrize("name", ["resnest14d", "test_convnext", "test_vit"])
def test_the_faster_layers_match_timm_in_values_and_gradients(name):
    torch.manual_seed(0)
    optimized = backbones.create_backbone(name, 64).double().to(memory_format=torch.channels_last)
    size_options = {"img_size": 64} if name == "test_vit" else {}
    reference = timm.create_model(name, num_classes=0, **size_options).double()
    assert list(map(type, optimized.modules())) != list(map(type, reference.modules()))
    for parameter in optimized.parameters():
        if parameter.ndim == 1:  # Some start at zero, which would hide whole blocks.
            parameter.data.uniform_(0.5, 1.5)
    reference.load_state_dict(optimized.state_dict())
    images = torch.rand(4, 3, 64, 64 if size_options else 96).double()
    direction = torch.randn(4, optimized.head_hidden_size)
    results = []
    for model in (optimized, reference):
        features = model(images)
        results.append(
            [features, torch.autograd.grad((features * direction).sum(), model.parameters())]
        )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "name", ["resnest14d", "resnet18", "test_convnext", "test_vit", "tf_efficientnetv2_b0"]
)
def test_optimizing_for_inference_preserves_the_outputs(name):
    torch.manual_seed(0)
    classifier, images = Classifier(name, 2, 32), torch.rand(4, 3, 32, 32)
    classifier(images)
    folded = optimize_for_inference(classifier.eval(), copy=True)
    has_batch_norms = any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    assert has_batch_norms == ("efficientnet" in name)
    torch.testing.assert_close(folded.cpu()(images), classifier(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["test_convnext", "test_vit", "test_efficientnet", "test_resnet"])
def test_every_backbone_family_is_symmetry_invariant_and_has_heat_maps(name):
    torch.manual_seed(0)
    classifier, image = Classifier(name, 3, 64).eval(), torch.rand(1, 3, 64, 64)
    logits, _, _ = classifier.classify_views(stack_symmetries(stack_symmetries(image, 8)[:, 0], 8))
    torch.testing.assert_close(logits, logits[:1].expand(8))
    assert classifier.compute_heat_maps(image).shape == (1, 1, 64, 64)
    assert classifier.extract_early_features(image).ndim == 2


@pytest.mark.parametrize("pretrained", [True, False])
def test_only_pretrained_first_layers_are_frozen(pretrained):
    classifier = Classifier(weights.UNET_ENCODER, 2, 32)
    file = weights.locate_weights(weights.UNET_ENCODER, "pretrained" if pretrained else "none")
    classifier.load_pretrained(file, freeze_first_layers=True)
    classifier(torch.rand(2, 3, 32, 32))[0].sum().backward()
    frozen = {name.split(".")[1] for name, p in classifier.named_parameters() if p.grad is None}
    assert frozen == ({"conv1", "bn1", "layer1"} if pretrained else set())


def test_a_backbone_without_layer_groups_has_no_frozen_layers():
    model = backbones.create_backbone("rdnet_tiny", 32)
    with pytest.raises(AssertionError):  # timm has no coarse groups for this family
        model.group_matcher(coarse=True)
    backbones.freeze_first_layers(model)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_weights_directory_is_equivalent_to_hugging_face(tmp_path):
    name = weights.UNET_ENCODER
    downloaded = weights.locate_weights(name, "pretrained")
    (tmp_path / f"{name}.safetensors").symlink_to(downloaded)
    assert weights.verify_weights([name], str(tmp_path)) == weights.verify_weights(
        [name], "pretrained"
    )
    model = backbones.create_backbone(name, 32, weights.locate_weights(name, str(tmp_path)))
    assert torch.equal(model.conv1.weight, safetensors.torch.load_file(downloaded)["conv1.weight"])


def test_unavailable_weights_are_refused_with_the_remedy(tmp_path):
    with pytest.raises(Refusal, match=r"holds no resnet18\.safetensors.*weights=none"):
        weights.verify_weights(["resnet18"], str(tmp_path))
    (tmp_path / "resnet18.safetensors").write_text("<html>Sign in</html>")
    with pytest.raises(Refusal, match="truncated or not in safetensors format"):
        weights.verify_weights(["resnet18"], str(tmp_path))
    safetensors.torch.save_file({"other": torch.ones(1)}, tmp_path / "resnet18.safetensors")
    with pytest.raises(Refusal, match="doesn't hold the weights of resnet18"):
        weights.verify_weights(["resnet18"], str(tmp_path))
    with pytest.raises(Refusal, match="can't be downloaded"):
        weights.verify_weights(["resnet200"], "pretrained")  # timm has none for it.


def test_an_unknown_backbone_is_refused_with_the_nearest_name():
    with pytest.raises(Refusal, match="Did you mean 'resnest14d'"):
        weights.verify_weights(["resnest14"], "none")


def test_folding_skips_a_backbone_whose_layers_are_registered_out_of_order():
    torch.manual_seed(0)
    network = timm.models.ResNet(Bottle2neck, (1, 1, 1, 1), base_width=8)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.weight.data.uniform_(0.5, 1.5)
    images = torch.rand(2, 3, 32, 32)
    folded = optimize_for_inference(network.eval(), copy=True).cpu()
    torch.testing.assert_close(folded(images), network(images), atol=1e-4, rtol=1e-4)


def test_a_backbone_that_rejects_the_image_size_is_refused():
    with pytest.raises(Refusal, match=r"inception_v3 can't be used at 64 pixels.*image_size"):
        validate_backbone("inception_v3", 64)


@pytest.mark.parametrize(
    ("backbone", "size", "expected"),
    [
        ("test_resnet", 224, (96, 128, 192)),
        ("test_resnet", 48, (48, 48, 48)),
        ("vit_tiny_patch16_224", 160, ()),
        ("inception_v3", 128, (96,)),
    ],
)
def test_progressive_resizing_uses_only_sizes_that_the_backbone_accepts(backbone, size, expected):
    assert list_progressive_sizes(Classifier(backbone, 2, size)) == expected
