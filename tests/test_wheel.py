"""The wheel beside PyPI's builds of torch, with the checkout and the toolchain hidden."""

import functools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from components import component
from harness import BINARY, ROOT, Run, assert_same_weights, roundpen
from isolation import SYSTEM_PATH, hiding
from PIL import Image
from portable_model import Medley
from pypi_torch import HOME, SUPPORTED, make_environment, uv
from safetensors.torch import load_file
from tracked import csv_points, of_kind, statuses

QUICK = "2.11"
VERSIONS = [v if v == QUICK else pytest.param(v, marks=pytest.mark.slow) for v in SUPPORTED]
pytestmark = pytest.mark.timeout(1800)


class Installation:
    """A new environment that had its torch, if it has a `version`, before it got the wheel."""

    def __init__(self, folder, version, wheel):
        self.folder = folder
        self.python = make_environment(
            folder / "venv", [f"torch=={version}.*" if version else "numpy"]
        )
        (self.packages,) = folder.glob("venv/lib/*/site-packages")
        before = self.torch_records()
        uv("pip", "install", "--python", self.python, f"{wheel}[torch]" if version else wheel)
        assert self.torch_records() == before, "installing the wheel brought or replaced torch"

    def torch_records(self):
        records = self.packages.glob("torch-*.dist-info/RECORD")
        return [(record, record.stat().st_ctime_ns) for record in records]

    def program(self, name="roundpen", **variables):
        variables = {"PATH": SYSTEM_PATH, "HOME": self.folder, **variables}
        bare = ["env", "-i", *(f"{key}={value}" for key, value in variables.items())]
        return [*hiding([ROOT, HOME]), *bare, self.python.with_name(name)]

    @functools.cached_property
    def exported(self):
        """The version that exported the archives in its folder."""
        script = shutil.copy(ROOT / "tests" / "portable_model.py", self.folder)
        return roundpen(script, program=self.program("python"), cwd=self.folder).stdout.strip()

    def archive(self, name):
        assert self.exported
        return self.folder / name

    def posing_as(self, version, folder):
        """A folder for PYTHONPATH in which its torch has another version number."""
        (folder / "torch").mkdir(parents=True)
        for name in ["__init__.py", "lib", "include"]:
            (folder / "torch" / name).symlink_to(self.packages / "torch" / name)
        (folder / "torch" / "version.py").write_text(f"__version__ = {version!r}")
        return folder


@pytest.fixture(scope="module")
def wheel(request, tmp_path_factory):
    """It has a bridge for every version if slow tests run, since each takes a minute to compile."""
    items = (item for item in request.session.items if item.module is request.module)
    versions = SUPPORTED if any(item.get_closest_marker("slow") for item in items) else [QUICK]
    package = [sys.executable, ROOT / "tools" / "package.py", BINARY, "--torch", *versions]
    package += ["--out", tmp_path_factory.mktemp("wheel")]
    return Path(subprocess.run(package, check=True, stdout=subprocess.PIPE).stdout.decode().strip())


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installations")
    yield functools.cache(lambda version: Installation(folder / str(version), version, wheel))
    shutil.rmtree(folder)


def plain_run(folder, archive):
    data, optimizer = {"shuffle": False}, {"kind": "sgd", "lr": 0.1}
    return Run(folder, model={"file": archive}, data=data, optimizer=optimizer)


def assert_trained_as_in_eager_pytorch(run):
    model, data = Medley(0.0), load_file(run.folder / "blobs-train.safetensors")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in [*torch.arange(48).split(12)] * 2:
        optimizer.zero_grad()
        model(data["x"][rows], data["y"][rows])["loss"].backward()
        optimizer.step()
    for name, weight in model.state_dict().items():
        np.testing.assert_allclose(run.weights()[name], weight, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("version", VERSIONS)
def test_it_exports_trains_on_two_ranks_and_resumes_exactly(tmp_path, installed, version):
    installation = installed(version)
    assert installation.exported.startswith(f"{version}.")
    model, program = {"file": installation.archive("dropout.pt2")}, installation.program()
    straight, resumed = (Run(tmp_path / name, model=model) for name in ["straight", "resumed"])
    assert "2 ranks on cpu" in straight.train("--ranks", 2, program=program).stderr
    resumed.train("--ranks", 2, "--set", "trainer.max_steps=3", program=program)
    assert "at step 3" in resumed.train("--ranks", 2, "--resume", program=program).stderr
    assert_same_weights(resumed.weights(), straight.weights())

    # The checkout's binary, on its own torch, must reduce the same gradients.
    runs = [
        plain_run(tmp_path / name, installation.archive("plain.pt2"))
        for name in ["wheel", "checkout"]
    ]
    runs[0].train("--ranks", 2, program=program)
    runs[1].train("--ranks", 2)
    for name, weight in runs[1].weights().items():
        np.testing.assert_allclose(runs[0].weights()[name], weight, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("version", VERSIONS)
def test_it_trains_a_python_model_on_two_ranks_and_resumes_exactly(tmp_path, installed, version):
    script = shutil.copy(ROOT / "tests" / "portable_script.py", tmp_path)
    python = installed(version).program("python", ROUNDPEN_CACHE=tmp_path / "cache")
    said = roundpen(script, '{"device": "cpu", "ranks": 2}', "python", program=python, cwd=tmp_path)
    assert "2 ranks on cpu" in said.stderr
    straight, resumed = (
        load_file(tmp_path / n / "model.safetensors") for n in ["straight", "resumed"]
    )
    torch.testing.assert_close(resumed, straight, atol=0, rtol=0)
    torch.testing.assert_close(straight, torch.load(tmp_path / "eager.pt"), atol=1e-5, rtol=0)


@pytest.mark.parametrize("version", VERSIONS)
def test_its_command_trains_a_python_model(tmp_path, installed, version):
    shutil.copy(ROOT / "tests" / "portable_model.py", tmp_path)
    model = {"python": "portable_model.py:Medley", "args": {"dropout": 0.0}}
    run = plain_run(tmp_path, "").change(model=model)
    run.train(program=installed(version).program())
    assert_trained_as_in_eager_pytorch(run)


def test_it_tracks_a_plain_pytorch_loop(tmp_path, installed):
    code = """
import roundpen, torch
weight = torch.ones((), requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.25)
with roundpen.track("out", "csv") as run:
    for step in [1, 2]:
        optimizer.zero_grad()
        (loss := weight.square()).backward()
        optimizer.step()
        run.log_scalars({"loss": loss}, step=step)
"""
    roundpen("-c", code, program=installed(QUICK).program("python"), cwd=tmp_path)
    assert csv_points(tmp_path / "out", "loss") == [(1, 1.0), (2, 0.25)]
    assert statuses(tmp_path / "out") == ["finished"]


def test_without_torch_it_tracks_replays_and_checks_plugins(tmp_path, installed):
    installation = installed(None)
    python, command = (
        installation.program(name, ROUNDPEN_CACHE=tmp_path) for name in ["python", "roundpen"]
    )
    shutil.copy(component("replaying-tracker"), tmp_path / "own.wasm")
    killed = """
import os, roundpen
run = roundpen.track("out", ["csv", "own.wasm"])
run.log_scalars({"loss": 0.5}, step=3)
os.kill(os.getpid(), 9)
"""
    roundpen("-c", killed, program=python, cwd=tmp_path, status=-9)
    roundpen("replay", "out", program=command, cwd=tmp_path)
    assert (csv_points(tmp_path / "out", "loss"), statuses(tmp_path / "out")) == (
        [(3, 0.5)],
        ["failed"],
    )
    roundpen("report", "out", "--output", "runs.html", program=command, cwd=tmp_path)
    assert "loss" in (tmp_path / "runs.html").read_text()
    shutil.copy(ROOT / "tests/fixtures/0.1.0/scheduler.wasm", tmp_path)
    roundpen("plugin", "check", "scheduler.wasm", program=command, cwd=tmp_path)
    assert "replay" in roundpen("--help", program=command).stdout

    for arguments, program, status in [
        (["train", "run.toml"], command, 2),
        (["-m", "roundpen", "train", "run.toml"], python, 2),
        (["-c", "import roundpen; roundpen.Trainer"], python, 1),
        (["-c", "from roundpen import export"], python, 1),
    ]:
        said = roundpen(*arguments, program=program, status=status).stderr
        assert said.endswith("run: pip install torch\n"), said


@pytest.mark.slow
def test_it_tracks_a_loop_in_jax(tmp_path, wheel):
    installation = Installation(tmp_path, None, wheel)
    uv("pip", "install", "--python", installation.python, "jax")
    code = """
import jax, jax.numpy as jnp, roundpen
with roundpen.track("out", "csv", rank=jax.process_index(), ranks=jax.process_count()) as run:
    run.log_scalars({"loss": jnp.bfloat16(0.5)}, step=jnp.array(3))
    run.log_image("grey", jnp.full((2, 2, 3), 0.5, jnp.bfloat16))
    run.log_histogram("weights", jnp.arange(4, dtype=jnp.bfloat16), bins=2)
"""
    roundpen("-c", code, program=installation.program("python", JAX_PLATFORMS="cpu"), cwd=tmp_path)
    out = tmp_path / "out"
    assert (csv_points(out, "loss"), of_kind(out, "histogram")[0]["counts"]) == ([(3, 0.5)], [2, 2])
    assert Image.open(out / of_kind(out, "image")[0]["file"]).getpixel((0, 0)) == (128, 128, 128)


def test_archives_cross_between_the_wheel_and_the_checkout(tmp_path, installed):
    installation = installed(QUICK)
    roundpen(ROOT / "tests" / "portable_model.py", program=[sys.executable], cwd=tmp_path)
    for name, archive, program in [
        ("older", installation.archive("plain.pt2"), [BINARY]),
        ("newer", tmp_path / "plain.pt2", installation.program()),
    ]:
        run = plain_run(tmp_path / name, archive)
        run.train(program=program)
        assert_trained_as_in_eager_pytorch(run)


@pytest.mark.slow
@pytest.mark.parametrize("version", SUPPORTED)
def test_the_archive_of_every_version_trains(tmp_path, installed, version):
    for exporter in SUPPORTED:
        run = plain_run(tmp_path / exporter, installed(exporter).archive("plain.pt2"))
        run.train(program=installed(version).program())
        assert_trained_as_in_eager_pytorch(run)


@pytest.mark.parametrize("version", VERSIONS)
def test_cuda_loads_with_torchs_own_libraries_and_has_nccl(tmp_path, installed, version):
    """A toolkit on the library path must not win over the wheels that torch came with."""
    decoy = [os.environ["CC"], "-shared", "-xc", os.devnull, "-o", tmp_path / "libnvJitLink.so.13"]
    subprocess.run(decoy, check=True, timeout=60)
    traced = {"LD_LIBRARY_PATH": tmp_path, "LD_DEBUG": "files"}
    result = roundpen("doctor", program=installed(version).program(**traced))
    assert re.search(rf"libtorch +{version}\..*\nbridge .*/torch-{version}/", result.stdout)
    assert re.search(r"loaded .*/libtorch_cuda.so\nNCCL +found", result.stdout)
    loaded = re.findall(r"calling init: (\S+)", result.stderr)
    assert any("/libnvrtc-builtins.so." in file for file in loaded)
    (linker,) = (file for file in loaded if "libnvJitLink" in file)
    assert "/nvidia/" in linker


@pytest.mark.parametrize(
    ("version", "advice"),
    [
        ("2.99.0+cpu", "has 2.99.0+cpu. Run `roundpen build-bridge`"),
        (f"{QUICK}.0a0+git1234", "Run `roundpen build-bridge`"),
        ("2.9.1", "needs torch 2.11 or later, and this environment has 2.9.1"),
    ],
)
def test_a_torch_without_a_bridge_is_told_what_to_do(tmp_path, installed, version, advice):
    installation = installed(QUICK)
    program = installation.program(PYTHONPATH=installation.posing_as(version, tmp_path))
    assert advice in roundpen("doctor", program=program, status=2).stderr


def test_compiling_a_bridge_says_what_stands_in_the_way(tmp_path, installed):
    (tmp_path / "file").touch()
    for variables, advice in [
        ({"PATH": tmp_path}, "needs a C++ compiler, and none is on the path. Install GCC"),
        ({"CXX": "no-such-c++"}, "CXX names no-such-c++, which was not found"),
        ({"CXX": "false"}, "false cannot compile the bridge for torch"),
        ({"CXX": "true", "ROUNDPEN_CACHE": tmp_path / "file"}, "writable folder in ROUNDPEN_CACHE"),
    ]:
        program = installed(QUICK).program(**variables)
        said = roundpen("build-bridge", program=program, status=2).stderr
        assert advice in said and "Traceback" not in said


@pytest.mark.slow
def test_one_command_compiles_the_bridge_for_an_unknown_version(tmp_path, installed):
    installation = installed(SUPPORTED[-1])
    posing = installation.posing_as("2.99.0", tmp_path / "packages")
    program = installation.program(PYTHONPATH=posing, ROUNDPEN_CACHE=tmp_path / "cache")
    library = roundpen("build-bridge", program=program, deadline=1200).stdout.strip()
    assert library in roundpen("doctor", program=program).stdout
    run = plain_run(tmp_path / "run", installation.archive("plain.pt2"))
    run.train(program=program)
    assert_trained_as_in_eager_pytorch(run)


@pytest.mark.slow
def test_it_trains_beside_a_cpu_build_of_torch(tmp_path, wheel, installed):
    """The toolchain's torch is conda-forge's, which has no CUDA."""
    uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path, wheel)
    program = ["env", f"PYTHONPATH={tmp_path}", sys.executable, "-m", "roundpen_command"]
    assert f"{tmp_path}/roundpen/bin/torch-" in roundpen("doctor", program=program).stdout
    run = plain_run(tmp_path / "run", installed(QUICK).archive("plain.pt2"))
    run.train(program=program)
    assert_trained_as_in_eager_pytorch(run)
