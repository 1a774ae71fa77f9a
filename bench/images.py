"""Images a second: Roundpen's `images` source against PyTorch's DataLoader with Pillow.

Both read the same JPEG files on the same cores, apply ImageNet's training transforms, and feed a
model too small to matter. The first epoch, with its start-up, is not timed.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import roundpen
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

SIZE, BATCH, EPOCHS = 224, 32, 3
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Probe(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(3, 2)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": torch.nn.functional.cross_entropy(self.linear(x[:, :, 0, 0]), y)}


class Folder(torch.utils.data.Dataset):
    """RandomResizedCrop, RandomHorizontalFlip, ToTensor and Normalize, on Pillow."""

    def __init__(self, root: Path) -> None:
        self.files = sorted(root.glob("*/*.jpg"))
        self.mean, self.std = (torch.tensor(values).view(3, 1, 1) for values in (MEAN, STD))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.open(self.files[index]).convert("RGB")
        for _ in range(10):
            area = image.width * image.height * random.uniform(0.08, 1)
            ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if width <= image.width and height <= image.height:
                left = random.randint(0, image.width - width)
                top = random.randint(0, image.height - height)
                image = image.crop((left, top, left + width, top + height))
                break
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        x = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float()
        return x.div_(255).sub_(self.mean).div_(self.std), int(self.files[index].parent.name)


def write_images(root: Path, count: int) -> None:
    """Parts of scikit-learn's two photographs, at ImageNet's usual size."""
    photos = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for number in range(count):
        path = root / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        left, top = number % 140, number % 52
        photos[number % 2].crop((left, top, left + 500, top + 375)).save(path, quality=90)


def time_pytorch(folder: Path, workers: int) -> float:
    """Seconds for the epochs after the first."""
    model = Probe()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loader = torch.utils.data.DataLoader(
        Folder(folder / "train"), BATCH, shuffle=True, num_workers=workers, persistent_workers=True
    )
    ends = []
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            model(x, y)["loss"].backward()
            optimizer.step()
        ends.append(time.perf_counter())
    return ends[-1] - ends[0]


def time_roundpen(folder: Path, workers: int) -> float:
    """Seconds for the epochs after the first, by the journal's clock."""
    out = Path(tempfile.mkdtemp(dir=folder)) / "out"
    (folder / "run.toml").write_text(f"""
        model.file = "model.pt2"
        trainer = {{ max_epochs = {EPOCHS}, log_every_n_steps = 1, threads = 1, device = "cpu" }}
        checkpoint.every_n_steps = 1_000_000
        [data]
        batch_size = {BATCH}
        num_workers = {workers}
        [data.train.images]
        folder = "train"
        random_resized_crop = {SIZE}
        random_horizontal_flip = true
        normalize = {{ mean = {MEAN}, std = {STD} }}
    """)
    command = [os.environ["ROUNDPEN_BIN"], "train", "run.toml", f"--out={out}", "--log-level=warn"]
    env = {**os.environ, "ROUNDPEN_CACHE": str(folder / "cache")}
    subprocess.run(command, cwd=folder, env=env, check=True)
    records = map(json.loads, (out / "journal.jsonl").read_text().splitlines())
    steps = [record["time"] for record in records if "train/loss" in record.get("values", {})]
    return steps[-1] - steps[len(steps) // EPOCHS - 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1024)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)

    contenders = {"Roundpen": time_roundpen, "DataLoader and Pillow": time_pytorch}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_images(folder / "train", args.images)
        example = {"x": torch.zeros(2, 3, SIZE, SIZE), "y": torch.zeros(2, dtype=torch.long)}
        roundpen.export(Probe(), example, folder / "model.pt2")
        for _ in range(args.repeats):
            for name, measure in contenders.items():
                rates[name].append((EPOCHS - 1) * args.images / measure(folder, args.workers))

    print(f"Images a second on {args.workers} workers: median (least to most) of {args.repeats}")
    for name, own in rates.items():
        print(f"  {name:22} {statistics.median(own):6.0f} ({min(own):.0f} to {max(own):.0f})")
    ours, theirs = map(statistics.median, rates.values())
    print(f"  {'ratio':22} {ours / theirs:6.2f}")


if __name__ == "__main__":
    main()
