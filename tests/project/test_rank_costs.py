"""A rank's bookkeeping does not grow with the ranks, by the benchmark's own count."""

from jobs import ROOT


def test_a_rank_handles_at_most_twice_the_bytes_among_eight_times_the_ranks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import rank_costs

    monkeypatch.setattr(rank_costs, "OUTSIDE_LAYERS", {})
    small = {"layers": 1, "metrics": 40, "checkpoints": 3}
    rank_costs.measure(8, **small)  # or imports would count as reads
    few, many = (rank_costs.measure(size, **small) for size in (16, 128))
    for name in ("step", "save", "resume"):
        (other, main), (other_of_many, main_of_many) = few[name], many[name]
        assert 0 < other_of_many.exchanged <= 1.1 * other.exchanged, name
        assert other_of_many.in_files <= 2 * other.in_files, name
        assert (sum(main_of_many) > 3 * sum(main)) == (name != "step"), name
