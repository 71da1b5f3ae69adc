"""A run's report: one HTML file that needs no network."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup, escape

from bitflip.reports.comparison import compare
from bitflip.reports.cuts import most_critical, thinned
from bitflip.reports.drill_page import drill_figures, drill_headline
from bitflip.reports.explorer import count_of_flips, words_to_explore
from bitflip.reports.where import where_critical
from bitflip.runs.record import Record
from bitflip.studies.hardening import Hardening
from bitflip.studies.scan.summary import ScanSummary
from bitflip.studies.summary import Summary
from bitflip.studies.sweep.summary import SweepSummary
from bitflip.studies.tape.summary import TapeSummary
from bitflip.studies.transient.summary import TransientSummary
from bitflip.tasks.scenes import colour_of
from bitflip.text import percent, printable, shortened

if TYPE_CHECKING:
    from bitflip.reports.figure import Figure

EXPORTS = "window.vegaEmbed = vegaEmbed;"
LONGEST_TEXT = 2000
MOST_CHART_BYTES = 2_000_000
"""Of the charts that each run adds to a report of several."""
# Controls, lone surrogates and non-characters break a saved SVG. Overrides reorder what follows.
UNSHOWABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def render(record: Record, summary: Summary) -> str:
    figures = _shared_figures({"": summary}) + _own_figures(summary, "")
    has_own = (resources.files(__package__) / "templates" / f"{record.study}.html").is_file()
    return fill(
        f"{record.study if has_own else 'study'}.html",
        record=record,
        summary=summary,
        figures=figures,
    )


def render_together(runs: Mapping[str, tuple[Record, Summary]]) -> str:
    records = {label: record for label, (record, _) in runs.items()}
    summaries = {label: summary for label, (_, summary) in runs.items()}
    figures, room, uncharted = _shared_figures(summaries), MOST_CHART_BYTES, 0
    for label, summary in summaries.items():
        own = _own_figures(summary, f"{label}: ") if room > 0 else []
        room -= len(json.dumps(own))
        if room > 0:
            figures += own
        elif not isinstance(summary, SweepSummary):
            uncharted += 1
    verdicts, differences = compare(runs)
    return fill(
        "together.html",
        verdicts=verdicts,
        differences=differences,
        summaries=summaries,
        records=records,
        limits=list(dict.fromkeys(limit for r in records.values() for limit in r.limits)),
        figures=figures,
        uncharted=uncharted,
    )


def render_hardening(result: Hardening) -> str:
    from bitflip.reports.hardening_chart import hardening_figures

    figures = hardening_figures(result)
    return fill(
        "hardening.html", result=result, limits=result.limits(), figures=figures, records={}
    )


def is_report(path: Path) -> bool:
    """Whether the file is one of ours, and so may be replaced."""
    try:
        with path.open("rb") as file:
            return b'<meta name="generator" content="bitflip">' in file.read(400)
    except OSError:
        return False


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(vega=_vega(), **values)


def _shared_figures(summaries: Mapping[str, Summary]) -> list["Figure"]:
    """Tapes share a chart, and so do sweeps that have the same kind of score."""
    from bitflip.reports.sweep_charts import sweep_figures  # Importing altair takes a second.
    from bitflip.reports.tape_charts import survival_figure

    tapes = {}
    sweeps: dict[tuple[str, bool], dict[str, SweepSummary]] = defaultdict(dict)
    for label, summary in summaries.items():
        if isinstance(summary, SweepSummary):
            sweeps[summary.score_name, summary.is_percentage][label] = summary
        elif isinstance(summary, TapeSummary):
            tapes[label or summary.format] = summary
    figures = [figure for group in sweeps.values() for figure in sweep_figures(group)]
    return figures + ([survival_figure(tapes)] if tapes else [])


def _own_figures(summary: Summary, prefix: str) -> list["Figure"]:
    from bitflip.reports.scan_charts import scan_figures
    from bitflip.reports.tape_charts import trace_figure
    from bitflip.reports.transient_charts import transient_figures

    if isinstance(summary, TapeSummary):
        return [trace_figure(summary, prefix)]
    charts: dict[type, Any] = {ScanSummary: scan_figures, TransientSummary: transient_figures}
    figures = charts[type(summary)](summary) if type(summary) in charts else []
    return [figure._replace(title=prefix + figure.title) for figure in figures]


def _legible(value: Any) -> Any:
    """Every text that reaches the page or its scripts passes through here."""
    if isinstance(value, Markup):
        return value
    if isinstance(value, str):
        return UNSHOWABLE.sub(lambda match: printable(match[0]), shortened(value, LONGEST_TEXT))
    if isinstance(value, dict):
        return {key: _legible(item) for key, item in value.items()}
    return list(map(_legible, value)) if isinstance(value, list | tuple) else value


def _unbroken(text: str) -> Markup:
    """A browser would break 1e-6 at its hyphen."""
    escaped = str(escape(_legible(text)))
    return Markup(re.sub(r"[\d.]+e-\d+", r'<span class="number">\g<0></span>', escaped))


def _capitalised(name: str) -> str:
    """
    >>> [_capitalised(name) for name in ("mean IoU", "mAP", "AUC")]
    ['Mean IoU', 'mAP', 'AUC']
    """
    return name if name[1:2].isupper() else name[:1].upper() + name[1:]


def _source(name: str) -> str:
    """A file of templates/, or one that lies in another package, as `package:file`."""
    package, _, file = name.rpartition(":")
    folder = resources.files(package) if package else resources.files(__package__) / "templates"
    return (folder / file).read_text(encoding="utf-8")


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_legible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(
        percent=percent,
        grouped="{:,}".format,
        number="{:.6g}".format,
        legible=_legible,
        shortened=shortened,
        thinned=thinned,
        most_critical=most_critical,
        words_to_explore=words_to_explore,
        count_of_flips=count_of_flips,
        unbroken=_unbroken,
        capitalised=_capitalised,
        colour=colour_of,
        unshortened=escape,
        where_critical=where_critical,
        drill_headline=drill_headline,
        drill_figures=drill_figures,
    )
    return templates


@cache
def _vega() -> Markup:
    import altair
    import vl_convert

    version = ".".join(altair.SCHEMA_VERSION.split(".")[:2])
    return Markup(vl_convert.javascript_bundle(EXPORTS, version).replace("</script", r"<\/script"))
