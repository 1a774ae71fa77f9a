"""A Llama of about 100M parameters on 4 ranks: the memory of each, and the step beside plain FSDP2.

Both trainers run in the same processes, in turns, from the same file of weights and on the same
batches, and must reach the same loss.
"""

import argparse
import gc
import json
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import roundpen
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

RANKS, TOKENS, WARM_UP, MIB = 4, 64, 2, 2**20
CONFIG = transformers.LlamaConfig(
    vocab_size=12000,
    hidden_size=768,
    intermediate_size=2048,
    num_hidden_layers=12,
    num_attention_heads=12,
    use_cache=False,
)


def resident(key: str) -> float:
    """`VmRSS` now, or `VmHWM`, its peak since the last reset, in MiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def take_peak() -> float:
    peak = resident("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")
    return peak


def settings(out: Path, steps: int) -> dict[str, Any]:
    return {
        "out": out,
        "model": {"weights": out.with_name("start")},
        "data": {"batch_size": RANKS, "shuffle": False},
        "trainer": {
            "strategy": "fsdp",
            "ranks": RANKS,
            "threads": 1,
            "device": "cpu",
            "max_steps": steps,
            "val_every_n_steps": steps,
            "num_sanity_val_steps": 0,
            "log_every_n_steps": 1,
        },
    }


def ours(out: Path, ids: torch.Tensor) -> dict[str, float]:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(CONFIG)
    starts: list[float] = []
    figures: dict[str, float] = {}

    def note_pass(*_: Any) -> None:
        if not starts:
            figures["loading"] = take_peak()
        starts.append(time.perf_counter())

    def note_end() -> None:
        figures["training"] = take_peak()

    model.register_forward_pre_hook(note_pass)
    model.after_validation = note_end
    samples = [{"input_ids": row, "labels": row} for row in ids]
    trainer = roundpen.Trainer(settings(out, len(ids) // RANKS))
    loss = trainer.fit(model, samples, val=samples[:RANKS])["metrics"]["train/loss"]
    figures["saving"] = take_peak()
    shards = sum(own.to_local().untyped_storage().nbytes() for own in model.parameters()) / MIB
    records = map(json.loads, (out / "journal.jsonl").read_text().splitlines())
    state = max(r.get("values", {}).get("perf/optimizer_state_mib", 0) for r in records)
    # A gradient is as large as its shard.
    return figures | {"held": 2 * shards + state, "loss": loss, "step": step_time(starts)}


def plain(start: Path, ids: torch.Tensor) -> dict[str, float]:
    model = transformers.LlamaForCausalLM.from_pretrained(start).train()
    for unit in [*model.model.layers, model]:
        fully_shard(unit)
    optimizer, starts = torch.optim.AdamW(model.parameters(), fused=True), []
    for row in ids[dist.get_rank() :: RANKS, None]:
        starts.append(time.perf_counter())
        loss = model(input_ids=row, labels=row).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    starts.append(time.perf_counter())
    dist.all_reduce(total := loss.detach())
    return {"loss": total.item() / RANKS, "step": step_time(starts)}


def step_time(starts: list[float]) -> float:
    return statistics.median(
        b - a for a, b in zip(starts[WARM_UP:], starts[WARM_UP + 1 :], strict=False)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    rank = roundpen.Trainer({"trainer": settings(Path("unused"), 1)["trainer"]}).rank
    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)
        scratch, idle = Path(names[0]), resident("VmRSS")
        with torch.device("meta"):
            count = transformers.LlamaForCausalLM(CONFIG).num_parameters()
        if rank == 0:
            transformers.LlamaForCausalLM(CONFIG).save_pretrained(scratch / "start")
        ids = torch.randint(
            CONFIG.vocab_size, (arguments.steps * RANKS, TOKENS), generator=torch.manual_seed(0)
        )
        rounds = []
        for number in range(arguments.rounds):
            gc.collect()
            dist.barrier()
            take_peak()
            mine = ours(scratch / f"run-{number}", ids)
            gc.collect()
            rounds.append((mine, plain(scratch / "start", ids)))
        # Later rounds would count what the allocator has kept from the plain loop.
        memory: list[Any] = [None] * RANKS
        dist.all_gather_object(memory, rounds[0][0] | {"idle": idle})
    if rank > 0:
        return

    whole = 16 * count / MIB
    print(
        f"{count / 1e6:.0f}M parameters; unsharded, with gradients and AdamW's state: {whole:.0f} MiB"
    )
    held = max(own["held"] for own in memory)
    print(f"the most that a rank holds of them: {held:.0f} MiB, {held / whole:.3f} of the whole")
    for phase in ["loading", "training", "saving"]:
        peak = max(own[phase] - own["idle"] for own in memory)
        print(
            f"peak while {phase}, above an idle rank: {peak:.0f} MiB, {peak / whole:.2f} of the whole"
        )
    times = [[own["step"] for own in trainer] for trainer in zip(*rounds, strict=True)]
    for name, own_times in zip(["Roundpen", "plain FSDP2"], times, strict=True):
        ratio = statistics.median(own_times) / statistics.median(times[1])
        spread = f"({min(own_times):.2f} to {max(own_times):.2f})"
        print(f"{name:<12}{statistics.median(own_times):6.2f} s a step {spread} {ratio:.2f}x")
    losses = [own["loss"] for pair in rounds for own in pair]
    if not math.isclose(min(losses), max(losses), rel_tol=1e-3):
        sys.exit(f"the trainers did not do the same work: their losses are {losses}")


if __name__ == "__main__":
    main()
