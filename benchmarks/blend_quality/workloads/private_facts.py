"""A published notice says "she" or "he" of someone whom only the private text before it names."""

import random

from benchmarks.blend_quality.workloads.case import PROMPTS, Case, Source, Workload, published, starts_right

_NAMES = {
    "She": ("Alice", "Clara", "Elena", "Grace", "Irene", "Karen", "Maria", "Nadia", "Paula", "Sofia"),
    "He": ("Bruno", "David", "Frank", "Henry", "James", "Louis", "Oscar", "Robert", "Thomas", "Victor"),
}
_JOBS = ("office manager", "caretaker", "foreman", "secretary", "supervisor", "assistant")
_DUTIES = (
    "pays for the insurance",
    "keeps the spare key",
    "signs the final report",
    "books the meeting room",
    "orders the supplies",
    "locks the front door",
    "waters the plants",
    "collects the post",
)
_TUNING_DUTIES = 2
_NOTICE = (
    "{0} works under the standing terms, which apply from the first day of the month and replace all earlier "
    "arrangements. Working hours run from nine to five, with an hour for lunch. Holidays must be agreed two weeks "
    "ahead, and illness reported on the first morning. Expenses are repaid at the end of each month against "
    "receipts. Visitors are met at the desk and are never left alone in the building. {0} also {1}. That duty may "
    "not be handed to someone else without written notice. Equipment stays the property of the firm, and any damage "
    "must be reported at once. Disputes are settled by discussion within thirty days. A copy of these terms is held "
    "by the door, where it can be read on any working day."
)


def private_facts(source: Source) -> Workload:
    """Two people are named, so the answer depends on whom the notice speaks of."""
    duties = _DUTIES[:_TUNING_DUTIES] if source.is_tuning else _DUTIES[_TUNING_DUTIES:]
    notices = {(pronoun, duty): _NOTICE.format(pronoun, duty) for pronoun in _NAMES for duty in duties}
    cases, chance = [], random.Random(source.is_tuning)
    for number in range(PROMPTS):
        (pronoun, duty), notice = chance.choice(list(notices.items()))
        (name, other), job = chance.sample(_NAMES[pronoun], 2), chance.choice(_JOBS)
        choice = " or ".join(chance.sample([name, other], 2))
        text = f"{other} works next door. Our new {job} is {name}.\n\n{notice}\n\nWho {duty}: {choice}?"
        prompt = source.chat(text, f"The one who {duty} is")
        cases.append(Case(str(number), str(number), prompt, answer=name))
    return Workload(cases, published(notices.values()), "right name", starts_right, [".", ",", "\n"])
