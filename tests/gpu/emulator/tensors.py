"""Makes PyTorch's CPU tensors pass for CUDA ones."""

from time import perf_counter


class Event:
    def __init__(self, enable_timing):
        self.time = None

    def record(self):
        self.time = perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end.time - self.time) * 1e3


def disguise(torch, monkeypatch):
    empty_strided, randn = torch.empty_strided, torch.randn
    changes = {
        torch.Tensor: {
            "is_cuda": True,
            "is_cpu": False,
            "device": torch.device("cuda:0"),
            "get_device": lambda self: 0,
            "cuda": lambda self: self,
        },
        torch: {
            "empty_strided": lambda *sizes, dtype, device: empty_strided(*sizes, dtype=dtype),
            "randn": lambda *sizes, device=None, **options: randn(*sizes, **options),
        },
        torch._C: {"_cuda_getCurrentRawStream": lambda device: 0},
        torch.cuda: {
            "is_available": lambda: True,
            "get_device_name": lambda: "Emulated GPU",
            "Event": Event,
            "_sleep": lambda cycles: None,
        },
    }
    for owner, attributes in changes.items():
        for name, value in attributes.items():
            monkeypatch.setattr(owner, name, value, raising=False)
