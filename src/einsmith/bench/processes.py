"""Drives each peer's process for the harness."""

import pickle
import select
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from einsmith.bench.peers import Setting, environment_for


class PeerFailure(Exception):
    """A peer refused a request, crashed or ran out of time."""


class PeerProcess:
    """A process that runs only while it answers, so that its idle threads slow no one else.

    Its `setting` may change between problems, but for the number of threads.
    """

    def __init__(self, name: str, setting: Setting, module: str = "einsmith.bench.worker") -> None:
        self.name, self.setting, self._module = name, setting, module
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            pickle.dump((self.setting, method, arguments), process.stdin)
            process.stdin.flush()
        try:
            if not select.select([process.stdout], [], [], timeout)[0]:
                self.close()
                raise PeerFailure(f"skipped: no answer in {timeout:.3g} s")
            value, error = pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.close()
            raise PeerFailure("crashed") from None
        process.send_signal(signal.SIGSTOP)
        if error:
            raise PeerFailure(error.partition("\n")[0])
        return value

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def _start(self) -> "subprocess.Popen[bytes]":
        # In a group of its own, a stopped process is hung up on if the harness dies.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", self._module, self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment_for(self.setting.threads),
            process_group=0,
        )

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None
