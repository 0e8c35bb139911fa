"""The manual's code runs, its recipes and commands load, its links resolve, its tables are fresh.

A block whose first line is a comment such as `# my_hooks.py` is a file for the rest of its page.
A YAML block with neither `base` nor `run_dir` is a change to the recipe `tiny`.
"""

import ast
import functools
import inspect
import itertools
import json
import re
import runpy
import shlex
import shutil
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import typer
from markdown_it import MarkdownIt
from support import prose

from megatron_bridge import Hook, Recipe, Trainer, hooks
from megatron_bridge.cli import app
from megatron_bridge.planning.plan import check_apart_from_data

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.md")])
EXEMPT = {
    "model.pretrained=facebook/esm2": "loading this recipe downloads the model's weights",
    "hooks.goldfish.one_in": "it needs the research fork, which test_examples.py installs",
    "model.num_layer=2": "it is a bad recipe on purpose",
    "teacher: HuggingFaceTB/SmolLM2-360M": "checking this recipe downloads the teacher's weights",
    "test_it_keeps_the_promises": "a whole verify is slow, and test_examples.py makes this call",
}
"""A part of each recipe or command, or the name of each function, that is not tried, and why."""
PLACEHOLDERS = {"RECIPE": "tiny", "N": "1"}
HUB_CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
}
SMALL_TINY = {
    "base": str(ROOT / "recipes/tiny.yaml"),
    "device": "cpu",
    "model": {"hidden_size": 32, "ffn_hidden_size": 48, "seq_length": 16},
    "data": {"train": "corpus.txt"},
    "train": {"train_iters": 2, "global_batch_size": 4},
    "hooks": {"console": False, "evaluation": {"samples": 4}},
}


class Snippet(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def file(self):
        named = re.match(r"# (\w+\.(?:py|yaml))\n", self.text)
        return Path(named[1] if named else f"line_{self.line}.{self.language}")


@functools.cache
def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline_tokens(page, *kinds):
    for token in tokens_of(page):
        yield from ((token.map[0] + 1, each) for each in token.children or () if each.type in kinds)


def blocks_of(page):
    fences = [token for token in tokens_of(page) if token.type == "fence"]
    return [Snippet(page, each.map[0] + 1, each.info, each.content) for each in fences]


def commands_of(page):
    """Each line of a shell block, and each span of code, that calls our command."""
    lines = [(line, each.content) for line, each in inline_tokens(page, "code_inline")]
    for block in blocks_of(page):
        if block.language == "sh":
            joined = block.text.replace("\\\n", " ").splitlines()
            lines += [(block.line, text) for text in joined if not text.startswith("#")]
    for line, text in lines:
        if call := re.search(
            r"(?:(?<![\w/])megatron-hooks|scripts/run|-m megatron_bridge) (.+)", text
        ):
            yield Snippet(page, line, "sh", call[1])


def to_try(snippets):
    return [each for each in snippets if not any(part in each.text for part in EXEMPT)]


BLOCKS = [block for page in PAGES for block in blocks_of(page)]
COMMANDS = [command for page in PAGES for command in commands_of(page)]


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """Puts a page's files in the working folder, with stand-ins for what a reader would have."""

    def lay_out(page):
        for block in blocks_of(page):
            is_part = block.language == "yaml" and not re.search("(?m)^(base|run_dir):", block.text)
            block.file.write_text("base: tiny\n" * is_part + block.text)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    Path("corpus.txt").write_text(prose(20_000))
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy(ROOT / "examples/pendulum/pendulum.py", tmp_path)
    model = Path("HuggingFaceTB/SmolLM2-135M")  # a folder of that name goes before the hub
    model.mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(HUB_CONFIG))
    yield lay_out
    for file in tmp_path.glob("*.py"):  # another page may have a file of the same name
        sys.modules.pop(file.stem, None)


def run_python(block):
    """Its hooks then train and resume, and its tests are called."""
    defined = runpy.run_path(str(block.file.absolute()), run_name=block.file.stem)
    own = [v for v in defined.values() if getattr(v, "__module__", None) == block.file.stem]
    kinds = [each for each in own if inspect.isclass(each) and issubclass(each, Hook)]
    for steps in (2, 3) if kinds else ():
        changes = {"run_dir": f"runs/{block.file.stem}", "train.train_iters": steps}
        result = Trainer(Recipe.load("tiny", changes), [kind() for kind in kinds]).fit()
        assert result.step == steps
    for test in own:
        if test.__name__.startswith("test_") and test.__name__ not in EXEMPT:
            test(Path(test.__name__).absolute())


def with_marks(block):
    """Its code, with each function leaving a file when it runs, and the files to expect."""
    tree, marks = ast.parse(block.text), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name not in EXEMPT:
            marks.add(mark := Path(f"{node.name} at line {block.line + node.lineno}").absolute())
            node.body[:0] = ast.parse(f"open({str(mark)!r}, 'w').close()").body
    return ast.unparse(tree), marks


def check(source, overrides=(), ranks=None):
    recipe = Recipe.load(source, overrides)
    check_apart_from_data(recipe, ranks or recipe.parallel.fewest_ranks)


def test_no_snippet_is_overlooked():
    assert {block.language for block in BLOCKS} == {"python", "yaml", "sh", "toml", "text"}
    assert len(COMMANDS) > 30
    for part in EXEMPT:
        snippets = COMMANDS + [block for block in BLOCKS if block.language != "sh"]
        assert sum(part in each.text for each in snippets) == 1, part
    for block in BLOCKS:
        assert block.language != "toml" or tomllib.loads(block.text)


@pytest.mark.parametrize(
    "page",
    dict.fromkeys(block.page for block in BLOCKS if block.language == "python"),
    ids=lambda page: page.name,
)
def test_every_function_on_a_page_runs(page, lay_out):
    lay_out(page)
    Path("tiny").write_text(json.dumps(SMALL_TINY))  # a file goes before a bundled recipe
    marks = set()
    for block in blocks_of(page):
        if block.language == "python":
            code, more = with_marks(block)
            block.file.write_text(code)
            marks |= more
    for block in blocks_of(page):
        if block.language == "python":
            run_python(block)
        elif block.language == "yaml" and ".py:" in block.text:
            changes = {"run_dir": f"runs/{block.file.stem}", "train.train_iters": 2}
            assert Trainer(Recipe.load(block.file, changes)).fit().step == 2
    assert [mark.name for mark in marks if not mark.exists()] == []


@pytest.mark.parametrize("block", [b for b in to_try(BLOCKS) if b.language == "yaml"], ids=str)
def test_a_recipe_is_sound(block, lay_out):
    lay_out(block.page)
    check(block.file, ["data.train=corpus.txt"] if "???" in block.text else [])


@pytest.mark.parametrize("command", to_try(COMMANDS), ids=str)
def test_a_command_parses_and_its_recipe_is_sound(command, lay_out):
    lay_out(command.page)
    words = itertools.takewhile(
        lambda word: word not in (">", "|"), shlex.split(command.text, True)
    )
    name, *arguments = (PLACEHOLDERS.get(word, word) for word in words)
    group = typer.main.get_command(app)
    if name == "--help":
        return
    assert name in group.commands
    if not arguments:  # it is only mentioned
        return
    given = group.commands[name].make_context(name, arguments).params
    if "overrides" in given:
        ranks = given.get("nproc") or given.get("world_size")
        check(given.get("recipe", "tiny"), given["overrides"] or (), ranks)


def anchors_of(page):
    pairs = itertools.pairwise(tokens_of(page))
    headings = [inline.content for opening, inline in pairs if opening.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_paths_resolve(page):
    broken = []
    for _, token in inline_tokens(page, "link_open", "image"):
        link = token.attrs.get("href") or token.attrs["src"]
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (
            target.exists() and (not anchor or anchor in anchors_of(target))
        ):
            broken.append(link)
    paths = re.findall(
        r"[ `\n]((?:benchmarks|examples|recipes|scripts|tests)/[\w./-]*\w)", page.read_text("utf-8")
    )
    assert broken + [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [page.relative_to(ROOT) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page}) |" not in readme] == []


@pytest.fixture(scope="module")
def reference():
    return runpy.run_path(str(ROOT / "scripts/reference"))


def test_the_reference_tables_are_fresh(reference):
    for page in ROOT.glob("docs/**/*.md"):
        assert page.read_text("utf-8") == reference["rewritten"](page), "run scripts/reference"


def test_every_section_and_hook_has_one_table(reference):
    text = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/**/*.md"))
    regions = [(kind, subject) for _, kind, subject, _ in reference["REGION"].findall(text)]
    sections = dict(reference["sections"]())
    tabled = [sections[subject] for kind, subject in regions if kind == "keys"]
    assert sorted(tabled, key=str) == sorted(set(sections.values()), key=str)
    assert sorted(name for kind, name in regions if kind == "hook") == sorted(hooks.BUILT_IN)
