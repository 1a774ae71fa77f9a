"""Roundpen against Lightning, a plain PyTorch loop and `torch.compile`, on one GPU.

Run it as `python -m bench.gpu.compare`, with ROUNDPEN_BIN naming the binary. It fails if Roundpen
does or if the losses differ. A peer that is missing or fails is only reported.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import roundpen
import torch

from .results import TRAINERS, Results, TrainerResult
from .tensor_files import save_tensors
from .trainers import NotInstalled, PeerProcess, Roundpen, TrainerFailed
from .workloads import WORKLOADS, Workload


def write_model_and_data(workload: Workload, folder: Path) -> None:
    data = workload.data()
    save_tensors(data, folder / "data.safetensors")
    example = {name: tensor[:2].clone() for name, tensor in data.items()}
    roundpen.export(workload.model(), example, folder / "model.pt2")


def measure(workload: Workload, rounds: int, results: Results, folder: Path) -> Iterator[None]:
    """Fills in `results`, and yields whenever they have changed.

    Trainers take turns within each round, so that the GPU's warming up falls on all alike.
    """
    trainers: dict[str, Roundpen | PeerProcess] = {}
    with ExitStack() as stack:
        for number in range(1, rounds + 1):
            for name, result in results.trainers.items():
                if result.status != "unfinished":
                    continue
                try:
                    if number == 1:
                        trainers[name] = start(name, workload, folder)
                        stack.enter_context(closing(trainers[name]))
                    result.rounds.append(trainers[name].run_round())
                    if number == rounds:
                        result.status = "measured"
                except NotInstalled as error:
                    result.status, result.detail = "not installed", str(error)
                except TrainerFailed as error:
                    result.status, result.detail = "failed", str(error)
                    # A trainer that hangs or holds memory would disturb the others.
                    trainers[name].close()
                print(f"{workload.name}, round {number} of {rounds}: {name}", file=sys.stderr)
                yield


def start(name: str, workload: Workload, folder: Path) -> Roundpen | PeerProcess:
    return Roundpen(workload, folder) if name == "Roundpen" else PeerProcess(name, workload, folder)


def lacks_bfloat16(workload: Workload) -> bool:
    needs_it = workload.device == "cuda" and workload.precision == "bf16-mixed"
    return needs_it and torch.cuda.get_device_capability() < (8, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="a file that has the results so far")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU; --device cpu rehearses without one")
    workload = WORKLOADS[arguments.workload].on(arguments.device)
    results = Results(workload.describe(), workload.device, {n: TrainerResult() for n in TRAINERS})

    with tempfile.TemporaryDirectory() as scratch:
        file = arguments.json or Path(scratch, "results.json")
        if lacks_bfloat16(workload):
            for result in results.trainers.values():
                result.status, result.detail = "not run", "bfloat16 needs compute capability 8.0"
        results.save(file)
        write_model_and_data(workload, Path(scratch))
        for _ in measure(workload, arguments.rounds, results, Path(scratch)):
            results.save(file)
    print(results.markdown())
    if results.trainers["Roundpen"].status == "failed" or not results.losses_agree():
        sys.exit(1)


if __name__ == "__main__":
    main()
