"""A benchmark's process on the emulator, which `./test-gpu bench --emulate` starts."""

import pytest
import torch
from runner.worker import CandidateWorker

from einsmith.bench import gpu_worker, worker
from emulator import Emulator
from emulator.tensors import disguise

if __name__ == "__main__":
    Emulator().become(90)
    disguise(torch, pytest.MonkeyPatch())
    gpu_worker.DEVICE, gpu_worker._MOST_SETS, gpu_worker._COPY_BYTES = "cpu", 2, 4096
    worker.serve(CandidateWorker)
