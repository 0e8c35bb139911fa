"""Carries out `run.request_blend` and `run.request_skip_data`, between two steps."""

from collections.abc import Mapping

from megatron_bridge.core.progress import Source
from megatron_bridge.data.loading.feed import Feed
from megatron_bridge.data.sampling.blend import exact_shares, proportions
from megatron_bridge.data.sources.corpus import Corpus
from megatron_bridge.errors import InputError, suggest
from megatron_bridge.training.agreement.exchange import Agreement
from megatron_bridge.training.agreement.requests import SetBlend, SkipData, Steer
from megatron_bridge.training.state.progress import RunProgress


def checked_weights(weights: Mapping[str, float], corpus: Corpus) -> tuple[tuple[str, float], ...]:
    """The weights as `SetBlend` holds them."""
    sources = {part.name: Source(name=part.name, size=part.size) for part in corpus.splits["train"]}
    for name in weights:
        if name not in sources:
            hint = suggest(str(name), list(sources))
            raise InputError(f"request_blend: data.train has no source {name!r:.60}. {hint}")
    if not any(weights.values()):
        raise InputError("request_blend: every weight is 0. Give some source a weight above 0.")
    try:
        shares = exact_shares(weights.get(name, 0) for name in sources)
        corpus.blend.check_shares(shares, list(sources.values()))
    except InputError as error:
        raise InputError(f"request_blend: {error}") from None
    return tuple((name, weights[name]) for name in sources if weights.get(name))


def steer(feed: Feed, progress: RunProgress, agreement: Agreement) -> None:
    """Apply the requests that are due. All ranks have the same, so they need no collective."""
    if not (requests := agreement.take(Steer, lambda each: each.step <= progress.now.step)):
        return
    skip = max((each.samples for each in requests if isinstance(each, SkipData)), default=0)
    latest = {each.hook: each for each in requests if isinstance(each, SetBlend)}
    weights = _agreed_weights(list(latest.values()), feed) if latest else None
    feed.steer(progress.now.samples, progress.skipped_data, skip, weights)


def _agreed_weights(requests: list[SetBlend], feed: Feed) -> list[float]:
    def listed(request: SetBlend) -> list[float]:
        weights = dict(request.weights)
        return [weights.get(part.name, 0.0) for part in feed.parts]

    # By name, since the order in which requests arrive depends on the ranks that made them.
    first, *others = sorted(requests, key=lambda each: each.hook or "")
    for other in others:
        if proportions(exact_shares(listed(other))) != proportions(exact_shares(listed(first))):
            raise InputError(
                f"hook {first.hook!r} calls {first.call} and hook {other.hook!r} calls "
                f"{other.call} for the same step. Let only one of them set the blend."
            )
    return listed(first)
