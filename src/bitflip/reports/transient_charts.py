"""The charts of a transient study."""

from collections.abc import Mapping
from typing import Any

import altair as alt

from bitflip.reports.cuts import labels
from bitflip.reports.figure import HARM, Figure, chart_of
from bitflip.studies.outcomes import OutcomeShares
from bitflip.studies.transient.summary import TransientSummary

TENSORS_DRAWN = 100


def transient_figures(summary: TransientSummary) -> list[Figure]:
    outcomes, caption = summary.outcomes, f"Shares of the faults there; {summary.source()}."
    worst = sorted(outcomes.by_tensor, key=lambda name: outcomes.by_tensor[name].masked.share)
    drawn = [name for name in outcomes.by_tensor if name in worst[:TENSORS_DRAWN]]
    by_layer = dict(zip(labels(drawn), map(outcomes.by_tensor.__getitem__, drawn), strict=True))
    by_bit = {f"bit {bit}": own for bit, own in sorted(outcomes.by_bit.items(), reverse=True)}
    cut = f" These are the {len(drawn)} least masked." if len(drawn) < len(worst) else ""
    return [
        Figure.of("By bit", caption, _bars(by_bit), [summary.model]),
        Figure.of("By layer", caption + cut, _bars(by_layer), [summary.model]),
    ]


def _bars(groups: Mapping[str, OutcomeShares]) -> Any:
    rows = [
        {"name": name, "outcome": outcome, "share": share.share, "shown": str(share)}
        for name, own in groups.items()
        for outcome, share in (("SDC", own.sdc), ("DUE", own.due))
    ]
    colour = alt.Color("outcome:N", title=None).scale(
        domain=["SDC", "DUE"], range=[HARM, "#8a97a3"]
    )
    return (
        chart_of(rows)
        .mark_bar()
        .encode(
            x=alt.X("share:Q", title="share of the faults").axis(format="%", tickCount=5),
            y=alt.Y("name:N", sort=None, title=None),
            color=colour,
            tooltip=["name:N", "outcome:N", alt.Tooltip("shown:N", title="share")],
        )
        .properties(width=480, height=alt.Step(15))
    )
