"""Our readers of YAML and `${}` are bounded and quick, and must agree with OmegaConf's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatron_bridge import RecipeError, limits
from megatron_bridge.config.interpolation import Interpolator
from megatron_bridge.config.loading import with_overrides
from megatron_bridge.config.options import Unresolved
from megatron_bridge.config.yaml_text import format_yaml, parse_yaml

SCALARS = st.text("019._-+eE:x", min_size=1, max_size=6) | st.sampled_from(
    ["yes", "No", "y", "~", "null", ".inf", "-.inf", "2024-01-31", "1e-3", "1.e3", "1_000", "0o7"]
)
PIECES = st.sampled_from(
    [
        *["${a}", "${b}", "${c}", "${d}", "${d.x}", "${d.y.0}", "${d.y.2}", "${.x}", "${..n}"],
        *["${n}", "${a.x}", "${s.8}", "${d.y[1]}", "${ n }", "${${key}}", "${none}", "${gone}"],
        *["${oc.env:GIVEN}", "${oc.env:UNSET}", "${oc.env:UNSET,1e3}", "${oc.env:UNSET,${b}}"],
        *["${oc.select:b}", "${oc.select:gone,5}", "${oc.decode:'[1, 2]'}", "${oc.dict.keys:s}"],
        *["\\${a}", "\\\\${n}", "\\\\\\${a}", "\\", "$", "}", "/x", "???"],
    ]
)
TEXTS = st.lists(PIECES, min_size=1, max_size=2).map("".join)


@settings(max_examples=200)
@given(SCALARS)
def test_a_scalar_is_read_as_omegaconf_reads_it_and_text_stays_text(written):
    try:
        expected = OmegaConf.to_container(OmegaConf.create(f"key: {written}"))
    except Exception:
        with pytest.raises(RecipeError):
            parse_yaml(f"key: {written}", "here")
    else:
        assert repr(parse_yaml(f"key: {written}", "here")) == repr(expected)
    assert parse_yaml(format_yaml({written: written}), "here") == {written: written}


def test_anchors_and_merge_keys_work_but_a_repeated_key_does_not():
    text = "a: &a {x: 1, y: 2}\nb: &b {<<: *a, y: 3}\nc: {<<: [*b, *a], z: *a}"
    assert parse_yaml(text, "here") == OmegaConf.to_container(OmegaConf.create(text))
    for text, message in {
        "a: 1\na: 2": "here, line 2: found duplicate key a",
        "a: {null: 1}": "found a null key",
        "a: !!bool maybe": "Correct the YAML",
        "a: !!python/object/apply:os.getcwd []": "could not determine a constructor",
    }.items():
        with pytest.raises(RecipeError, match=message):
            parse_yaml(text, "here")


@settings(max_examples=150)
@given(TEXTS, TEXTS, TEXTS, TEXTS)
def test_interpolation_agrees_with_omegaconf(a, b, c, x):
    values = {"a": a, "b": b, "c": c, "d": {"x": x, "y": [1, "${n}"]}}
    values |= {"n": 3, "s": {8: 0.5}, "key": "b", "none": None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIVEN", "${a}")
        interpolator, config = Interpolator(values), OmegaConf.create(values)
        for keys, text in {("a",): a, ("b",): b, ("c",): c, ("d", "x"): x}.items():
            try:
                expected = OmegaConf.select(config, ".".join(keys), throw_on_missing=True)
                if OmegaConf.is_config(expected):
                    expected = OmegaConf.to_container(expected, resolve=True, throw_on_missing=True)
            except (OmegaConfBaseException, RecursionError):
                assert isinstance(interpolator.fill(text, keys), Unresolved)
            else:
                # Inside a string, OmegaConf prints a section without filling it in.
                if "{'x'" not in str(expected) or isinstance(expected, dict):
                    assert interpolator.fill(text, keys) == expected


def test_a_long_text_with_backslashes_is_no_expression():
    text = "Match \\d+ in a\\\\b. " * 200
    filled = with_overrides({"a": 1}, {"b": text + "${a}" + text + "\\"})
    assert filled["b"] == f"{text}1{text}\\"


def test_too_many_sources_are_refused_before_the_rest_is_parsed():
    items = "a," * (limits.SOURCES.most + 1)
    with pytest.raises(RecipeError, match=limits.SOURCES.problem("file: data.valid")):
        parse_yaml(f"data: {{train: [b], valid: [{items} not YAML: ]]]", "file")
    assert len(parse_yaml(f"hooks: {{train: [{items}]}}", "file")["hooks"]["train"]) > 100_000
