"""Drives each peer's process for the harness."""

import json
import select
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from einsmith.bench.peers import environment_for
from einsmith.bench.setting import Setting


class PeerFailure(Exception):
    """A peer refused a request, crashed or ran out of time."""


class PeerProcess:
    """A process that runs only while it answers, so that its idle threads slow no one else.

    Its `setting` may change between problems, but for the number of threads.
    """

    def __init__(self, name: str, setting: Setting, module: str = "einsmith.bench.worker") -> None:
        self.name, self.setting, self._module = name, setting, module
        self._process: subprocess.Popen[str] | None = None

    def ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        process.send_signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            print(json.dumps([self.setting, method, arguments]), file=process.stdin, flush=True)
        answered = select.select([process.stdout], [], [], timeout)[0]
        line = process.stdout.readline() if answered else ""
        if not line:
            self.close()
            raise PeerFailure("crashed" if answered else f"skipped: no answer in {timeout:.3g} s")
        process.send_signal(signal.SIGSTOP)
        answer = json.loads(line)
        if "error" in answer:
            raise PeerFailure(answer["error"].partition("\n")[0])
        return answer["value"]

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def _start(self) -> "subprocess.Popen[str]":
        # In a group of its own, a stopped process is hung up on if the harness dies.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", self._module, self.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=environment_for(self.setting.threads),
            process_group=0,
        )

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None
