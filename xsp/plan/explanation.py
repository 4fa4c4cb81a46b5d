"""All that `xsp plan` says of one layout."""

from dataclasses import dataclass

from xsp.api.backend import Work
from xsp.check.advice import bubble
from xsp.check.subject import Findings, Subject
from xsp.plan.contents import Contents
from xsp.plan.split import Split
from xsp.plan.steps import Steps
from xsp.plan.usage import Memory, Traffic, busiest_work, first_step, rehearse_step


@dataclass(frozen=True)
class Explanation:
    steps: Steps
    data: Contents | None
    split: Split
    memory: Memory
    traffic: Traffic
    bubble: float
    work: Work


def explain(subject: Subject, found: Findings) -> Explanation | None:
    """None if a rank's step fails. A job that is only too large for its card is still explained."""
    step = first_step(subject)
    if not (rehearsals := rehearse_step(subject, step, found)):
        return None
    return Explanation(
        Steps.of(subject),
        Contents.of(subject),
        Split.of(subject, step, rehearsals.values()),
        Memory.of(subject, rehearsals),
        Traffic.of(subject, step, rehearsals),
        bubble(subject.grid.pp, subject.micro_batches),
        busiest_work(subject, step, rehearsals),
    )
