"""Real processes that start as copies of one that has imported torch, which saves each of them seconds."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


class ForkServer:
    """Runs one command at a time, each in a session of its own."""

    def __init__(self):
        if sys.platform != "linux":
            import pytest

            pytest.skip("only Linux can safely fork a process that has loaded torch")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self._server = subprocess.Popen([sys.executable, __file__], start_new_session=True, **pipes)
        self._folder = tempfile.TemporaryDirectory()
        self._command = None

    def start(self, *arguments, has_output=True):
        """Without output, the command's standard output is a pipe with no reader, and its standard error is closed."""
        assert not self._command or self._command.poll() is not None, "the last command is still running"
        descriptor, output = tempfile.mkstemp(dir=self._folder.name)
        os.close(descriptor)
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
        request = [list(map(str, arguments)), os.getcwd(), environment, output, has_output]
        self._server.stdin.write(f"{json.dumps(request)}\n".encode())
        self._command = Command(self._server.stdout, Path(output))
        return self._command

    def end_command(self):
        if self._command:
            self._command.kill()
            self._command.wait()

    def close(self):
        self._server.communicate()
        self._folder.cleanup()


class Command:
    """What the tests use of `subprocess.Popen`. The output holds both streams."""

    def __init__(self, answers, output):
        self._answers, self._output = answers, output
        self.pid, self.returncode = int(answers.readline()), None

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._answers], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired("rltrain", timeout)
            self.returncode = int(self._answers.readline())
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self._output.read_text(), None

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def serve():
    """Answers each request with the id of its process, and later with that one's exit status."""
    from rltrain.utils.imports import load_libraries

    load_libraries("rltrain.run.assembly", "rltrain.cli.train")
    from rltrain.replay.buffer import load_kernels

    load_kernels()
    for request in sys.stdin:
        pid = os.fork()
        if pid == 0:
            run(*json.loads(request))
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)


def run(arguments, folder, environment, output, has_output):
    """Leaves by `SystemExit`, so that the interpreter shuts down as it does after any command."""
    from rltrain import cli

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(os.devnull) as nothing, open(output, "a") as file:
        os.dup2(nothing.fileno(), 0)
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if not has_output:
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        for descriptor in (reader, writer, 2):
            os.close(descriptor)
        # As Python starts when that descriptor is closed.
        sys.stderr = sys.__stderr__ = None
    # The tests themselves may run under `nohup`.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.argv = ["rltrain", *arguments]
    cli.main()


if __name__ == "__main__":
    serve()
