"""The chart of a model's critical bits, before and after hardening."""

from collections import Counter

import altair as alt

from bitflip.reports.cuts import labels
from bitflip.reports.figure import HARM, Figure, chart_of
from bitflip.studies.hardening import Hardening
from bitflip.studies.scan.summary import ScanSummary

SAFE = "#2f6f9f"
TENSORS_DRAWN = 8


def hardening_figures(result: Hardening) -> list[Figure]:
    if not (result.before.scan and result.after.scan):
        return []
    scans = {"before": result.before.scan, "after hardening": result.after.scan}
    counts = {when: _critical_by_tensor(scan) for when, scan in scans.items()}
    both = sum(counts.values(), Counter[str]())
    worst = [name for name, _ in both.most_common(TENSORS_DRAWN)]
    names = dict(zip(worst, labels(worst), strict=True))
    rows = [
        {"model": when, "tensor": label, "bits": own[name]}
        for when, own in counts.items()
        for name, label in names.items()
    ]
    if len(both) > len(worst):
        rest = both.keys() - names.keys()
        rows += [
            {"model": when, "tensor": "all others", "bits": sum(own[name] for name in rest)}
            for when, own in counts.items()
        ]
    base = chart_of(rows).encode(
        x=alt.X("bits:Q", title="critical bits").axis(tickCount=5),
        y=alt.Y("tensor:N", sort=None, title=None),
        yOffset=alt.YOffset("model:N", sort=list(scans)),
    )
    colour = alt.Color("model:N", title=None).scale(domain=list(scans), range=[HARM, SAFE])
    base = base.encode(color=colour.legend(orient="top"))
    chart = base.mark_bar() + base.mark_text(align="left", dx=4).encode(
        text=alt.Text("bits:Q", format=",")
    )
    chart = chart.properties(width=520, height=alt.Step(14))
    caption = "Estimates from the two scans, by tensor."
    return [Figure.of("Scan, harden, scan again", caption, chart, [result.model])]


def _critical_by_tensor(scan: ScanSummary) -> Counter[str]:
    return Counter({t.name: round(t.share * (t.size or 0) * len(t.fields)) for t in scan.tensors})
