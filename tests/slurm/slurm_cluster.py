"""A real SLURM from Debian's packages, with two nodes on this machine's loopback. Needs root.

It lives in namespaces of its own. No other machine or SLURM can be reached from there, and every
daemon and job ends with the first process, even if the tests are killed.
"""

import os
import re
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import debian
import psutil
from harness import BINARY, finish, started, wait_for

PACKAGES = ["slurmctld", "slurmd", "slurm-client", "slurm-wlm-basic-plugins", "munge"]
NAMESPACES = ["--net", "--pid", "--mount", "--uts", "--ipc"]
NODES = {"node1": "127.0.0.11", "node2": "127.0.0.12"}

SETTINGS = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
PluginDir={plugins}
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/head.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
KillOnBadExit=1
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
LaunchParameters=use_interactive_step
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
# The nodes claim more than the machine has, and their GPUs are only names.
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=node1 Port=6821 CPUs=4 Gres=gpu:4
NodeName=node2 Port=6822 CPUs=4 Gres=gpu:4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, folder, first_process):
        root = debian.unpacked(*PACKAGES)
        (plugins,) = root.glob("usr/lib/*/slurm-wlm")
        self.folder, self.programs = folder, root / "usr/sbin"
        self.daemons = ExitStack()
        self.enter = ["nsenter", f"--target={first_process}", *NAMESPACES]
        path = [Path(BINARY).parent, root / "usr/bin", self.programs, os.environ["PATH"]]
        self.env = {
            "PATH": ":".join(map(str, path)),
            "LD_LIBRARY_PATH": f"{plugins}:{plugins.parent}",
            "SLURM_CONF": str(folder / "slurm.conf"),
        }
        (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, plugins=plugins))

    def start(self, *command, cwd=None, env=None):
        program = [*self.enter, f"--wd={cwd or self.folder}"]
        return started(*command, program=program, env={**self.env, **(env or {})})

    def run(self, *command, status=0, deadline=300, **options):
        with self.start(*command, **options) as process:
            return finish(process, status, deadline)

    def submit(self, *arguments, **options):
        return self.run("sbatch", "--parsable", *arguments, **options).stdout.strip()

    def job(self, number):
        """What `scontrol` knows of a job, such as its `JobState` and `Restarts`."""
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", number).stdout))

    def change(self, number, setting):
        self.run("scontrol", "update", f"JobId={number}", setting)

    def is_idle(self):
        states = self.run("sinfo", "--noheader", "--format=%t", status=None).stdout
        return set(states.split()) == {"idle"}

    def cancel_all(self):
        self.run("scancel", "--user=root")
        wait_for(self.is_idle, 180, pause=0.5)

    def boot(self):
        folder = self.folder
        self.run("ip", "link", "set", "lo", "up")
        # The resolver finds no name on a machine whose only address is 127.0.0.1.
        self.run("ip", "address", "add", "127.0.0.10/8", "dev", "lo")
        hosts = {"localhost": "127.0.0.1", "head": "127.0.0.10", **NODES}
        (folder / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        self.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        self.run("hostname", "head")
        for gpu in range(4):
            (folder / f"gpu{gpu}").symlink_to("/dev/null")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")

        self.run("mungekey", "--create", "--keyfile=munge.key")
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        flags = [f"--{flag}={folder}/munge.{ending}" for flag, ending in files.items()]
        self.daemon("head", "munged", "--foreground", "--force", *flags)
        wait_for((folder / "munge.socket").exists)
        # Debian adds "-wlm" to the daemons' names, and they work only under their own.
        for program in self.programs.glob("slurm*"):
            (folder / program.name.removesuffix("-wlm")).symlink_to(program)
        self.daemon("head", folder / "slurmctld", "-D")
        for node in NODES:
            self.daemon(node, folder / "slurmd", "-D", "-d", folder / "slurmstepd")
        wait_for(self.is_idle, pause=0.5)

    def daemon(self, host, *command):
        script = 'hostname "$0"; exec "$@" >>"$0.log" 2>&1'
        self.daemons.enter_context(
            self.start("unshare", "--uts", "sh", "-c", script, host, *command)
        )


@contextmanager
def running():
    assert os.geteuid() == 0, "SLURM's daemons and their namespaces need root"
    # The path of a socket must be short, and pytest's folders are not.
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder:
        command = [
            "unshare",
            *NAMESPACES,
            "--mount-proc",
            "--kill-child",
            "bash",
            "-c",
            "echo; read",
        ]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline(), "cannot make the namespaces"
            cluster = Cluster(Path(folder), psutil.Process(holder.pid).children()[0].pid)
            try:
                with cluster.daemons:
                    cluster.boot()
                    yield cluster
            finally:
                for log in sorted(Path(folder).glob("*.log")):
                    print(f"{log.name}:\n{log.read_text()}")
