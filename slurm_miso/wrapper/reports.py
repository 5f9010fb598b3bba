"""Brings the wrapper's report to the daemon up to date."""

from dataclasses import replace

from slurm_miso.model.messages import MAX_NOTICE_LENGTH, MAX_NOTICES, Report
from slurm_miso.wrapper.program.program import Program

_MAX_RATE = 1e9  # the most that the daemon accepts


def with_notice(report: Report, text: str) -> Report:
    printable = "".join(filter(str.isprintable, text))
    notice = printable.encode()[:MAX_NOTICE_LENGTH].decode(errors="ignore")  # a report has a limit in bytes
    return replace(report, notices=(*report.notices, notice)[:MAX_NOTICES])


def with_progress(report: Report, program: Program, earlier_batches: int) -> Report:
    """What the program has not shown yet, as after a restart, keeps its last value."""
    offset = earlier_batches if program.counts_from_zero else 0
    batches, total = report.batches, report.total
    if program.meter.first is not None:
        batches, total = offset + program.meter.latest, None
    if program.total:
        total = program.total
    elif program.stop:
        total = offset + program.stop
    report = replace(report, batches=batches, total=total, startup_s=program.startup_s or report.startup_s)
    rate, rate_s = program.meter.rate()
    return replace(report, rate=min(rate, _MAX_RATE), rate_s=rate_s) if rate else report


def with_peak(report: Report, program: Program, used_mib: int) -> Report:
    """The program's own figure is exact. `used_mib` is what the driver has shown of its slice."""
    if program.peak_mib:
        return replace(report, peak_mib=program.peak_mib, peak_is_exact=True)
    if used_mib:
        return replace(report, peak_mib=used_mib, peak_is_exact=False)
    return report
