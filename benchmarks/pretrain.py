"""Train the network that every new detector starts from, on the generated objects of shapes.py. It needs a GPU.

python benchmarks/pretrain.py    # replaces the weights in src/capsnet/models/detection/
"""

import argparse
import time
from pathlib import Path

import shapes
import torch
from safetensors.torch import save_file
from torch import Tensor

from capsnet.models.detection import pretrained
from capsnet.tasks.detection.loss import detector_loss
from capsnet.training.run.optimizers import MuonAdam, param_groups, with_muon
from capsnet.training.run.replay import Replayed

_STEPS, _BATCH_SIZE, _RATE, _WARM_UP = 6000, 256, 0.004, 30
_STEPS_BETWEEN_LINES = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=pretrained.FILE)
    out = parser.parse_args().out
    torch.manual_seed(0)
    model, start = pretrained.network().cuda(), time.perf_counter()
    optimizer = MuonAdam(with_muon(param_groups(model, _RATE), model, _RATE))

    def learn(tensors: dict[str, Tensor]) -> Tensor:
        with torch.device("cuda"):
            batch = shapes.crops(_BATCH_SIZE)
        with torch.autocast("cuda", torch.bfloat16):
            loss = detector_loss(model, batch, 0)
        loss.backward()
        optimizer.step(tensors["share"])
        model.zero_grad()
        return loss.detach()

    replayed = Replayed(learn, [])
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(1, _STEPS + 1):
            loss = replayed({"share": torch.full((), min(step / _WARM_UP, 1 - step / _STEPS), device="cuda")})
            if step % _STEPS_BETWEEN_LINES == 0:
                print(f"Step {step}: loss {float(loss):.3f} after {time.perf_counter() - start:.0f} s", flush=True)
        save_file({name: value.half().cpu().contiguous() for name, value in model.state_dict().items()}, out)


if __name__ == "__main__":
    main()
