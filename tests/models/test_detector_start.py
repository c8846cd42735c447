"""The weights that a new detector starts from."""

import pytest
import torch
from PIL import Image, ImageDraw

import capsnet
from capsnet.models.detection.pretrained import load_pretrained
from capsnet.tasks import get_task
from capsnet.tasks.detection.search import find_objects


def started(name="voting", channels=3, **options):
    model = capsnet.create_model(name, input_shape=(channels, 80, 80), num_classes=1, **options)
    get_task("detection").initialise(model)
    return model.eval()


@pytest.mark.parametrize("options", [{}, {"channels": 1}, {"slender": True}, {"outlines": "touching"}], ids=str)
def test_it_finds_a_plain_shape_before_any_training(options):
    image = Image.new("RGB" if options.get("channels", 3) == 3 else "L", (120, 96), "#999")
    ImageDraw.Draw(image).ellipse((50, 30, 81, 43), "#222")
    (row,) = find_objects(
        started(symmetry=2, zoom=1.5, **options), image.rotate(30, center=(66, 37), fillcolor="#999"), 0.5
    ).rows
    assert row[:2] == pytest.approx([66, 37], abs=1)
    assert row[2:5] == pytest.approx([30, 32, 14], abs=6)  # the labels then teach the exact angle and size


@torch.no_grad()
def test_plain_filters_and_grey_ones_compute_what_the_stored_ones_do():
    x = torch.randn(1, 1, 32, 40)
    expected = started().trunk(x.expand(-1, 3, -1, -1))
    for model in (started("centernet", 1), started(channels=1, symmetry=0), started(channels=1)):
        torch.testing.assert_close(model.trunk(x), expected, atol=1e-3, rtol=1e-4)
    upright, turned = (started(symmetry=symmetry).voter.vote(expected) for symmetry in (0, 2))
    torch.testing.assert_close(
        (upright.votes[:, :2], upright.logits), (turned.votes[:, :2], turned.logits), atol=1e-3, rtol=0
    )


def test_heads_that_it_lacks_keep_their_own_weights():
    model = capsnet.create_model("voting", input_shape=(1, 80, 80), num_classes=5, keypoints=3, detail=2, symmetry=6)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    load_pretrained(model)
    assert torch.equal(model.refiner.weight[..., 9:], before["refiner.weight"][..., 9:])
    assert torch.equal(model.decoder.head.weight[4:], before["decoder.head.weight"][4:])
    assert not any(torch.equal(weight, before[name]) for name, weight in model.named_parameters())


@pytest.mark.parametrize("options", [{"start": "random"}, {"width": 8}], ids=str)
def test_a_random_start_keeps_its_weights_and_learns_faster_for_longer(options):
    model = started(**options)
    assert not model.refiner.bias.any()
    assert (model.recipe.pretrained, model.recipe.learning_rate) == (False, 0.01)
    assert (started().recipe.pretrained, started().recipe.learning_rate) == (True, 0.004)


def test_a_created_model_has_the_recipe_of_the_weights_that_it_holds():
    sizes = {"input_shape": (3, 80, 80), "num_classes": 1}
    plain, pretrained = (capsnet.create_model("voting", pretrained=asked, **sizes) for asked in (False, True))
    assert (plain.recipe.pretrained, plain.recipe.learning_rate) == (False, 0.01)
    assert pretrained.recipe == started().recipe
    torch.testing.assert_close(pretrained.trunk.state_dict(), started().trunk.state_dict())
    with pytest.raises(capsnet.CapsnetError, match="Leave their width and start out"):
        capsnet.create_model("voting", pretrained=True, width=8, **sizes)
