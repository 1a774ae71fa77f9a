"""Image folders, against Pillow."""

import json

import numpy as np
import pytest
from echo import echo_run, predict, seen
from harness import Run, assert_same_weights
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps
from safetensors.numpy import load_file

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def picture(width, height, seed):
    """Smooth colours, different in every corner."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def every_kind(root):
    """The files of two classes, in order, among stray ones."""
    clear = picture(50, 71, 3).convert("RGBA")
    clear.putalpha(picture(50, 71, 4).convert("L"))
    files = [
        save(picture(64, 45, 0), root / "cat/a.png"),
        save(picture(61, 61, 1).convert("L"), root / "cat/b.PNG"),
        save(picture(33, 90, 2).convert("P"), root / "cat/c.png"),
        save(clear, root / "cat/d.png"),
        save(picture(20, 17, 5), root / "cat/deeper/e.png", exif=turned(6)),
        save(picture(64, 48, 6), root / "cat/is-a-png.jpg", format="PNG"),
        save(picture(97, 64, 7), root / "dog/a.JPG"),
        save(picture(64, 80, 8), root / "dog/b.jpeg", progressive=True, subsampling=0),
        save(picture(64, 80, 9).convert("L"), root / "dog/c.jpg"),
        save(picture(64, 80, 10).convert("CMYK"), root / "dog/d.jpg"),
        *(save(picture(72, 48, n), root / f"dog/e{n}.jpg", exif=turned(n)) for n in range(2, 9)),
    ]
    (root / ".ipynb_checkpoints").mkdir()
    for stray in [".DS_Store", "cat/.DS_Store", "cat/._a.png", "dog/Thumbs.db", "notes.txt"]:
        (root / stray).write_bytes(b"\0\5\26\7")
    return files


def with_pillow(path, resize, crop, interpolation):
    """Resize and CenterCrop, with the sizes and offsets that torchvision documents."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    if isinstance(resize, int):
        resize = [resize * side // min(image.size) for side in reversed(image.size)]
    if resize:
        image = image.resize(resize[::-1], Image.Resampling[interpolation.upper()])
    if crop:
        spare = [side - crop for side in image.size]
        left, top = (round(extra / 2) if extra >= 0 else int(extra / 2) for extra in spare)
        image = image.crop((left, top, left + crop, top + crop))
    return np.asarray(image).transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("resize", "crop", "interpolation"),
    [
        (None, 48, "bilinear"),
        (32, 27, "bilinear"),
        ([24, 70], None, "bicubic"),
        ([40, 30], None, "lanczos"),
    ],
)
def test_transforms_agree_with_pillow(tmp_path, resize, crop, interpolation):
    files = every_kind(tmp_path / "train")
    images = {"folder": "train", "resize": resize, "center_crop": crop}
    images = {key: value for key, value in images.items() if value}
    images |= {"normalize": {"mean": MEAN.tolist(), "std": STD.tolist()}}
    train = {"images": {**images, "interpolation": interpolation, "random_horizontal_flip": True}}
    # The validation set takes the transforms of the training set, but not its flips.
    batch = seen(tmp_path, "images", train, {"images": {"folder": "train"}})
    assert_array_equal(batch["y"], [path.parts[len(tmp_path.parts) + 1] == "dog" for path in files])
    levels = (batch["x"] * STD[:, None, None] + MEAN[:, None, None]) * 255
    for path, ours in zip(files, levels, strict=True):
        error = np.abs(ours - with_pillow(path, resize, crop, interpolation))
        most = 6 if path.parent.name == "dog" else 1 if resize else 0
        most = most if interpolation == "bilinear" else 8
        assert error.max() <= most + 0.01 and error.mean() <= 0.5, path


def two_classes(root, count=12):
    return [save(picture(24, 20, n), root / "ab"[n % 2] / f"{n:02}.jpg") for n in range(count)]


def test_a_damaged_image_is_named_or_skipped_and_counted(tmp_path):
    files = two_classes(tmp_path / "train")
    files[2].write_bytes(files[2].read_bytes()[:-40])
    files[5].write_bytes(b"<html>")
    run = echo_run(tmp_path, "images", {"images": {"folder": "train"}})
    stderr = run.train(status=2, env=run.env).stderr
    assert "02.jpg: the image is truncated" in stderr and "skip_damaged" in stderr

    source = {"images": {"folder": "train", "skip_damaged": True}}
    run.change(data={"train": source})
    stderr = run.train("--ranks", 2, env=run.env).stderr
    assert stderr.count("skipped 2 damaged of the 12 images") == 1 and "05.jpg" in stderr
    assert_array_equal(seen(tmp_path, "images", source)["y"], [0] * 5 + [1] * 5)


def test_sets_share_their_classes_and_one_size(tmp_path):
    two_classes(tmp_path / "train")
    save(picture(24, 20, 0), tmp_path / "val/b/only.png")
    train, val = ({"images": {"folder": name}} for name in ("train", "val"))
    assert_array_equal(seen(tmp_path, "images", train, val)["y"], [1])

    run = Run(tmp_path, data={"train": train, "val": val})
    env = {"ROUNDPEN_CACHE": str(tmp_path / "cache")}
    run.train(env=env)
    assert json.loads((run.out / "classes.json").read_text()) == ["a", "b"]
    run.change(out="other")
    save(picture(9, 9, 0), tmp_path / "val/b/small.png")
    assert "small.png gives 9 x 9 pixels" in run.train(status=2, env=env).stderr
    save(picture(24, 20, 0), tmp_path / "val/c/new.png")
    assert '"c" is no class of the training set' in run.train(status=2, env=env).stderr


def test_flips_mirror_about_half_and_images_without_classes_can_be_predicted(tmp_path):
    image = picture(24, 20, 0)
    two_classes(tmp_path / "train")
    for number in range(60):
        save(image, tmp_path / f"new/{number}.png")
    val = {"images": {"folder": "new", "random_horizontal_flip": True}}
    run = echo_run(tmp_path, "images", {"images": {"folder": "train"}}, val)
    predict(run)
    rows = (load_file(tmp_path / "seen.safetensors")["x"] * 255).round()
    upright = np.asarray(image).transpose(2, 0, 1)
    mirrored = sum(np.array_equal(row, upright[:, :, ::-1]) for row in rows)
    assert 18 <= mirrored <= 42
    assert sum(np.array_equal(row, upright) for row in rows) == 60 - mirrored
    assert 'it has no "y"' in run.train(status=2, env=run.env).stderr


def test_resume_is_exact_with_augmentation_for_any_number_of_workers(tmp_path):
    two_classes(tmp_path / "train")
    augmented = {"random_resized_crop": 8, "random_horizontal_flip": True}
    source = {"images": {"folder": tmp_path / "train", **augmented}}

    def make(name):
        run = echo_run(tmp_path / name, "images", source, batch_size=12, shuffle=False)
        return run.change(optimizer={"lr": 0.0}) if name == "still" else run

    straight, resumed = (make(name).change(data={"batch_size": 5}) for name in "ab")
    for run, workers, steps in [(straight, 1, 8), (resumed, 4, 4), (resumed, 3, 8)]:
        run.change(data={"num_workers": workers}, trainer={"max_epochs": None, "max_steps": steps})
        run.train("--resume", "--ranks", 2, env=run.env)
    assert straight.values("train/loss") == resumed.values("train/loss")
    assert_same_weights(straight.weights(), resumed.weights())

    # With the same rows and weights, only new crops can change the loss between epochs.
    still = make("still")
    still.train(env=still.env)
    assert len(set(still.values("train/loss"))) == 2


def test_sixteen_bits_keep_every_level(tmp_path):
    levels = np.arange(4096, dtype=np.uint16).reshape(64, 64)
    for name in ["a/12-bit.png", "a/12-bit.tif", "b/12-bit.pgm"]:
        save(Image.fromarray(levels), tmp_path / "train" / name)
    batch = seen(tmp_path, "images", {"images": {"folder": "train"}})
    assert_array_equal(batch["x"], np.broadcast_to(levels / np.float32(65535), (3, 3, 64, 64)))

    batch = seen(tmp_path, "images", {"images": {"folder": "train", "resize": [20, 30]}})
    resized = Image.fromarray(levels.astype(np.float32)).resize((30, 20), Image.BILINEAR)
    assert np.abs(batch["x"] * 65535 - np.asarray(resized)).max() <= 1.01


def test_every_format_of_torchvision_is_read_and_no_class_is_left_out(tmp_path):
    names = [
        "a/0.bmp",
        "b/0.webp",
        "b/1.WEBP",
        "c/0.tiff",
        "c/1.tif",
        "d/0.ppm",
        "d/1.pgm",
        "e/0.png",
    ]
    options = {"b/1.WEBP": {"lossless": True}, "c/1.tif": {"compression": "tiff_lzw"}}
    files = []
    for seed, name in enumerate(names):
        image = picture(24, 20, seed).convert("L" if name.endswith("pgm") else "RGB")
        files.append(save(image, tmp_path / "train" / name, **options.get(name, {})))
    source = {"images": {"folder": "train"}}
    batch = seen(tmp_path, "images", source)
    assert_array_equal(batch["y"], [0, 1, 1, 2, 2, 3, 3, 4])
    assert_array_equal(
        (batch["x"] * 255).round(), [with_pillow(f, None, None, None) for f in files]
    )

    run = echo_run(tmp_path, "images", source)
    save(picture(24, 20, 0), tmp_path / "train/aa/0.gif")
    assert "aa has only images in formats that cannot" in run.train(status=2, env=run.env).stderr
