"""What the two designs of the pose model share, and the choice between them."""

import math
from numbers import Real
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from capsnet.errors import CapsnetError
from capsnet.models.classifier import CapsuleModel
from capsnet.models.pose import scenes
from capsnet.models.pose.options import PoseOptions, resolve
from capsnet.nn.geometric.decoder import PoseDecoder
from capsnet.nn.geometric.poses import Placed, make_poses, to_placements


class Pose(CapsuleModel):
    """Finds objects at any turn and size, on any ground, and gives each one's angle, position and scale. Images only.

    Making one gives a `VotingPose`, or a `FramedPose` if the options describe a detector of parts.
    """

    Options = PoseOptions
    geometric = True
    free_options = ("upright", "looks", "window", "objects", "grounds", "replay", "distortion")

    is_framed: ClassVar[bool]
    decoder: PoseDecoder | None

    def __new__(cls, input_shape: Any = None, num_classes: Any = None, options: Any = None, *_: Any, **__: Any) -> Self:
        design: Any = cls
        if cls is Pose:
            design = next(one for one in Pose.__subclasses__() if one.is_framed == options.is_framed)
        return super().__new__(design)

    def __init__(self, input_shape: tuple[int, ...], num_classes: int, options: PoseOptions, backend: str) -> None:
        super().__init__(input_shape, num_classes, resolve(options, input_shape), backend)

    @torch.no_grad()
    def standardise_like(self, x: Tensor) -> None:
        """Bring the empty canvas to 0, in place of the mean."""
        super().standardise_like(x)
        self.input_mean.copy_(scenes.empty_canvas(x))
        if self.decoder is not None:
            self.decoder.background.copy_(self.input_mean)

    def locate(self, x: Tensor) -> dict[str, Tensor]:
        """Each class's "angle", "x", "y", "scale" and "length", (B, J), in images of any size."""
        output = self(x)
        return by_name(Placed.from_capsules(output.poses).poses, x) | {"length": output.lengths}

    def locate_parts(self, x: Tensor) -> dict[str, Tensor]:
        """As `locate`, for the middle layer: (B, parts)."""
        raise CapsnetError("This model has no middle layer. Train one with --model-options.parts.")

    def draw(
        self,
        x: Tensor,
        *,
        upright: bool = False,
        turn: float = 0.0,
        move: tuple[float, float] = (0.0, 0.0),
        zoom: float = 1.0,
        classes: Tensor | None = None,
    ) -> Tensor:
        """Draw each image's object again, at another pose, on a canvas of the same size.

        Args:
            upright: first take its own turn away.
            turn: degrees counter-clockwise, about its centre.
            move: pixels to the right and down.
            zoom: multiplies its size.
            classes: what to draw, as indices (B,) or a multi-hot (B, J). By default, the longest capsule.
        """
        amounts = [turn, zoom, *move] if isinstance(move, tuple | list) else []
        if len(amounts) != 4 or not all(isinstance(one, Real) and math.isfinite(one) for one in amounts) or zoom <= 0:
            raise CapsnetError(
                "draw needs turn in degrees, move as (right, down) in pixels and zoom above 0, "
                f"and got {turn!r}, {move!r} and {zoom!r}."
            )
        output = self(x)
        objects = Placed.from_capsules(output.poses)
        right, down, cos, sin, log_scale = objects.poses.unbind(-1)
        radians = (torch.zeros_like(cos) if upright else torch.atan2(sin, cos)) + math.radians(turn)
        poses = make_poses(right + move[0], down + move[1], radians, log_scale + math.log(zoom))
        chosen = output.lengths.argmax(1) if classes is None else classes
        return self.decode(objects._replace(poses=poses).capsules(), chosen, x.shape[2:])

    def _add_decoder(self) -> None:
        options = self.options
        if options.decoder:
            self.decoder = PoseDecoder(
                self.num_classes, options.class_dim, self.input_shape, hidden=options.decoder_widths
            )

    def _check_input(self, x: Tensor) -> None:
        """Any height and width will do."""
        if isinstance(x, Tensor) and x.ndim == 4 and x.shape[1] == self.input_shape[0] and min(x.shape[2:]) > 0:
            x = x[:, :, :1, :1].expand(-1, *self.input_shape)
        super()._check_input(x)


def by_name(poses: Tensor, x: Tensor) -> dict[str, Tensor]:
    return dict(zip(("angle", "x", "y", "scale"), to_placements(poses, x.shape[2:]).unbind(-1), strict=True))
