"""Times fusion on ONNX models, and compares it with AccelForge on chains of layers.

python benchmarks/mapper_fusion.py networks FOLDER --arch eyeriss,simba
python benchmarks/mapper_fusion.py chains PYTHON --seed 41

`mapper_networks.py` makes the FOLDER. PYTHON is an interpreter that has AccelForge. Times are CPU
seconds on one thread, without imports.
"""

import json
import random
import resource
import subprocess
import tempfile
from pathlib import Path
from time import process_time
from typing import Any

import typer

import einsmith as es

app = typer.Typer()

# AccelForge's side of a comparison. It takes its file, and prints its energy and DRAM accesses.
PEER = """
import json, sys, time
import accelforge
accelforge.set_n_parallel_jobs(1)
spec = accelforge.Spec.from_yaml(sys.argv[1])
start = time.process_time()
best = spec.map_workload_to_arch(print_progress=False)
seconds = time.process_time() - start
dram = sum(n for (memory, _), n in best.actions().items() if memory == "DRAM")
print(json.dumps([float(dram), float(best.energy()), seconds]))
"""

# A layer is its output and its two factors, each a name with its subscripts.
CHAINS = {
    "attention": ["s i j, q i d, k j d", "o i e, s i j, v j e"],
    "two products": ["h i f, x i d, a d f", "y i e, h i f, b f e"],
    "three products": ["h i f, x i d, a d f", "g i e, h i f, b f e", "y i j, g i e, c e j"],
    "four products": [
        *("h i f, x i d, a d f", "g i e, h i f, b f e"),
        *("u i j, g i e, c e j", "y i l, u i j, z j l"),
    ],
    "heads": ["s h i j, q h i d, k h j d", "o h i e, s h i j, v h j e"],
    "convolutions": ["h m t, x c t+r, a m c r", "y n p, h m p+s, b n m s"],
}


def sizes_of(chain: str, rng: random.Random | None) -> dict[str, int]:
    if chain == "convolutions":
        length = rng.choice([254, 510, 1022]) if rng else 510
        channels = {x: rng.choice([32, 64, 96]) if rng else 64 for x in "cmn"}
        return channels | {"p": length, "t": length + 2, "r": 3, "s": 3}
    narrow, wide = ([32, 64, 96, 128], [256, 384, 512, 1024, 2048]) if rng else ([64], [1024])
    options = dict.fromkeys("del", narrow) | dict.fromkeys("ijf", wide) | {"h": [4]}
    used = {x for layer in CHAINS[chain] for y in layer.split(",") for x in y.split()[1:]}
    return {x: (rng or random).choice(options[x]) for x in sorted(used)}


def levels_of(buffer: int) -> list[dict[str, Any]]:
    memories = (("DRAM", None, 64), ("Buffer", buffer, 2), ("Registers", 64, 0.15))
    return [
        *(
            {"name": name, "type": "memory", "size": size, "read_pj": pj, "write_pj": pj}
            for name, size, pj in memories
        ),
        {"name": "MAC", "type": "compute", "mac_pj": 0.25},
    ]


def notation(layers: list[str]) -> str:
    accesses = ([x.split() for x in layer.split(",")] for layer in layers)
    texts = ([f"{name}[{','.join(rest)}]" for name, *rest in layer] for layer in accesses)
    return "\n".join("{} = sum({} * {})".format(*layer) for layer in texts)


def peer_file(layers: list[str], sizes: dict[str, int], levels: list[dict[str, Any]]) -> str:
    """Returns the same problem for AccelForge, with values of one bit."""
    lines = ["arch:", "  nodes:"]
    for level in levels:
        own: dict[str, Any] = {"name": level["name"], "area": 0, "leak_power": 0}
        if level["type"] == "memory":
            own["size"] = level["size"] or "inf"
            keeps = (
                {"keep": "All"} if level["size"] else {"keep": "~Intermediates", "may_keep": "All"}
            )
            own["tensors"] = keeps
        actions = [x for x in ("read", "write", "mac") if f"{x}_pj" in level]
        own["actions"] = [
            {"name": x.replace("mac", "compute"), "energy": level[f"{x}_pj"], "throughput": 1}
            for x in actions
        ]
        lines.append(f"  - !{level['type'].title()} {json.dumps(own)}")
    einsums = []
    for layer in layers:
        accesses = [x.split() for x in layer.split(",")]
        indices = sorted({z for x in accesses for y in x[1:] for z in y.split("+")})
        tensors = [
            {
                "name": name.upper() * 2,
                "projection": {f"R{name.upper()}{at}": x for at, x in enumerate(rest)},
            }
            for name, *rest in accesses
        ]
        tensors[0]["output"] = True
        bounds = [f"0 <= {x} < {sizes[x]}" for x in indices]
        name = f"Layer{len(einsums)}"
        einsums.append({"name": name, "tensor_accesses": tensors, "iteration_space_shape": bounds})
    workload = {"bits_per_value": {"All": 1}, "einsums": einsums}
    return "\n".join([*lines, f"workload: {json.dumps(workload)}"])


@app.command()
def chains(accelforge: Path, seed: int = 0, only: str = "") -> None:
    """Seed 0 takes round sizes and a buffer of 32,768 values. Any other draws them."""
    rng = random.Random(seed) if seed else None
    print("chain, buffer, sizes: DRAM values, microjoules and seconds; einsmith / AccelForge")
    for name, layers in CHAINS.items():
        sizes, buffer = sizes_of(name, rng), rng.choice([8192, 32768, 131072]) if rng else 32768
        if only not in name:
            continue
        levels, start = levels_of(buffer), process_time()
        ours = es.map(notation(layers), sizes, levels, objective="energy", fuse=True)
        seconds = process_time() - start
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "chain.yaml")).write_text(peer_file(layers, sizes, levels))
            command = [str(accelforge), "-I", "-c", PEER, str(path)]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True, cwd=folder).stdout
        dram, energy, theirs = json.loads(output.splitlines()[-1])
        print(
            f"{name}, {buffer}, {' '.join(f'{x}={n}' for x, n in sizes.items())}: "
            f"{ours.dram_values:,} / {dram:,.0f}; {ours.energy_pj / 1e6:.2f} / {energy / 1e6:.2f}; "
            f"{seconds:.2f} / {theirs:.1f}" + " (not proved)" * (not ours.optimal),
            flush=True,
        )


@app.command()
def networks(folder: Path, arch: str = "eyeriss", objective: str = "edp") -> None:
    for path in sorted(folder.glob("*.onnx")):
        for name in arch.split(","):
            start = process_time()
            result = es.map(path, arch=name, objective=objective, fuse=True)
            key = {"edp": "edp", "energy": "energy_pj", "latency": "latency_cycles"}[objective]
            facts = result.to_dict()
            saved = (
                1 - facts[x] / facts["unfused"][x] for x in ("dram_values", "energy_pj", "edp")
            )
            print(
                f"{path.stem} on {name}: {process_time() - start:.1f} s, "
                f"{1 - facts['lower_bound'] / facts[key]:.2%} above its bound; "
                + "saves {:.0%} of DRAM values, {:.0%} of energy and {:.0%} of EDP".format(*saved),
                flush=True,
            )
    print(f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB")


if __name__ == "__main__":
    es.set_num_threads(1)
    es.map("MB3")  # This compiles the search.
    app()
