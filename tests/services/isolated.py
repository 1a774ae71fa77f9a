"""Runs Python in a network namespace of its own, where nothing exists but the test's recorders.

Vendors' clients also call their makers, and some cannot be told not to.
"""

import fcntl
import os
import socket
import struct
import sys
import tempfile

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def python(*args, recorders, cwd, env):
    """Runs Python with these arguments and no variables but `env`, and gives what it printed."""
    from harness import finish, started

    ports = ",".join(str(recorder.port) for recorder in recorders)
    # A socket's path must be short, which that of a test's folder is not.
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as rendezvous:
        path = os.path.join(folder, "socket")
        rendezvous.bind(path)
        rendezvous.listen()
        rendezvous.settimeout(60)
        # Every user is root in the namespace, so logs in a shared /tmp would have the same name.
        base = {"PATH": os.environ["PATH"], "TMPDIR": folder, "HOME": cwd}
        variables = [f"{name}={value}" for name, value in (base | env).items()]
        program = ["env", "-i", *variables, "unshare", "--map-root-user", "--net"]
        command = [sys.executable, "-I", __file__, path, ports, *args]
        with started(*command, program=program, cwd=cwd) as run:
            with rendezvous.accept()[0] as inside:
                _, listeners, _, _ = socket.recv_fds(inside, 1, len(recorders))
            for recorder, listener in zip(recorders, listeners, strict=True):
                recorder.serve(socket.socket(fileno=listener))
            done = finish(run)
    return done.stdout + done.stderr


def enter(path, ports, *args):
    """Inside the namespace: listens on the recorders' ports, hands the sockets out, and runs Python."""
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    listeners = [socket.create_server(("127.0.0.1", int(port))) for port in ports.split(",")]
    with socket.socket(socket.AF_UNIX) as outside:
        outside.connect(path)
        socket.send_fds(outside, [b"."], [listener.fileno() for listener in listeners])
    os.execv(sys.executable, [sys.executable, *args])


if __name__ == "__main__":
    enter(*sys.argv[1:])
