"""On `PYTHONPATH`, this takes from each Python on Linux what Windows lacks, and refuses what Windows refuses."""

import os
import signal
import subprocess
import sys
import types
import warnings

MODULES = "fcntl resource termios pty tty"
OS_CALLS = """fork forkpty setsid getsid setpgid getpgid killpg sysconf sched_getaffinity
    sched_setaffinity mkfifo memfd_create getloadavg wait3 wait4 fchmod O_DIRECTORY O_NOFOLLOW"""
SIGNALS = "SIGURG SIGHUP SIGUSR1 SIGUSR2 SIGALRM SIGQUIT SIGKILL SIGCHLD SIGSTOP pthread_kill alarm setitimer"


def is_open(path):
    """In this process, as a descriptor or as a map."""
    path = os.path.realpath(path)
    if any(os.path.realpath(f"/proc/self/fd/{number}") == path for number in os.listdir("/proc/self/fd")):
        return True
    with open("/proc/self/maps", "rb") as maps:
        return os.fsencode(f" {path}\n") in maps.read()


def refuse(event, arguments):
    if event == "os.symlink" or (event == "open" and isinstance(arguments[0], str) and is_folder(arguments[0])):
        raise PermissionError(13, "Access is denied")
    paths = {"os.rename": arguments[:2], "os.remove": arguments[:1]}.get(event, ())
    if any(in_this_folder(path) and is_open(path) for path in paths):
        raise PermissionError(13, "The file is being used", paths[0])


def in_this_folder(path):
    """Not the libraries' temporary files, which they treat otherwise on Windows."""
    return os.fsdecode(path).startswith(os.getcwd())


def is_folder(path):
    return in_this_folder(path) and os.path.isdir(path)


class Popen(subprocess.Popen):
    def __init__(self, command, *arguments, **options):
        assert not (options.get("pass_fds") or options.get("start_new_session") or command[0].endswith("sh"))
        super().__init__(command, *arguments, **options)


if sys.platform == "linux":
    # It has a half for each system, and chooses by `sys.platform`, which stays as it is.
    import psutil

    psutil.signal = types.SimpleNamespace(**vars(signal))
    sys.modules.update(dict.fromkeys(MODULES.split()))
    for module, names in ((os, OS_CALLS), (signal, SIGNALS)):
        for name in names.split():
            vars(module).pop(name, None)
    subprocess.Popen = Popen
    sys.addaudithook(refuse)
# With PYTHONWARNDEFAULTENCODING.
warnings.filterwarnings("ignore", category=EncodingWarning)
warnings.filterwarnings("error", category=EncodingWarning, module="rltrain")
