"""The model whose capsules say where an object lies, how it is turned and how large it is."""

from capsnet.models.pose.framed import FramedPose
from capsnet.models.pose.model import Pose
from capsnet.models.pose.voting import VotingPose

__all__ = ["FramedPose", "Pose", "VotingPose"]
