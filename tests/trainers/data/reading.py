"""A source's rows before anything interprets them."""

from easydel.trainers.data.sources.informs import open_sources


def source_of(bench, data, rules=None, streaming=False, **inform):
    return open_sources(bench.config(data, inform=inform, mixture={"rules": rules, "streaming": streaming}))[0]


def rows_of(bench, data, rules=None, **inform):
    """A broken row is "broken"."""
    rows = source_of(bench, data, rules, **inform).rows()
    return ["broken" if isinstance(row.values, ValueError) else row.values for row in rows]
