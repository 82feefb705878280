"""Formats a report's figures and notes, for the terminal and for the page."""

from typing import Any

_NEARLY_ALL = 0.9
POLICY_NAMES = {
    "isolated_prefix": "isolated prefix cache",
    "pooled_prefix": "pooled prefix cache (leaks)",
    "exact": "exact",
    "blend": "blend",
}
DEPLOYMENT_NAMES = {
    ("vllm", "isolated"): "vLLM, a salt for each tenant",
    ("vllm", "as_sent"): "vLLM with the gateway, as sent",
    ("vllm", "arranged"): "vLLM with the gateway, arranged",
    ("embedded", "isolated"): "embedded, nothing published",
    ("embedded", "as_sent"): "embedded, as sent",
    ("embedded", "arranged"): "embedded, arranged",
    ("embedded", "blend"): "embedded, blend (approximate)",
}


def size(count: float) -> str:
    """A number of bytes in binary units, such as "1.5 GiB"."""
    for unit in ("KiB", "MiB", "GiB"):
        count /= 1024
        if count < 1024:
            return f"{count:,.1f} {unit}"
    return f"{count / 1024:,.1f} TiB"


def short(count: float) -> str:
    for limit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= limit:
            return f"{count / limit:.3g}{suffix}"
    return f"{count:.3g}"


def money(amount: float) -> str:
    return f"{amount:,.2f}" if amount >= 1 else f"{amount:.4f}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def times(factor: float | None) -> str:
    return "-" if factor is None else f"{factor:.{2 if factor < 10 else 1}f}×"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def line_of(section: dict[str, Any], engine: str, setup: str) -> dict[str, Any]:
    """One deployment's figures in a report, its headline or a family's row."""
    lines: list[dict[str, Any]] = section["by_deployment"]
    return next(line for line in lines if (line["engine"], line["setup"]) == (engine, setup))


def has_conversations(section: dict[str, Any]) -> bool:
    """Whether a report or its headline counts enough later turns to speak for whole conversations."""
    requests = section["requests" if "requests" in section else "scored_on_requests"]
    return bool(section["first_requests"] < _NEARLY_ALL * requests)


def overall(section: dict[str, Any]) -> str:
    return "whole conversations" if has_conversations(section) else "all requests"


def leading_section(report: dict[str, Any]) -> dict[str, Any]:
    """The held-out headline, or the whole log if only that shows any family."""
    headline: dict[str, Any] = report["headline"]
    return report if report["by_family"] and not headline["mined_families"] else headline


def deployment_notes(report: dict[str, Any]) -> list[str]:
    """What the lines of the leading section were measured on, and what they assume."""
    section, headline = leading_section(report), report["headline"]
    scope = (
        f"Mined on the first {counted(headline['mined_on_requests'], 'request')} and scored on the other "
        f"{headline['scored_on_requests']:,}, with what an import publishes without approval."
        if section is headline
        else "An upper bound, mined and scored on the whole log, since its earlier half shows no family."
    )
    notes = [
        f"{scope} A factor is how many times fewer tokens are computed than on that engine's first line.",
        f"A first request brings a system prompt that is new to its cache; there are {section['first_requests']:,}. "
        f"Its time assumes {report['prefill_rate']:,.0f} tokens a second (--prefill-rate). "
        f"Builds are counted only under '{overall(section)}'.",
    ]
    if report["price"] is not None:
        is_long = section["by_deployment"][0]["monthly_cost"] is not None
        month = (
            "A month is 30 days at this log's rate" if is_long else "The log's times are too few or close for a month"
        )
        notes.append(f"{month}; --price is {report['price']:g} a million tokens computed.")
    return notes


def advice_by_family(report: dict[str, Any]) -> dict[str | None, list[dict[str, Any]]]:
    """Each family's obstacles in the prompt's order, and under None the other advice."""
    groups: dict[str | None, list[dict[str, Any]]] = {row["family"]: [] for row in report["by_family"]}
    for advice in sorted(report["advice"], key=lambda advice: advice["place"] or 0):
        groups.setdefault(advice["family"], []).append(advice)
    return {family: rows for family, rows in groups.items() if rows}


def saving_note(advice: dict[str, Any]) -> str:
    saved, together = advice["saved_tokens"], advice["saved_with_earlier_tokens"]
    note = f"It is in {counted(advice['requests'], 'request')}. Mending it alone saves "
    note += f"about {saved:,} tokens" if saved else "nothing"
    if (advice["place"] or 1) > 1:
        note += f". Mending it and the obstacles before it saves about {together:,} tokens"
    return f"{note}."


def prediction_note(predictions: dict[str, Any]) -> str:
    note = (
        f"Learned predictions for {counted(predictions['chunks'], 'chunk')}: {counted(predictions['pairs'], 'pair')} "
        f"and {counted(predictions['classifiers'], 'text classifier')}."
    )
    if trial := predictions["held_out"]:
        note += (
            f" For {counted(trial['tenants'], 'tenant')} left out of a trial, {trial['guesses']} guesses held "
            f"{trial['recall']['pairs']:.0%} of the next request's chunks; "
            f"the {trial['guesses']} most popular held {trial['recall']['popularity']:.0%}."
        )
    return note


def cost_note(price: float, requests: int) -> str:
    return (
        f"Cost is for {counted(requests, 'request')}, in the currency of --price: {price:g} a million tokens computed."
    )


def narrowing_note(narrowing: dict[str, Any]) -> str:
    return (
        f"About {narrowing['missed_tokens']:,} tokens miss a tenant's own cache only because it is narrowed by "
        f"{' and '.join(narrowing['fields'])}. The policy narrow_by sets that on the server, and --narrow-by here."
    )
