import pytest

from megatron_bridge.config.secrets import public_settings, without_secrets


@pytest.mark.parametrize(
    "name",
    ["api_key", "apiKey", "HF_TOKEN", "PGPASSWORD", "secret_value", "aws_access_key_id", "headers"],
)
def test_what_is_named_like_a_secret_is_left_out_with_all_below_it(name):
    values = {"hooks": {"mine": {name: {"inner": "hunter2"}, "limit": 3}}, name: "hunter2"}
    assert public_settings(values) == {"hooks.mine.limit": 3}


@pytest.mark.parametrize("name", ["tokenizer", "train_tokens", "eos_token", "text_key", "author"])
def test_names_that_only_resemble_one_stay(name):
    assert public_settings({"data": {name: "x"}}) == {f"data.{name}": "x"}


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("postgresql://me:hun/t@er2@db:5432/runs", "postgresql://***@db:5432/runs"),
        ("https://hunter2@example.com/a", "https://***@example.com/a"),
        ("s3://b/f?part=1&X-Amz-Signature=hunter2&n=2", "s3://b/f?part=1&X-Amz-Signature=***&n=2"),
        ("url=https://example.com?token=hunter2", "url=https://example.com?token=***"),
        ("host=db password='hunter 2' port=1", "host=db password=*** port=1"),
        ("notify --api-key hunter2 --loud", "notify --api-key *** --loud"),
        ('{"api_key": "hunter2", "n": 1}', '{"api_key": ***, "n": 1}'),
        ("X-Api-Key: hunter2", "X-Api-Key: ***"),
        ("password = hunter2", "password = ***"),
        ("curl -u me:hunter2 example.com", "curl -u *** example.com"),
        ("Basic bWU6aHVudGVyMg==", "***"),
        ("Bearer hunter2", "***"),
        ("use hf_" + "a" * 30, "use ***"),
        ("http://example.com:80/model@main", "http://example.com:80/model@main"),
        ("train.train_tokens=1B", "train.train_tokens=1B"),
    ],
)
def test_a_text_loses_its_secrets_and_nothing_else(text, public):
    assert without_secrets(text) == public


def test_lists_are_numbered_unless_they_are_of_numbers():
    values = {"betas": [0.9, 0.95], "args": ["--token", "hunter2", "-v"], "valid": None}
    assert public_settings(values) == {"betas": [0.9, 0.95], "args.0": "--token", "args.2": "-v"}
