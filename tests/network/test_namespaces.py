"""Two nodes in two network namespaces that the test makes. Needs root and iproute2."""

import os
import subprocess
from contextlib import ExitStack

import pytest
from cues import cue, scripted, wait_at_gate
from harness import BINARY, Run, assert_same_weights, finish

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
MODEL = {"mlp": {"hidden": [16], "dropout": 0.3}}


def ip(*args):
    subprocess.run(["ip", *args], check=True, timeout=30)


@pytest.fixture
def hosts():
    """Two namespaces, whose only link is to each other."""
    assert os.geteuid() == 0, "making network namespaces needs root"
    names = [f"roundpen-{os.getpid()}-{node}" for node in [0, 1]]
    with ExitStack() as stack:
        for name in names:
            ip("netns", "add", name)
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names


def start_nodes(stack, hosts, runs, *flags):
    common = ["--nodes", 2, "--master", ADDRESSES[0], *flags]
    programs = [("ip", "netns", "exec", host, BINARY) for host in hosts]
    starts = [
        runs[node].start(*common, "--node-rank", node, program=programs[node]) for node in [0, 1]
    ]
    return [stack.enter_context(start) for start in starts]


def test_two_nodes_match_one_and_resume(tmp_path, hosts):
    straight = Run(tmp_path / "straight", model=MODEL)
    straight.train("--ranks", 2)
    runs = [Run(tmp_path / host, model=MODEL) for host in hosts]
    for flags in [["--set", "trainer.max_steps=3"], ["--resume"]]:
        with ExitStack() as stack:
            for launcher in start_nodes(stack, hosts, runs, *flags):
                finish(launcher)
    assert_same_weights(runs[0].weights(), straight.weights())


def test_each_side_of_a_cut_link_names_the_other(tmp_path, hosts):
    hook = scripted(cue("batch-end", "wait", step=2, rank=1))
    runs = [Run(tmp_path / host, hook=hook, trainer={"timeout": "15s"}) for host in hosts]
    with ExitStack() as stack:
        launchers = start_nodes(stack, hosts, runs)
        release = wait_at_gate(runs[1], 1)
        ip("-n", hosts[1], "link", "set", "wire", "down")
        release()
        for node, launcher in enumerate(launchers):
            # The margin is for a loaded machine.
            stderr = finish(launcher, status=1, deadline=15 + 20).stderr
            assert f"rank {1 - node} went missing" in stderr, stderr
