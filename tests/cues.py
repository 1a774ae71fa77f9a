"""Steers a run through the hook in tests/plugins/scripted."""

from components import component
from harness import wait_for


def cue(on, do, **fields):
    return {"on": on, "do": do, **fields}


def scripted(*cues, name="scripted"):
    """A run file's entry for the hook."""
    return {
        "use": component("scripted"),
        "name": name,
        "config": {"cues": list(cues)},
        "grant": {"tensors": True},
        "limits": {"call": "150s"},
    }


def folder(run, rank=0, name="scripted"):
    """Where the hook writes on one rank."""
    own = run.out / "plugins" / name
    return own / f"rank-{rank}" if rank else own


def wait_at_gate(run, rank=0):
    """Waits until a `wait` cue holds the rank, and gives the function that lets it go."""
    wait_for((folder(run, rank) / "waiting").exists)
    return (folder(run, rank) / "go").touch
