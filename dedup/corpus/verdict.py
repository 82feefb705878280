"""What an operator should make of a report, in words."""

from typing import Any

WORTHWHILE = 1.15  # A smaller factor is not worth another moving part.
INCOMPLETE_SHARE = 0.01
FEW_REQUESTS = 50


def verdict(report: dict[str, Any]) -> dict[str, str]:
    """`kind` is "exact", "blend", "approve", "little", or "incomplete" where the log can't support a verdict."""
    incomplete = report["reading"]["incomplete"]
    if sum(incomplete.values()) > INCOMPLETE_SHARE * report["requests"]:
        causes = " ".join(f"{count:,} requests: {cause.rstrip('.')}." for cause, count in incomplete.items())
        return {"kind": "incomplete", "text": f"No verdict, since the log does not hold whole prompts. {causes}"}
    kind, text = _judge(report["headline"]["factor"])
    if approved := report["headline"]["with_withheld"]:
        now, then = (max(h["factor"]["exact"], h["factor"]["blend"]) for h in (report["headline"], approved))
        if then >= max(now * 1.05, WORTHWHILE):
            kind = "approve" if kind == "little" else kind
            text += f" Approving the withheld candidates would make the best factor {then:.2f}×."
    for advice in report["advice"][:1]:
        if (share := advice["saved_tokens"] / report["computed_tokens"]["exact"]) >= 0.05:
            text += f" Following the first advice would save about {share:.0%} of what exact reuse computes."
    return {"kind": kind, "text": text}


def caveats(report: dict[str, Any], min_tenants: int) -> list[str]:
    reading, requests, notes = report["reading"], report["requests"], []
    if reading["without_tenant"] == requests:
        notes.append(
            "No tenant field was found, so all requests count as one tenant's and nothing is nominated for sharing. "
            "The figures for prefix caching, blend's own history, repeats and advice still hold. "
            "--tenant-field names the field."
        )
    elif reading["without_tenant"]:
        notes.append(f"{reading['without_tenant']:,} requests name no tenant, and count as one tenant together.")
    if reading["without_tenant"] < requests and report["tenants"] < min_tenants:
        notes.append(f"The log has fewer than {min_tenants} tenants (--min-tenants), so nothing is nominated.")
    if report["min_tenants"] > min_tenants:
        notes.append(f"To fit --memory, only text that {report['min_tenants']} tenants send was mined.")
    if reading["without_time"]:
        notes.append(f"{reading['without_time']:,} requests have no time, and keep their place in the log.")
    if report["verdict"]["kind"] != "incomplete":
        notes += [f"{count:,} requests: {cause}" for cause, count in reading["incomplete"].items()]
    if requests < FEW_REQUESTS:
        notes.append(f"With only {requests:,} requests, the figures say little about more traffic.")
    return notes


def _judge(factor: dict[str, float]) -> tuple[str, str]:
    exact, blend = factor["exact"], factor["blend"]
    if exact >= WORTHWHILE:
        more = f" Blend, which is approximate, makes it {blend:.2f}×." if blend >= exact * 1.05 else ""
        return "exact", f"Worth it: exact reuse computes {exact:.2f}× fewer tokens than an isolated prefix cache.{more}"
    if blend >= WORTHWHILE:
        return "blend", (
            f"Worth it with blend, which is approximate and needs the embedded engine: {blend:.2f}× fewer tokens than "
            f"an isolated prefix cache. Exact reuse, which is all that vLLM can take, gives {exact:.2f}×."
        )
    return (
        "little",
        f"Little to gain over an isolated prefix cache: {exact:.2f}× with exact reuse, {blend:.2f}× with blend.",
    )
