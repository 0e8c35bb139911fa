import dataclasses
import inspect

import pytest
import yaml
from pydantic import Field, TypeAdapter

from megatron_bridge import Activity, Hook, Progress, Ranks, Run, events
from megatron_bridge.config.descriptions import as_written, describe_options, summary
from megatron_bridge.hooks import BUILT_IN, EMA, Checkpoint, Profiler, Watchdog

EVENTS = [getattr(events, name) for name in events.__all__]


def described(kind):
    return {each.name: (each.type, each.default) for each in describe_options(kind)}


def test_types_and_defaults_read_as_in_a_recipe():
    assert described(Checkpoint)["every"] == ("interval or null", "1000")
    assert described(Checkpoint)["best_mode"] == ("min or max", "min")
    assert described(Checkpoint)["background"] == ("true or false", "true")
    assert described(Watchdog)["least"] == ("time", "600")
    assert described(Profiler)["ranks"] == ("list of integers or all", "[0]")
    assert described(Profiler)["steps"] == ("steps", '"10-11"')
    assert described(BUILT_IN["fault_injection"])["step"] == ("integer", None)


@pytest.mark.parametrize("kind", BUILT_IN.values())
def test_every_default_reads_back_as_itself(kind):
    for option in describe_options(kind):
        if option.default is not None:
            field = kind.model_fields[option.name]
            read = TypeAdapter(field.rebuild_annotation()).validate_python
            assert read(yaml.safe_load(option.default)) == field.get_default(
                call_default_factory=True
            )


@pytest.mark.parametrize("text", ["no", "null", "1", "*.mlp", "a: b", "", "a\nb", "val/loss"])
def test_text_is_quoted_where_yaml_would_misread_it(text):
    assert yaml.safe_load(as_written([text])) == [text]


def test_a_subclass_inherits_descriptions_and_may_change_them():
    class Slow(EMA):
        decay = 0.9999
        warmup = 5
        """Its
        own."""
        extra: int = Field(1, description="From pydantic.")

    options = {each.name: each for each in describe_options(Slow)}
    assert (options["decay"].default, options["decay"].owner) == ("0.9999", Slow)
    assert options["decay"].description.startswith("The share of the average")
    assert (options["start"].owner, options["every"].owner) == (EMA, Hook)
    assert (options["warmup"].description, options["extra"].description) == (
        "Its own.",
        "From pydantic.",
    )


def test_a_class_without_source_has_only_what_it_inherits():
    names = {"Hook": Hook, "__name__": "nowhere"}
    exec("class Typed(Hook):\n  limit: float = 1e-8\n  'Lost.'", names)
    every, *_, limit = describe_options(names["Typed"])
    assert (limit.type, limit.default, limit.description) == ("number", "1e-8", "")
    assert every.description
    assert summary(names["Typed"]) == ""


def test_an_events_fields_have_pythons_types_and_no_private_ones():
    assert described(events.StepStart)["sample_ids"] == ("tuple[int, ...]", None)
    assert list(described(events.GradientsReady)) == ["run", "step", "loss", "grad_norm"]
    assert described(Progress)["epoch_size"] == ("int | None", None)


@pytest.mark.parametrize("kind", [*BUILT_IN.values(), *EVENTS, Run, Ranks, Progress, Activity])
def test_everything_that_the_manual_tabulates_is_described(kind):
    has_fields = dataclasses.is_dataclass(kind) or issubclass(kind, Hook)
    silent = (
        [each.name for each in describe_options(kind) if not each.description] if has_fields else []
    )
    silent += [
        name
        for name, member in inspect.getmembers(kind)
        if (inspect.isfunction(member) or isinstance(member, property))
        and not (name.startswith(("_", "on_")) or hasattr(Hook, name) or inspect.getdoc(member))
    ]
    assert summary(kind)
    assert silent == []
