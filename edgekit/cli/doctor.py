"""`edgekit doctor`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from edgekit.cli import console
from edgekit.cli.parameters import AsJson
from edgekit.errors import BundleError

_STYLES = {"ok": None, "advice": "yellow", "problem": "red"}


def command(
    full: Annotated[bool, typer.Option("--full", help="Also build and verify the sample and every plugin.")] = False,
    report: Annotated[Path, typer.Option(metavar="FILE", help="Where --full writes its report.")] = Path(
        "edgekit-doctor.json"
    ),
    as_json: AsJson = False,
) -> None:
    """Show what this machine has and lacks, with the command that fixes each problem. Exits with 1 if there is one."""
    from edgekit.doctor.facts import gather_facts
    from edgekit.doctor.findings import Finding, examine

    facts = gather_facts()
    findings = examine(facts)
    ready = not facts.libraries["onnx"].error and not any(finding.status == "problem" for finding in findings)
    if full and ready:
        from edgekit.doctor.full_check import run_full_check

        with console.progress_bar() as progress:
            findings += run_full_check(facts.has_plugins and facts.gpu is not None, progress)
    elif full:
        findings.append(Finding("Full check", "not run: see above", "problem", "edgekit doctor --full  # once fixed"))
    healthy = not any(finding.status == "problem" for finding in findings)
    content = {"healthy": healthy, "findings": [asdict(finding) for finding in findings], "facts": asdict(facts)}
    if as_json:
        console.print_json(content)
    else:
        width = max(len(finding.topic) for finding in findings)
        for finding in findings:
            console.say(f"{finding.topic:<{width}}  {finding.text}", _STYLES[finding.status])
            if finding.fix:
                console.say(f"{'':<{width}}  Fix: {finding.fix}", "bold")
    if full:
        try:
            report.write_bytes(msgspec.json.format(msgspec.json.encode(content)))
        except OSError as error:
            raise BundleError(f"Cannot write {report}: {error.strerror}. Choose another --report.") from None
        console.note(f"Wrote {report}. Attach it to a bug report.")
    raise typer.Exit(0 if healthy else 1)
