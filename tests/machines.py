"""Processes that a test starts: cut off from the network where the system allows it, and ended afterwards."""

import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil

FEDSIM = [sys.executable, "-m", "fedsim"]
SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "file:///dev/null",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
"""For Flower's and Ray's own commands. fedsim's get none, since they must set them themselves."""


@functools.cache
def works(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def has_namespaces():
    return os.geteuid() == 0 and works("unshare", "--net", "--mount", "ip", "link", "set", "lo", "up")


def unroutable(snmp):
    """From a namespace's ``net/snmp`` and ``net/snmp6``: connections and packets that had nowhere to go."""
    names, values = ([word for line in snmp.splitlines()[side:12:2] for word in line.split()] for side in (0, 1))
    counts = dict(zip(names, values, strict=True))
    return sum(map(int, [counts["OutNoRoutes"], counts["NoPorts"], *re.findall(r"Ip6OutNoRoutes\s+(\d+)", snmp)]))


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return found


class Machine:
    """A network namespace with only loopback up, or else this machine itself."""

    def __init__(self, folder):
        self.folder, self.mark, self._started, self._enter = Path(folder), str(uuid.uuid4()), [], []
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("FLWR_", "RAY_"))}
        self.env |= {
            "TEST_MACHINE": self.mark,
            "PYTHONUNBUFFERED": "1",
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        self.env = {key: value for key, value in self.env.items() if not key.lower().endswith("_proxy")}
        if has_namespaces():
            holder = subprocess.Popen(
                ["unshare", "--net", "sh", "-c", "ip link set lo up; echo; exec cat"], stdin=-1, stdout=-1
            )
            holder.stdout.readline()
            self._holder, self._enter = holder, ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]

    @property
    def pid(self):
        return self._holder.pid

    def start(self, *command, env=None, cwd=None):
        """Its output goes to the file `log`."""
        log = self.folder / f"{self.mark}-{len(self._started)}.log"
        with log.open("wb") as output:
            argv, env = [*self._enter, *map(str, command)], self.env | (env or {})
            ignored = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
            process = subprocess.Popen(
                argv, stdout=output, stderr=output, env=env, cwd=cwd or self.folder, start_new_session=True
            )
            signal.signal(signal.SIGINT, ignored)
        process.log = log
        self._started.append(process)
        return process

    def run(self, *command, status=0, **settings):
        process = self.start(*command, **settings)
        assert process.wait(300) == status, process.log.read_text()
        return process.log.read_text()

    def outside_calls(self):
        return unroutable("".join(path.read_text() for path in sorted(Path(f"/proc/{self.pid}/net").glob("snmp*"))))

    def listens(self, port):
        probe = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
        return self.start(sys.executable, "-S", "-c", probe).wait() == 0

    def processes(self):
        """All that still run of those that it started, and of their descendants."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MACHINE") == self.mark:
                    found.append(process)
        return found

    def close(self):
        for process in self._started:
            with contextlib.suppress(ProcessLookupError):
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        if self._enter:
            self._holder.communicate()
