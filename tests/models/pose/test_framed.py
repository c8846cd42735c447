import math

import numpy as np
import pytest
import torch

import capsnet
from capsnet import CapsnetError
from capsnet.data.catalogue.generated import faces
from capsnet.models.base import Batch
from capsnet.models.pose import Pose
from capsnet.models.pose import framed as pose_model
from capsnet.models.pose.framed_losses import route_with_loss
from capsnet.models.pose.options import PoseOptions
from capsnet.nn.geometric.poses import centres


def create(shape=(1, 20, 20), **options):
    return Pose(shape, 3, PoseOptions(**{"width": 2, "frames": 8, "decoder_widths": (8,)} | options), "auto")


def test_a_quarter_turn_turns_the_poses_and_keeps_the_lengths_before_any_training():
    model, x = create().double().eval(), torch.rand(2, 1, 20, 31, dtype=torch.float64)
    before, after = model.locate(x), model.locate(x.rot90(1, (2, 3)))
    torch.testing.assert_close((after["angle"] - before["angle"]) % 360, torch.full_like(before["angle"], 90))
    torch.testing.assert_close((after["x"], after["y"]), (before["y"], 31 - before["x"]))
    torch.testing.assert_close((after["scale"], after["length"]), (before["scale"], before["length"]))


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 40), (3, 100, 90)])
@pytest.mark.parametrize("target", [torch.tensor([2]), torch.tensor([[1.0, 0, 1]]), torch.zeros(1, 3)])
def test_any_picture_with_any_number_of_labels_gives_finite_gradients(shape, target):
    model, x = create(shape, clutter=0.99), torch.rand(1, *shape)
    model.training_loss(Batch(x=x, clean=x, target=target), 0.01).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("parts", [0, 4])
def test_it_trains_in_mixed_precision_and_keeps_poses_in_float32(parts):
    model, x = create(parts=parts), torch.rand(2, 1, 20, 20)
    batch = Batch(x=x, clean=x, target=torch.tensor([0, 2]), annotations={"parts": 1 + torch.rand(2, 4, 4)})
    with torch.autocast("cpu", torch.bfloat16):
        loss, output = model.training_loss(batch, 0.01), model(x)
    loss.backward()
    assert output.poses.dtype == torch.float32
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("side", [28, 48, 200])
@pytest.mark.parametrize("field", [6, 12, 30])
def test_a_child_sees_no_more_than_the_field_that_was_asked_for(side, field):
    assert field / 2 < create((1, side, side), field=field).detector.field <= field


def test_white_paper_counts_as_empty_canvas():
    model, x = create().eval(), torch.ones(4, 1, 20, 20)
    x[..., 6:14, 8:11] = torch.rand(4, 1, 8, 3)
    model.standardise_like(x)
    assert not model.standardised(x)[..., :5, :].any()
    assert model.draw(x, move=(100, 0)).eq(1).all()


def test_the_middle_layer_is_taught_where_the_parts_lie_in_the_view_that_it_is_shown(monkeypatch):
    source, model, taught, views = faces.faces(4), create((1, 48, 48), parts=4, field=12), [], []
    x, parts = torch.from_numpy(source.items.blocks[0])[:, None] / 255, torch.from_numpy(source.annotations["parts"])
    model.detector.layers.register_forward_pre_hook(lambda _, inputs: views.extend(inputs))
    monkeypatch.setattr(
        pose_model,
        "route_with_loss",
        lambda *given, **named: taught.append(given[2]) or route_with_loss(*given, **named),
    )
    model.training_loss(Batch(x=x, clean=x, target=torch.arange(16) % 3, annotations={"parts": parts}), 0)
    right, down = centres((56, 56), 1, x)
    at_x, at_y, _, _, log_scale = taught[0][..., None, None].unbind(2)
    near_a_part = (torch.hypot(right - at_x, down - at_y) < 6.5 * log_scale.exp() + 2).any(1, keepdim=True)
    assert (views[0].abs() * ~near_a_part).sum() < 0.001 * views[0].sum()
    assert [trace.couplings.shape[2:] for trace in model.trace(x[:1])] == [(1568, 4), (4, 3)]
    assert model.locate_parts(x[:2])["x"].shape == (2, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (1, 50)}, "places and turns in a plane, and these are signals of 50"),
        ({"shape": (1, 8, 8, 8)}, "volumes of 8×8×8"),
        ({"routing": "dynamic"}, "cannot route by 'dynamic'"),
        ({"leaky": True}, "no option leaky"),
        ({"class_dim": 5}, "class_dim must be over 5"),
    ],
)
def test_impossible_models_are_refused(arguments, message):
    with pytest.raises(CapsnetError, match=message):
        create(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"model_options": {"parts": 4}}, "this data has none"), ({"rotate": 180}, "--rotate would teach it wrong poses")],
)
def test_training_that_cannot_teach_poses_is_refused(options, message):
    data = np.zeros((30, 12, 12), np.uint8) + np.arange(30, dtype=np.uint8)[:, None, None], np.arange(30) % 2
    with pytest.raises(CapsnetError, match=message):
        capsnet.train(data, model="pose", steps=1, verbose=False, **options)


@pytest.mark.parametrize("amounts", [{"zoom": 0}, {"move": 3}, {"turn": math.nan}, {"turn": "left"}])
def test_impossible_amounts_are_refused(amounts):
    with pytest.raises(CapsnetError, match="draw needs"):
        create().draw(torch.zeros(1, 1, 20, 20), **amounts)
