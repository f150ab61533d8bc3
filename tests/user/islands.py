"""Ray reaches out to the internet by default, so it runs only in a network namespace that has loopback alone."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

RAY = Path(sys.executable).with_name("ray")
HEAD = "127.0.0.1:6379"


class Island:
    """Raises `OSError` where no namespace can be made."""

    def __init__(self):
        if sys.platform != "linux":
            raise OSError("only Linux has network namespaces")
        unshare = ["unshare", "-n" if os.getuid() == 0 else "-rn"]
        script = "ip link set lo up && echo up && exec cat"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen([*unshare, "sh", "-c", script], **pipes)
        if self._holder.stdout.readline() != b"up\n":
            raise OSError("no network namespace can be made here")
        # Short, since Ray keeps sockets in it.
        self._home = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        self.home = Path(self._home.name)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")
        self._name = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        assert self._name != os.readlink("/proc/self/ns/net")

    def start(self, *command, **options):
        environment = os.environ | {
            "HOME": self._home.name,
            "RAY_TMPDIR": self._home.name,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
        }
        # Validating a local Ray's config sets this in the tests' own process, and it forbids a second node.
        environment.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        enter = ["nsenter", f"-t{self._holder.pid}", "-n"]
        if os.getuid() != 0:
            enter += ["-U", "--preserve-credentials"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        return subprocess.Popen([*enter, *map(str, command)], env=environment, start_new_session=True, **options)

    def rltrain(self, *arguments, **options):
        return self.start(RAY.with_name("rltrain"), *arguments, **options)

    def node(self, *options):
        """Runs in an empty folder, so that it sees none of the user's modules."""
        command = [RAY, "start", "--block", "--object-store-memory=100000000"]
        node = self.start(*command, "--node-ip-address=127.0.0.1", *options, cwd=self._home.name)
        said = ""
        while "Ray runtime started" not in said:
            line = node.stdout.readline()
            assert line, said
            said += line
        return node

    def head(self, *options):
        self.start(RAY, "get-auth-token", "--generate").communicate()
        return self.node("--head", "--include-dashboard=false", *options)

    def processes(self):
        found = []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with contextlib.suppress(OSError):
                if os.readlink(link) == self._name:
                    found.append(int(link.parts[2]))
        return [pid for pid in found if pid != self._holder.pid]

    def close(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._holder.communicate()
        self._home.cleanup()
