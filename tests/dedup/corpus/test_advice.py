import json

import pytest

import corpora

POLICY, TOOLS = corpora.system_prompt("licence-desk"), corpora.tools("orders")


def request(number, system=POLICY, user="Hello", tenant=None, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"{user} {number}"}]
    return {"tenant": tenant or f"t{number % 4}", "messages": messages, **fields}


def reversed_keys(value):
    return {key: reversed_keys(value[key]) for key in reversed(value)} if isinstance(value, dict) else value


def rewritten(number):
    said = [corpora.private_memo(), "The draft is long. " * 5 if number == 0 else "[omitted]", POLICY, "Thanks."]
    return {
        "tenant": "a",
        "messages": [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(said)],
    }


def with_settings(number):
    settings = {"colour": "red", "size": "large", "shape": "round", "finish": "matt"}
    intro = "You serve a small shop for bicycle parts, with these settings in force today:"
    return request(
        number, f"{intro} {json.dumps(reversed_keys(settings) if number else settings)}\n{POLICY}", tenant="a"
    )


TASKS = [
    "Rename the billing module and update all of its callers",
    "Why does the nightly export hang when the disk is nearly full",
    "Add retries to the uploader, but only for errors that are safe to repeat",
]
CASES = {
    "date": ([request(n, f"It is 2026-01-{n + 10} 09:00.\n{POLICY}") for n in range(8)], "2026-01-1"),
    "date, one tenant": ([request(n, f"It is 2026-01-{n + 10}.\n{POLICY}", tenant="a") for n in range(4)], "-01-1"),
    "id": ([request(n, f"Session {n}f3a9c{n}7e.\n{POLICY}") for n in range(8)], "f3a9c"),
    "variable_text": ([{"tenant": task, "prompt": f"{task}.\n\n{POLICY}"} for task in TASKS], " the "),
    "tool_order": ([request(n, tenant="a", tools=TOOLS[n:] + TOOLS[:n]) for n in range(3)], "_order"),
    "key_order": (
        [request(n, tenant="a", tools=[reversed_keys(t) for t in TOOLS] if n else TOOLS) for n in range(2)],
        "function",
    ),
    "key_order, in the text": ([with_settings(0), with_settings(1)], "matt"),
    "rewritten_history": ([rewritten(0), rewritten(1)], "[omitted]"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_cause_is_named_with_the_offending_text(analyse, smol, case):
    log, offending = CASES[case]
    report = analyse(log, tokenizer=smol).report
    [advice] = report["advice"]
    assert advice["kind"] == case.partition(",")[0]
    assert offending in advice["example"]["before"][-8:] + advice["example"]["offending"]
    assert 128 <= advice["saved_tokens"] < report["computed_tokens"]["exact"]


def test_the_promised_saving_comes_true_when_the_advice_is_followed(analyse, smol):
    before = analyse(CASES["date"][0], tokenizer=smol).report
    after = analyse([request(n, f"{POLICY}It is 2026-01-{n + 10} 09:00.\n") for n in range(8)], tokenizer=smol).report
    saved = before["computed_tokens"]["exact"] - after["computed_tokens"]["exact"]
    assert before["advice"][0]["saved_tokens"] == pytest.approx(saved, rel=0.05)
    assert after["advice"] == []


@pytest.mark.parametrize("models", ["x", "xy"])
def test_the_first_copy_of_a_text_is_not_promised_as_a_saving(analyse, smol, models):
    def report(prompt):
        log = [{"tenant": t, "model": model, "prompt": prompt.replace("@", t)} for t in "abcd" for model in models]
        return analyse(log, tokenizer=smol).report

    before, after = report(f"# @\n{POLICY}"), report(f"{POLICY}# @\n")
    saved = before["computed_tokens"]["exact"] - after["computed_tokens"]["exact"]
    assert before["advice"][0]["saved_tokens"] == pytest.approx(saved, rel=0.02)
