"""One measurement, in a process of its own so that its allocator and its peak memory are its own. Prints JSON."""

import argparse
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable

import plain
import torch
from cases import CASES, COMPARED, Case
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

import capsnet
import capsnet.nn
import capsnet.ops

Job = Callable[[], Tensor]  # it returns something for the versions to agree on
SECONDS_EACH = 1.5
LEAST_ROUNDS, MOST_ROUNDS = 2, 100


def routing_job(case: Case, version: str) -> Job:
    u = plain.squash(torch.randn(case.batch, case.children, 8)).requires_grad_()
    weight = torch.randn(case.children, case.parents, 16, 8).mul_(0.05).requires_grad_()
    upstream = torch.randn(case.batch, case.parents, 16)
    others = {"textbook": plain.textbook_routing, "capsnet": capsnet.ops.dynamic_routing}
    route = others.get(version, plain.plain_routing)
    route = torch.compile(route) if version == "compiled" else route
    return lambda: torch.autograd.grad(route(u, weight), (u, weight), upstream)[0]


def model_job(case: Case, version: str) -> Job:
    x, target = torch.rand(case.batch, 1, 28, 28), torch.randint(10, (case.batch,))
    model = capsnet.create_model("sabour", input_shape=(1, 28, 28), num_classes=10)
    if version == "capsnet":
        criterion = capsnet.nn.CapsuleLoss()
        infer, loss = lambda x: model(x).poses, lambda x, target: criterion(model(x, target), x, target)
    else:
        weights = {parameter.shape: [] for parameter in model.parameters()}
        for parameter in model.parameters():
            weights[parameter.shape].append(parameter.detach())
        model = plain.CapsNet(plain.textbook_routing if version == "textbook" else plain.plain_routing)
        for parameter in model.parameters():
            parameter.detach().copy_(weights[parameter.shape].pop(0))
        if version != "textbook":
            model.convolutions.to(memory_format=torch.channels_last)
        infer, loss = (torch.compile(f) if version == "compiled" else f for f in (model.forward, model.loss))
    model.train(case.job == "step")
    if case.job == "infer":
        return torch.no_grad()(lambda: infer(x))
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss(x, target)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def make_job(case: Case, version: str) -> Job:
    torch.manual_seed(0)
    return (routing_job if case.job == "routing" else model_job)(case, version)


def seconds(job: Job) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - start


def product_peak() -> float:
    """FLOP/s of the best of several large matrix products."""
    size = 1536 if torch.get_default_device().type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size)
    products: list[Job] = [lambda: torch.mm(a, b, out=out)]
    if a.is_cpu and torch.backends.mkldnn.is_available():  # MKL, behind `mm`, is slow on AMD's processors
        left, right = a.to_mkldnn(), b.to_mkldnn()
        products.append(lambda: torch.nn.functional.linear(left, right))
    return 2 * size**3 / min(seconds(product) for _ in range(6) for product in products)


def plain_flops(case: Case) -> int:
    """The arithmetic of the plain version's matrix products and convolutions."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        if case.job == "routing":
            routing_job(case, "plain")()
        elif case.job == "infer":
            plain.CapsNet(plain.plain_routing)(torch.empty(case.batch, 1, 28, 28))
        else:
            x, target = torch.empty(case.batch, 1, 28, 28), torch.empty(case.batch, dtype=torch.int64)
            plain.CapsNet(plain.plain_routing).loss(x, target).backward()
    return counter.get_total_flops()


def measure_times(case: Case) -> dict[str, object]:
    """The versions take turns, so that a change in the machine's speed touches them alike."""
    jobs = {version: make_job(case, version) for version in case.versions}
    answers = {version: job() for version, job in jobs.items()}
    for version, answer in answers.items():
        error = (answer - answers["capsnet"]).norm() / answer.norm()
        if not error < 1e-4:
            raise SystemExit(f"{version} and capsnet disagree: the relative error is {error:.1e}")
    times: dict[str, list[float]] = {version: [] for version in jobs}
    for done in range(MOST_ROUNDS):
        for version, job in jobs.items():
            if done < LEAST_ROUNDS or sum(times[version]) < SECONDS_EACH:
                times[version].append(seconds(job))
    result: dict[str, object] = {"seconds": {version: statistics.median(samples) for version, samples in times.items()}}
    if case in COMPARED.values():
        machine = f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads"
        result |= {"peak": product_peak(), "flops": plain_flops(case), "machine": machine}
    return result


def measure_memory(case: Case, version: str) -> int:
    """Peak bytes of the whole process, or of the tensors on a GPU."""
    job = make_job(case, version)
    for _ in range(2 if case.job == "step" else 1):  # Adam's state appears after the first backward pass
        job()
    if torch.get_default_device().type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--memory", metavar="VERSION", help="measure this version's memory, not every version's time")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if options.device != "cpu":
        torch.set_default_device(options.device)
        torch.backends.cudnn.allow_tf32 = False
    case = CASES[options.case]
    print(json.dumps(measure_memory(case, options.memory) if options.memory else measure_times(case)))


if __name__ == "__main__":
    main()
