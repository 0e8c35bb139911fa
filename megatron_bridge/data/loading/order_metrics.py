"""The metrics that record a requested blend or skip, in the first step that it affects."""

from collections.abc import Mapping

from megatron_bridge.data.loading.feed import Feed
from megatron_bridge.data.order import Skipped

_SKIPPED = "data/skipped_samples"


def order_metrics(feed: Feed, samples: int, skipped: Skipped) -> dict[str, float]:
    """For the step that follows `samples` samples."""
    order = feed.order
    if order.stored.samples != samples:
        return {}
    metrics: dict[str, float] = {_SKIPPED: order.stored.skipped} if order.stored.skipped else {}
    blend = order.stored.blend
    if blend and blend.requested and blend.position == order.position(samples, skipped):
        for part, key in zip(feed.parts, order.keys, strict=True):
            metrics[_weight(part.name)] = blend.requested.get(key, 0.0)
    return metrics


def steer_as_logged(feed: Feed, metrics: Mapping[str, float], skipped: Skipped) -> None:
    """Repeat the requests that a step's metrics record, unless `feed` has followed them."""
    skip = max(0, int(metrics.get(_SKIPPED, 0)) - feed.order.stored.skipped)
    weights = [metrics.get(_weight(part.name), 0.0) for part in feed.parts]
    if skip or any(weights):
        samples = int(metrics["samples"] - metrics["batch_size"])
        feed.steer(samples, skipped, skip, weights if any(weights) else None)


def _weight(name: str) -> str:
    return f"source/{name}/weight"
