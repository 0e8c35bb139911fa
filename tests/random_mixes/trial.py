"""Trains a mix in five or six jobs, and compares them.

One rank is the reference for the first layout, and for the resume in the second layout. The first
layout's unbroken run is the reference for the exact resume, and for a branch.
"""

import functools
import json
import os
import shutil
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Literal

import object_store
import torch
import yaml
from support import CLOCKS, on_ranks, read_metrics, read_status, read_tensors

from megatron_bridge import InputError, Recipe, Trainer
from megatron_bridge.checkpoint.listing import committed
from megatron_bridge.launch.local import RankError
from megatron_bridge.storage.locations import locate
from megatron_bridge.testing.verification import comparing
from random_mixes.hooks import BreakOff, Witness

JOB_SECONDS = {"auto": 200, "compiled": 1200}
COUNTERS = ("step", "samples", "tokens", "batch_size", "lr", "skipped", "loss_scale")
COUNTERS += ("checksum/order", "checksum/rows")
# Those of tests/hooks/test_mixed_precision.py. For fp32 we use `verify`'s.
SIXTEEN_BIT_TOLERANCES = {"loss": 2e-3, "grad_norm": 2e-2}


@dataclass(frozen=True)
class Verdict:
    kind: Literal["passed", "refused", "failed"]
    job: str = ""
    reason: str = ""


class _Ended(Exception):
    """Carries the verdict of a mix that did not pass."""


def try_mix(mix, folder):
    for name, text in mix.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    try:
        with ExitStack() as stack:
            url = None
            if mix.is_remote:
                server = stack.enter_context(closing(object_store.Server()))
                stack.enter_context(object_store.only_reaching(server))
                url = f"{server.new_bucket()}/run"
            _run_jobs(mix, folder, url)
    except _Ended as ended:
        return ended.args[0]
    return Verdict("passed")


def describe(mix):
    layouts = {name: vars(getattr(mix, name)) for name in ("one_rank", "first", "second")}
    whole = {"recipe": _nested(mix.recipe), **layouts, "break_off": mix.break_off}
    whole |= {"is_remote": mix.is_remote, "branches": mix.branches}
    return yaml.safe_dump(whole, sort_keys=False, default_flow_style=None, width=100)


def _run_jobs(mix, folder, url):
    alone, unbroken, resumed, moved = (
        folder / name for name in ("one_rank", "unbroken", "resumed", "resumed_elsewhere")
    )
    _train(mix, alone, mix.one_rank)
    _train(mix, unbroken, mix.first)
    _compare(mix, unbroken, alone, exact=False)

    options = dict(mix.break_off)
    after_steps = 1 + int(options.pop("when") * (_steps_trained(unbroken) - 1))
    _train(mix, resumed, mix.first, BreakOff(after_steps=after_steps, **options), url=url)
    if read_status(resumed)["state"] in ("finished", "stopped"):  # before it could break off
        _compare(mix, resumed, unbroken, exact=True)
        return
    shutil.copytree(resumed, moved)
    if (
        mix.branches
        and (saved := committed(resumed))
        and _step_of(saved[-1]) < _ending(unbroken)[1]
    ):
        _train(mix, folder / "branch", mix.first, may_refuse=False, trunk=url or str(resumed))
        _compare(mix, folder / "branch", unbroken, exact=True, after=_step_of(saved[-1]))
    _train(mix, resumed, mix.first, may_refuse=False, url=url)
    _compare(mix, resumed, unbroken, exact=True)
    _train(mix, moved, mix.second)
    _compare(mix, moved, alone, exact=False)


def _train(mix, run_dir, layout, break_off=None, may_refuse=True, url=None, trunk=None):
    """With `url`, `run_dir` is only a copy of the remote run, made when the job has ended."""
    settings = {"run_dir": run_dir.name, "data.cache_dir": "cache", "parallel": layout.parallel}
    settings["train.micro_batch_size"] = layout.micro_batch_size
    settings |= {"remote_dir": url, "branch_from": trunk}
    if url:
        shutil.rmtree(run_dir, ignore_errors=True)
    file = run_dir.with_suffix(".yaml")
    file.write_text(yaml.safe_dump(_nested(mix.recipe | settings), sort_keys=False))
    timeout = JOB_SECONDS[mix.recipe.get("kernels", "auto")]
    try:
        on_ranks(functools.partial(_fit, file, break_off), layout.ranks, timeout)
    except InputError as error:
        kind = "refused" if may_refuse else "failed"
        raise _Ended(Verdict(kind, run_dir.name, str(error))) from None
    except (RankError, TimeoutError) as error:
        if not (break_off and break_off.how == "kill" and getattr(error, "killed_by", None)):
            raise _Ended(Verdict("failed", run_dir.name, str(error))) from None
    if url:
        shutil.rmtree(run_dir)
        _download(locate(url), run_dir)


def _download(source, folder):
    folder.mkdir()
    for path in source.iterdir():
        if not path.is_file():
            _download(path, folder / path.name)
        elif path.name != "recipe.yaml":  # which says that the run is elsewhere
            (folder / path.name).write_bytes(path.read_bytes())


def _step_of(checkpoint):
    return int(checkpoint.name.removeprefix("step_"))


def _fit(file, break_off, placement):
    with file.with_suffix(".log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    torch.set_num_threads(1)
    witness = Witness()
    try:
        hooks = [witness, break_off] if break_off else [witness]
        Trainer(Recipe.load(file), hooks, placement=placement).fit()
    except InputError as error:
        if witness.has_started:
            raise RuntimeError(f"refused too late: {error}") from error
        raise


def _nested(dotted):
    nested = {}
    for key, value in dotted.items():
        *path, last = key.split(".")
        functools.reduce(lambda section, name: section.setdefault(name, {}), path, nested)[last] = (
            value
        )
    return nested


def _steps_trained(run_dir):
    repeated = sum(each["from_step"] - each["to_step"] for each in _rollbacks(run_dir))
    return read_status(run_dir)["step"] + repeated


def _rollbacks(run_dir):
    """Without their reasons, which name a rank."""
    file = run_dir / "rollbacks.json"
    records = json.loads(file.read_text()) if file.exists() else []
    return [{key: each[key] for key in ("from_step", "to_step", "skipped")} for each in records]


def _ending(run_dir):
    status = read_status(run_dir)
    return status["state"], status["step"]


def _checkpoints(run_dir):
    """The tags of each, without the checkpoints that only a stop caused."""
    files = sorted(run_dir.glob("checkpoints/step_????????/manifest.json"))
    manifests = {file.parent.name: json.loads(file.read_text()) for file in files}
    return {k: sorted(each["tags"]) for k, each in manifests.items() if not each.get("due_to_stop")}


def _texts(run_dir, exact, after=-1):
    """In another layout, only their steps: rounding may tip the choice between two tokens."""
    file = run_dir / "texts.jsonl"
    lines = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
    lines = [each for each in lines if each["step"] > after]
    return lines if exact else [each["step"] for each in lines]


def _compare(mix, run_dir, reference, exact, after=-1):
    """`after` is the step at which a branch began."""
    if difference := next(_differences(mix, run_dir, reference, exact, after), None):
        raise _Ended(Verdict("failed", run_dir.name, f"against {reference.name}: {difference}"))


def _differences(mix, run_dir, reference, exact, after):
    if mix.overflows and not exact:
        return
    readers = [_rollbacks, _ending]
    if after < 0:  # a branch keeps checkpoints of its own
        readers.append(_checkpoints)
    for read in readers:
        if (got := read(run_dir)) != (wanted := read(reference)):
            yield f"the {read.__name__[1:]}: {got}, not {wanted}."
    if (texts := _texts(run_dir, exact)) != (wanted_texts := _texts(reference, exact, after)):
        yield f"the texts: {texts}, not {wanted_texts}."
    lines = read_metrics(run_dir)
    wanted_lines = [each for each in read_metrics(reference) if each["step"] > after]
    if (steps := [each["step"] for each in lines]) != [each["step"] for each in wanted_lines]:
        yield f"the metrics are of steps {steps}."
    for line, wanted in zip(lines, wanted_lines, strict=True):
        if odd := line.keys() ^ wanted.keys():
            yield f"at step {line['step']}, only one run logs {sorted(odd)}."
        for name in line:
            tolerance = _tolerance(mix, name, exact)
            if tolerance is not None and not comparing._agree(wanted[name], line[name], tolerance):
                yield f"at step {line['step']}, {name} is {line[name]}, not {wanted[name]}."
    if exact or (mix.layouts_agree and mix.dtype == "fp32"):
        yield from _tensor_differences(_last_tensors(run_dir), _last_tensors(reference), exact)


def _tolerance(mix, metric, exact):
    """A relative tolerance, or None for a metric that the runs need not agree on."""
    if metric in CLOCKS:
        return None
    if exact or metric in COUNTERS:
        return 0
    if not mix.layouts_agree:
        return None
    if mix.dtype != "fp32":
        return SIXTEEN_BIT_TOLERANCES.get(metric)
    return comparing._LOSS_TOLERANCE if metric == "loss" else comparing._TOLERANCE


def _last_tensors(run_dir):
    """The weights, the optimizer's state and the hooks' states, such as an EMA."""
    tensors = read_tensors(max(run_dir.glob("checkpoints/step_????????")))
    return {key: values.double().numpy() for key, values in tensors.items()}


def _tensor_differences(tensors, wanted, exact):
    for key in sorted(tensors | wanted, reverse=True):  # the weights first
        is_weight = key.startswith("weights/")
        if ".bias/key/" in key and not exact:
            continue  # the softmax ignores a key's bias, so its gradient is only rounding
        pair = wanted.get(key), tensors.get(key)
        if difference := comparing._tensor_difference(key, *pair, exact, is_weight):
            yield difference
