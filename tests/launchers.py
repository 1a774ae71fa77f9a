"""What the tests of launchers share: MPICH, and a script that runs under any of them."""

import sys
from pathlib import Path

import eager_loop
from python_models import Standardized
from safetensors.torch import load_file

# ./x installs it in an environment of its own, beside that of the tests.
MPIEXEC = (Path(sys.prefix).with_name("mpich") / "bin" / "mpiexec", "-localhost", "127.0.0.1")

# Its model calls collectives of torch.distributed. An argument is `trainer.ranks`.
SCRIPT = """
    trainer = roundpen.Trainer(settings(trainer={"ranks": int(sys.argv[1]) if sys.argv[1:] else None}))
    assert (roundpen.current().rank, roundpen.current().ranks) == (trainer.rank, trainer.ranks)
    trainer.fit(Standardized(), eager_loop.points(16))
    os.write(1, f"rank {trainer.rank} of {trainer.ranks} is done\\n".encode())
"""


def assert_script_trained(folder, output, ranks):
    assert all(f"rank {rank} of {ranks} is done" in output for rank in range(ranks)), output
    expected = eager_loop.train(Standardized(), eager_loop.points(16))
    eager_loop.assert_close(load_file(folder / "out/model.safetensors"), expected)
