"""`inspect`: lists a run's checkpoints and checks their integrity."""

from typing import Annotated

import typer

from megatron_bridge.cli.arguments import RunOrCheckpoint
from megatron_bridge.errors import InputError
from megatron_bridge.notices import as_plain_text
from megatron_bridge.storage.links import is_inside
from megatron_bridge.storage.locations import Location, RemotePath, locate

_COLUMNS = (
    "checkpoint",
    "samples",
    "loss",
    "val/loss",
    "ranks",
    "dtype",
    "size",
    "tags",
    "integrity",
)


def inspect(
    path: RunOrCheckpoint,
    quick: Annotated[bool, typer.Option("--quick", help="Skip the tensors' checksums.")] = False,
) -> None:
    """List checkpoints and verify their checksums. The exit status is 1 if any is damaged."""
    from megatron_bridge.checkpoint import listing
    from megatron_bridge.checkpoint.run_folder import read_status

    run = locate(path)
    checkpoints = listing.checkpoints_at(run)
    is_safe = isinstance(run, RemotePath) or is_inside(run / "status.json", run)
    if is_safe and (status := read_status(run)):
        reason = f" ({status['reason']})" if status.get("reason") else ""
        when = "since" if status.get("state") == "running" else "at"
        line = f"{run}: {status.get('state')} {when} step {status.get('step')}{reason}"
        print(as_plain_text(line))
    rows = [_describe(checkpoint, quick) for checkpoint in checkpoints]
    for suffix, meaning in (
        (listing.PARTIAL, "not committed"),
        (listing.DAMAGED, "set aside"),
        (listing.ABANDONED, "left by a rollback"),
    ):
        for marked in listing.with_suffix(run, suffix):
            rows.append({"checkpoint": marked.name, "integrity": meaning})
    table = [_COLUMNS, *([row.get(column, "-") for column in _COLUMNS] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print(as_plain_text("  ".join(map(str.ljust, cells, widths)).rstrip()))
    if any(row["integrity"].startswith("DAMAGED") for row in rows):
        raise typer.Exit(1)


def _describe(path: Location, quick: bool) -> dict[str, str]:
    from rich.filesize import decimal

    from megatron_bridge.checkpoint.index import read_index, verify
    from megatron_bridge.checkpoint.manifest import Damaged, read_manifest
    from megatron_bridge.checkpoint.parts import check_parts

    row = {"checkpoint": path.absolute().name}
    try:
        check_parts(path)
    except InputError as error:
        return row | {"integrity": f"DAMAGED: {error}"}
    try:
        manifest = read_manifest(path)
        for name in ("loss", "val/loss"):
            if name in manifest.metrics:
                row[name] = f"{manifest.metrics[name]:.4f}"
        row["samples"] = f"{manifest.progress.samples:,}"
        row["ranks"] = str(manifest.world_size)
        row["dtype"] = manifest.precision.dtype
        tags = [tag if tag.isprintable() else repr(tag) for tag in manifest.tags]
        row["tags"] = ", ".join(tags) or "-"
        index = read_index(path, manifest)
        row["size"] = decimal(sum(chunk.length for each in index.values() for chunk in each.chunks))
        if not quick:
            verify(path, index)
    except Damaged as damage:
        return row | {
            "integrity": f"DAMAGED: {damage}" if locate(path).exists() else "pruned meanwhile"
        }
    return row | {"integrity": "not checked" if quick else "ok"}
