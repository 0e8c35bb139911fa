from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from megatron_bridge import Hook, InputError, Interval, RecipeError, events
from megatron_bridge.core.bus import Bus
from megatron_bridge.hooks import Console
from megatron_bridge.planning.hook_setup import build_hooks


class Limit(Hook):
    limit: float = 10.0
    count: int = 1
    _history: list = []  # noqa: RUF012


def test_options_are_typed_also_from_a_recipe(workspace):
    entry = {"type": f"{__name__}:Limit", "limit": "4e-4", "count": 1e6, "every": "50k samples"}
    hook = build_hooks(workspace.recipe({"hooks.mine": entry}), ())["mine"]
    assert repr((hook.limit, hook.count)) == "(0.0004, 1000000)"
    assert hook.every == Interval(50_000, "samples")


def test_a_subclass_changes_defaults_without_repeating_types():
    class Tighter(Limit):
        limit = 2
        every = "2 epochs"

    assert (Tighter().limit, Tighter().every, Tighter(limit=3).limit) == (
        2,
        Interval(2, "epochs"),
        3,
    )


def test_instances_share_no_state():
    Limit()._history.append(1)
    assert Limit()._history == []


def test_misuses_say_what_to_change():
    class Guard(Hook):
        needs_every_step = True

    class Watches(Hook):
        def on_module_output(self, event): ...

    class Misspelt(Hook):
        def on_gradient_ready(self, event): ...

    with pytest.raises(RecipeError, match=r"limt: unknown key\. Did you mean limit"):
        Limit(limt=5)
    with pytest.raises(RecipeError, match="Guard must see every step"):
        Guard(every=2)
    with pytest.raises(RecipeError, match="on_module_output needs a pattern"):
        Watches()
    with pytest.raises(RecipeError, match="Did you mean on_gradients_ready"):
        Misspelt()
    with pytest.raises(AttributeError, match=r"self\._skips"):
        Limit().skips = 0


def test_the_order_is_defaults_then_the_recipe_then_the_caller(workspace):
    entry = {"type": f"{__name__}:Limit"}
    recipe = workspace.recipe({"hooks": {"b": entry, "a": entry, "gone": False}})
    names = list(build_hooks(recipe, [Limit(), Limit()]))
    assert names[:2] == ["watchdog", "metrics_file"]
    assert names[-4:] == ["b", "a", "limit", "limit_2"]


def test_after_and_before_move_only_what_they_must(workspace):
    given = {
        "a": Hook(after="c"),
        "b": Hook(after="evaluation"),
        "c": Hook(),
        "d": Hook(before="c"),
        "e": Hook(),
    }
    assert list(build_hooks(workspace.recipe(), given))[-5:] == ["b", "d", "c", "a", "e"]
    with pytest.raises(RecipeError, match=r"form a circle \((a -> b -> a|b -> a -> b)\)"):
        build_hooks(workspace.recipe(), {"a": Hook(after="b"), "b": Hook(after="a")})
    with pytest.raises(RecipeError, match=r"names gaurd.*Did you mean guard"):
        build_hooks(workspace.recipe(), {"a": Hook(after="gaurd"), "guard": Hook()})
    with pytest.raises(InputError, match="instances of Hook"):
        build_hooks(workspace.recipe(), [Limit])


class Quieter(Console):
    pass


def test_a_subclass_takes_a_built_ins_place(workspace):
    by_type = build_hooks(workspace.recipe({"hooks.console": {"type": f"{__name__}:Quieter"}}), ())
    by_instance = build_hooks(workspace.recipe({"hooks.console": True}), [Quieter()])
    for hooks in (by_type, by_instance):
        assert [name for name, hook in hooks.items() if isinstance(hook, Console)] == ["console"]
        assert type(hooks["console"]) is Quieter


def test_closing_events_run_in_reverse():
    calls = []

    class Notes(Hook):
        label: str

        def on_phase_start(self, event):
            calls.append(self.label)

        on_phase_end = on_phase_start

    with Bus(SimpleNamespace(), {label: Notes(label=label) for label in "abc"}).phase("data"):
        calls.append("-")
    assert "".join(calls) == "abc-cba"


def test_an_event_without_subscribers_is_never_built():
    built = []

    @dataclass(frozen=True)
    class Costly(events.Event):
        def __post_init__(self):
            built.append(self)

    class Listens(Hook):
        def on_costly(self, event): ...

    Bus(SimpleNamespace(), {"deaf": Limit()}).emit(Costly)
    assert built == []
    Bus(SimpleNamespace(), {"a": Listens(), "b": Listens()}).emit(Costly)
    assert len(built) == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def __init__(self): pass", r"must call super\(\).__init__"),
        ("def __init__(self, needed): pass", "cannot make a Mine: TypeError"),
        ("def step_end(self, event): pass", "Name it on_step_end"),
        ("def on_train_end(self): pass", r"def on_train_end\(self, event\)"),
        ("def on_step_end(self, event): yield", "would never run"),
        ("async def on_step_end(self, event): pass", "would never run"),
        ("def recipe_problems(self, recipe): return 'needs more'", "^hooks.mine: needs more$"),
        ("def state_dict(self): return {}", "also needs load_state_dict"),
        ("def broken(", r"cannot import .*mine\.py: SyntaxError"),
    ],
)
def test_a_hook_that_cannot_work_is_a_recipe_error(workspace, body, message):
    file = workspace.write(
        "mine.py", f"from megatron_bridge import Hook\nclass Mine(Hook):\n  {body}"
    )
    with pytest.raises(RecipeError, match=message):
        build_hooks(workspace.recipe({"hooks.mine.type": f"{file}:Mine"}), ())


def test_a_hook_may_listen_to_an_event_that_a_later_file_defines(workspace):
    header = "from megatron_bridge import Hook, events\n"
    first = workspace.write(
        "a.py", header + "class A(Hook):\n  def on_late_news(self, event): pass"
    )
    second = workspace.write(
        "b.py", header + "class LateNews(events.Event): pass\nclass B(Hook): pass"
    )
    recipe = workspace.recipe(
        {"hooks": {"a": {"type": f"{first}:A"}, "b": {"type": f"{second}:B"}}}
    )
    assert list(build_hooks(recipe, ()))[-2:] == ["a", "b"]
