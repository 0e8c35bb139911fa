"""lookup.jsonl: a search tree over index.json, so that a rank reads only the entries it needs.

The index grows with the number of ranks that wrote it. The tree's table does not, and its height
grows with the logarithm. docs/reference/checkpoint-format.md gives the layout.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, TypeVar

from pydantic import Field

from megatron_bridge.checkpoint.chunks import (
    Box,
    Count,
    Shape,
    StoredChunk,
    StoredTensor,
    check_fit,
)
from megatron_bridge.checkpoint.files import (
    StoredFile,
    adapter,
    for_small_reads,
    new_file,
    open_stored,
    parse,
)
from megatron_bridge.checkpoint.manifest import INDEX, Damaged
from megatron_bridge.storage.locations import Location, is_present

LOOKUP = "lookup.jsonl"
_FAN_OUT = 4
_FIRST_LINE = b"[%15d,%10d]\n"  # the table's length and checksum
_TABLE_START = len(_FIRST_LINE % (0, 0))

T = TypeVar("T")


class _Node(NamedTuple):
    """A range of bytes, which leads to chunks that lie between two elements in row-major order."""

    first: Count
    last: Count
    start: Count
    length: Count
    crc32: int


class _Tree(NamedTuple):
    dtype: str
    shape: Shape
    height: Annotated[int, Field(ge=0, le=32)]
    """A node at height 0 holds chunks, in the index. A higher one holds nodes, after the table."""
    root: _Node


@dataclass(frozen=True)
class _Table:
    index_crc32: int
    nodes_crc32: int
    tensors: dict[str, _Tree]


@dataclass(frozen=True)
class ListedTensor:
    """A tensor whose chunks are looked up when they are needed."""

    dtype: str
    shape: tuple[int, ...]
    _key: str
    _tree: _Tree
    _folder: Location
    _open_lookup: Callable[[], AbstractContextManager[StoredFile]]
    _nodes_start: int

    def chunks_for(self, boxes: Iterable[Box]) -> list[StoredChunk]:
        """At least the chunks that overlap the boxes."""
        ranges = [_element_range(self.shape, *box) for box in boxes]

        def read(file: StoredFile, base: int, nodes: list[_Node]) -> Iterator[bytearray]:
            end = 0
            for node in nodes:
                if any(node.first <= last and first <= node.last for first, last in ranges):
                    if node.start < end:  # nodes that shared bytes could multiply at each level
                        raise Damaged(f"{LOOKUP} is not readable")
                    end = node.start + node.length
                    yield file.read(base + node.start, node.length, node.crc32)

        nodes = [self._tree.root]
        if height := self._tree.height:
            with self._open_lookup() as file:
                for _ in range(height):
                    lines = read(file, self._nodes_start, nodes)
                    nodes = [node for line in lines for node in parse(list[_Node], line, LOOKUP)]
        with open_stored(self._folder / INDEX) as file:
            chunks = parse(list[StoredChunk], b"[%b]" % b",".join(read(file, 0, nodes)), INDEX)
        check_fit(self._key, self.shape, chunks)
        return chunks

    def read(self) -> StoredTensor:
        everything = [0] * len(self.shape), self.shape
        return StoredTensor(self.dtype, self.shape, self.chunks_for([everything]))


def read_lookup(
    folder: Location, index_crc32: int, check_all: bool
) -> dict[str, ListedTensor] | None:
    """None if this index has no lookup. `check_all` also checks the nodes that are not read."""
    if not is_present(folder / LOOKUP):
        return None
    open_lookup = for_small_reads(folder / LOOKUP)
    with open_lookup() as file:
        first_line = file.read_unchecked(0, _TABLE_START)
        length, crc32 = parse(tuple[int, int], first_line, LOOKUP)
        if length < 0 or first_line != _FIRST_LINE % (length, crc32):
            raise Damaged(f"{LOOKUP} is not readable")
        table = parse(_Table, file.read(_TABLE_START, length, crc32), LOOKUP)
        nodes_start = _TABLE_START + length
        if check_all:
            file.check(nodes_start, file.size - nodes_start, table.nodes_crc32)
    if table.index_crc32 != index_crc32:  # a tool that knows only the index has rewritten it
        return None
    return {
        key: ListedTensor(tree.dtype, tree.shape, key, tree, folder, open_lookup, nodes_start)
        for key, tree in table.tensors.items()
    }


def write_lookup(folder: Path, index: dict[str, StoredTensor], content: bytes) -> None:
    """`content` is the index as it is stored."""
    lines, trees, position = bytearray(), {}, 0
    dump_chunks, dump_nodes = adapter(list[StoredChunk]).dump_json, adapter(list[_Node]).dump_json
    for key, tensor in index.items():
        nodes, height = [], 0
        for chunks in _groups(tensor.chunks):
            text = dump_chunks(chunks)[1:-1]
            position = content.index(text, position)
            ranges = [_element_range(tensor.shape, chunk.offset, chunk.shape) for chunk in chunks]
            nodes.append(_node_over(ranges, position, text))
        while len(nodes) > 1:
            children, nodes, height = nodes, [], height + 1
            for group in _groups(children):
                text = dump_nodes(group) + b"\n"
                nodes.append(
                    _node_over([(each.first, each.last) for each in group], len(lines), text)
                )
                lines += text
        trees[key] = _Tree(tensor.dtype, tensor.shape, height, nodes[0])
    table = adapter(_Table).dump_json(_Table(zlib.crc32(content), zlib.crc32(lines), trees)) + b"\n"
    with new_file(folder / LOOKUP) as file:
        file.writelines([_FIRST_LINE % (len(table), zlib.crc32(table)), table, lines])


def _groups(items: list[T]) -> Iterator[list[T]]:
    return (items[at : at + _FAN_OUT] for at in range(0, len(items), _FAN_OUT))


def _node_over(ranges: list[tuple[int, int]], start: int, text: bytes) -> _Node:
    firsts, lasts = zip(*ranges, strict=True)
    return _Node(min(firsts), max(lasts), start, len(text), zlib.crc32(text))


def _element_range(
    shape: Sequence[int], offset: Sequence[int], lengths: Sequence[int]
) -> tuple[int, int]:
    """The positions of a box's first and last elements in the flattened tensor."""
    first = last = 0
    for size, at, length in zip(shape, offset, lengths, strict=True):
        first, last = first * size + at, last * size + at + length - 1
    return first, last
