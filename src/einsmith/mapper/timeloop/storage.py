"""Reads how much a storage component holds, and how fast it moves it."""

from dataclasses import dataclass
from difflib import get_close_matches
from math import inf
from typing import Any

from einsmith.frontends.documents import plain
from einsmith.mapper.timeloop.hierarchy import Part
from einsmith.mapper.timeloop.values import MAX_NUMBER

WORD_KEYS = ("word_bits", "word_width", "datawidth")
DEFAULT_WORD_BITS = 16  # This is Timeloop's default.

_DEPTH_KEYS = ("depth", "memory_depth", "data_storage_depth")
_WIDTH_KEYS = ("width", "memory_width", "data_storage_width")
_BANDWIDTH_KEYS = ("read_bandwidth", "write_bandwidth", "shared_bandwidth", "bandwidth")
_OPTIONAL_KEYS = (
    *(*WORD_KEYS, *_WIDTH_KEYS, *_BANDWIDTH_KEYS, "block_size", "cluster_size"),
    *("multiple_buffering", "read_pj", "write_pj", "leak_pj"),
)
_NOT_MODELLED = (
    *("min_utilization", "network_fill_latency", "network_drain_latency"),
    *("per_dataspace_bandwidth_consumption_scale", "allow_overbooking"),
)


@dataclass(frozen=True)
class Storage:
    size: int | None  # It counts the values in one instance.
    word_bits: int
    block: int  # One instance moves this many values in an access.
    cluster: int  # This many instances share one physical array.
    is_dram: bool

    @property
    def row(self) -> int:
        """Counts the values in one access of the physical array, which Accelergy charges for."""
        return self.block * self.cluster


def storage_of(part: Part, is_outermost: bool) -> Storage:
    attributes = part.attributes
    bits = attributes.count(*WORD_KEYS) or DEFAULT_WORD_BITS
    block, cluster = attributes.count("block_size", "n_words"), attributes.count("cluster_size")
    if (width := attributes.count(*_WIDTH_KEYS)) and not (block and cluster):
        if cluster and width < bits * cluster:  # The width can then only be one instance's.
            cluster = None
        words = width // (bits * (block or cluster or 1))
        if not words:
            raise ValueError(f"{part.name}: its width, {width}, is too small for {bits}-bit words")
        block, cluster = (block, words) if block else (words, cluster)
    is_dram = "dram" in part.classes or plain(attributes.values.get("technology")) == "dram"
    size = inf
    if found := attributes.find("entries", *_DEPTH_KEYS, "sizekb"):
        unit = {"entries": 1, "sizekb": 8192 / bits}.get(found[1], block or 1)
        size = (attributes.number(found[1]) or 0) * unit
    elif not is_dram and not is_outermost:
        raise ValueError(f"{part.name}: it has no size; give depth, entries or sizeKB")
    if MAX_NUMBER < size < inf:
        raise ValueError(f"{part.name}: it holds over {MAX_NUMBER:,} values, which is the limit")
    return Storage(None if size == inf else int(size), bits, block or 1, cluster or 1, is_dram)


def capacity(part: Part, storage: Storage) -> dict[str, Any]:
    """Returns a memory's `size` and `buffering`. A fractional buffering goes into the size."""
    buffering = part.attributes.number("multiple_buffering")
    if buffering is not None and not 1 <= buffering < inf:
        raise ValueError(f"{part.name}: multiple_buffering must be 1 or more, not {buffering:g}")
    if buffering and buffering % 1:
        return {"size": storage.size and int(storage.size / buffering)}
    return {"size": storage.size, "buffering": int(buffering or 1)}


def bandwidths(part: Part) -> dict[str, float]:
    """Returns a memory's `read_bw`, `write_bw` and `shared_bw`, in values a cycle."""
    given = {}
    for key in _BANDWIDTH_KEYS:
        if (value := part.attributes.number(key)) is None:
            continue
        if value < 1 / MAX_NUMBER:
            raise ValueError(f"{part.name}: {key} must be above 0")
        given[key] = value
    half, shared = given.get("bandwidth", inf) / 2, given.get("shared_bandwidth", inf)
    read, write = given.get("read_bandwidth", half), given.get("write_bandwidth", half)
    return {"read_bw": read, "write_bw": write, "shared_bw": shared}


def note_other_attributes(part: Part, storage: Storage, notes: list[str]) -> None:
    if part.attributes.count("cluster_size") not in (None, storage.cluster):
        notes.append(f"{part.name}: cluster_size is ignored, since its width holds fewer words.")
    # Any attribute is legal, since Accelergy may read it, so a likely slip is only pointed out.
    for key in part.attributes.values:
        if key not in _OPTIONAL_KEYS and (meant := get_close_matches(key, _OPTIONAL_KEYS, 1, 0.87)):
            notes.append(f"{part.name}: {key} is ignored; did you mean {meant[0]}?")
    for key in _NOT_MODELLED:
        if (found := part.attributes.find(key)) and found[0].values[key]:
            notes.append(f"{part.name}: {key} is not modelled.")
    if not part.attributes.flag("reduction_supported", True):
        notes.append(f"{part.name}: reduction_supported is not modelled.")
