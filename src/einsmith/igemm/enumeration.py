"""Lists the forward NCHW tunables as the original enumerator does, or with faults repaired."""

from collections.abc import Iterable, Iterator
from itertools import product

from einsmith.igemm.mappings import TILE_ORDER, WaveMapping, has_known_mapping, mappings
from einsmith.igemm.resources import excess_of
from einsmith.igemm.tunables import ELEMENT_BITS, Lengths, Tunable
from einsmith.targets.gpu.devices import VECTOR_BYTES, Device

_NXBS = (1, 4, 16)
_DEPTH_MULTIPLES = {"fp32": (4, 8, 16), "fp16": (2, 4, 8)}  # The original stops before the last.

BlockCopy = tuple[Lengths, Lengths]  # These are the thread lengths and the cluster lengths.


def list_tunables(
    precision: str, device: Device, is_original: bool, all_mappings: bool = False
) -> list[Tunable]:
    """Lists the original enumerator's tunables, or else those that MISA can build for the chip."""
    return [
        tunable
        for tunable in _enumerate(precision, all_mappings, is_original)
        if is_original or (has_known_mapping(tunable) and not excess_of(tunable, device))
    ]


def usual_tunables(precision: str, device: Device, is_original: bool) -> list[Tunable]:
    return in_order_of_preference(list_tunables(precision, device, is_original), is_original)


def _enumerate(precision: str, all_mappings: bool, is_original: bool) -> Iterator[Tunable]:
    multiples = _DEPTH_MULTIPLES[precision][: 2 if is_original else None]
    for mapping, nxe, nxb, multiple in product(
        mappings(precision, all_mappings), (0, 1), _NXBS, multiples
    ):
        tile_k, threads = multiple * mapping.wave_tile_k, mapping.threads
        rows, columns = mapping.gemm_m_per_block, mapping.gemm_n_per_block
        if columns % nxb or threads // tile_k > rows or threads // min(threads, columns) > tile_k:
            continue
        for vector, (b_thread, b_cluster) in product(
            _filter_vectors(mapping, tile_k, precision, nxe, is_original),
            _input_copies(mapping, tile_k, nxb, is_original or nxe == 1),
        ):
            across = threads * vector // tile_k
            yield Tunable(
                **mapping._asdict(),
                gemm_k_per_block=tile_k,
                tensor_a_thread_lengths=(1, vector, rows // across, 1),
                tensor_a_cluster_lengths=(1, tile_k // vector, 1, across),
                tensor_b_thread_lengths=b_thread,
                tensor_b_cluster_lengths=b_cluster,
                tensor_layout="nchw",
                direction="fwd",
                precision=precision,
                nxb=nxb,
                nxe=nxe,
            )


def _filter_vectors(
    mapping: WaveMapping, tile_k: int, precision: str, nxe: int, is_original: bool
) -> list[int]:
    fitting = mapping.gemm_m_per_block * tile_k // mapping.threads
    if is_original:  # It turns down an exact fit, and takes loads that no instruction has.
        return [max(min(fitting // 2, tile_k, 8), 1)]
    widest = min(fitting, tile_k, 8 * VECTOR_BYTES // ELEMENT_BITS[precision])
    # Only single loads serve an odd gemm_k, so the general kernels that had them keep them too.
    return [widest, 1] if nxe and fitting == 2 else [widest]


def _input_copies(
    mapping: WaveMapping, tile_k: int, nxb: int, for_windows: bool
) -> Iterator[BlockCopy]:
    threads, columns = mapping.threads, mapping.gemm_n_per_block
    across = min(threads, columns)
    yield (1, tile_k * across // threads, columns // across, 1), (1, threads // across, 1, across)
    # A filter larger than 1x1 needs each thread to stay at one value of K.
    if for_windows and threads // across != tile_k and threads // tile_k <= columns:
        images = columns * tile_k // threads
        if columns // nxb % images == 0:
            yield (1, 1, images, 1), (1, tile_k, 1, threads // tile_k)


def in_order_of_preference(tunables: Iterable[Tunable], is_original: bool) -> list[Tunable]:
    """Sorts tunables for a host that times nothing, and so takes the first that is valid."""
    return sorted(tunables, key=_original_rank if is_original else _repaired_rank)


def _original_rank(tunable: Tunable) -> tuple[int, ...]:
    return (
        TILE_ORDER.index(tunable.tile[:2]),
        -tunable.gemm_k_per_block,
        -tunable.threads,
        -tunable.tensor_a_cluster_lengths[1],
        -tunable.tensor_b_cluster_lengths[3],
        tunable.nxe,
        -tunable.nxb,
        -tunable.wave_tile_k,
    )


def _repaired_rank(tunable: Tunable) -> tuple[int, ...]:
    return (
        tunable.nxe,
        TILE_ORDER.index(tunable.tile[:2]),
        -tunable.threads,
        -tunable.filter_vector,
        -tunable.tensor_b_cluster_lengths[3],
        -tunable.nxb,
        -tunable.gemm_k_per_block,
        -tunable.wave_tile_k,
    )
