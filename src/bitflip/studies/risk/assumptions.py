"""What an estimate rests on, in the words that it prints."""

from bitflip.studies.risk.summary import in_hours
from bitflip.studies.scan.summary import ScanSummary
from bitflip.studies.summary import Summary
from bitflip.studies.sweep.summary import SweepSummary
from bitflip.studies.transient.summary import TransientSummary
from bitflip.text import counted

NO_QUALIFICATION = "This is an estimate from injected faults, and no hardware qualification."
OF_A_DRILL = (
    "Coverage weighs the drill's critical single flips of each kind by the scan's counts. A kind "
    "of which the drill found none counts as missed. A check of the weights notices a flip only "
    "when it next runs, and the answers until then may be wrong."
)


def of_scan(scan: ScanSummary, *, is_listed: bool, has_target: bool) -> list[str]:
    applicable = {
        f"Only the {counted(scan.flips, 'listed bit')} can flip. The rest add a risk that is not "
        "counted, and the list is not taken for a sample of them.": is_listed,
        "A scan tries flips alone, and so does the estimate, which flatters the model as harmless "
        "flips pile up. The interval allows for that: at its bottom, any two wrong bits break the "
        "model. A sweep measures what lies between.": True,
        "No critical flip was seen, so there is a bound and no estimate.": not scan.critical,
        "The fast method can miss critical flips. The interval takes its audit's bound.": bool(
            scan.audit
        ),
        "The audit is scaled up from the sample, which is approximate.": bool(
            scan.audit and scan.interval
        ),
        "Under SECDED, the estimate spreads the critical bits evenly over code words, which is "
        "worst. The interval reaches to their being packed together.": True,
        "A protected bit never flips, and the others have no SECDED.": has_target,
    }
    return [sentence for sentence, applies in applicable.items() if applies]


def of_sweep(sweep: SweepSummary) -> list[str]:
    clean = ", ".join(f"{sweep.show_score(c.clean_score)} in {c.format}" for c in sweep.curves)
    secded = (
        "The sweep was of memory under SECDED, so it says nothing of memory without."
        if sweep.faults == "secded"
        else "The flips that pass SECDED come in pairs, and are taken to act like as many "
        "scattered ones. A sweep with SECDED as its fault model measures them."
    )
    if_so = {
        "The search stopped each rate's trials by what they showed, so the bounds are approximate. "
        "A sweep of listed rates gives strict ones.": sweep.was_searched,
        "The verdicts of sampled trials are taken to be right.": sweep.has_estimates,
    }
    return [
        f"Each format is judged against its own clean {sweep.score_name}: {clean}.",
        "More flips never mend a broken model. That alone bounds the chance of failure between and "
        "beyond the levels that were tried. An estimate interpolates, and is left out where those "
        "levels do not reach: sweep further to get one.",
        secded,
        *(sentence for sentence, applies in if_so.items() if applies),
    ]


def of_transient(run: TransientSummary, held_hours: float, interval_hours: float) -> list[str]:
    return [
        f"Each activation spends {in_hours(held_hours)} in memory, in an inference every "
        f"{in_hours(interval_hours)}. Upsets at other times, and in weights, are not counted.",
        f"A failure is one answer that is changed or not finite. Of all faults, {run.outcomes.sdc} "
        f"are silent, and {run.outcomes.due} show as an error.",
        "Upsets come at a steady rate, and at most one strikes an inference. The intervals leave "
        "out the error of that rate, which differs a hundredfold between devices.",
        NO_QUALIFICATION,
    ]


def of_any(run: Summary) -> list[str]:
    loss = f"a loss of over {100 * run.tolerance:g}% in {run.score_name}"
    failure = loss if run.fixed_threshold is None else f"any {run.score_name} {run.show_line()}"
    return [
        f"A failure is {failure} on the run's own data. Only the exposed bits flip: no other "
        "tensor, activation, code or logic.",
        "Upsets come at a steady rate, each to one bit, and never undo one another. The intervals "
        "leave out the error of that rate, which differs a hundredfold between devices.",
        "SECDED is a (72, 64) code that corrects on reading, and passes a word with two wrong bits "
        "on to the model. If 1 upset in 100 strikes two bits of a word, it gains only about a "
        "hundredfold, whatever is shown here.",
        "A scrub restores every bit. It clears flips that pile up and ends an outage, but does not "
        "stop a flip that is critical alone.",
        "FIT is a billion hours over the mean time. Where flips pile up, the failure rate starts "
        "below that and rises with age.",
        NO_QUALIFICATION,
    ]
