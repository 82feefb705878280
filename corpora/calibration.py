"""The prompts on which `dedup calibrate` measures a model when it is given no log."""

import json
import random
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from corpora import FOLDER, tools


class CalibrationPrompt(NamedTuple):
    """A user's message, and the words with which the reply is made to start, so that its next tokens are the answer."""

    kind: str
    message: str
    reply_start: str


def published_texts() -> list[str]:
    """The parts of the prompts that an operator would have published."""
    data = _data()
    return [*(each["text"] for each in (*data["notices"], *data["passages"])), *_schemas()]


def prompts() -> Iterator[CalibrationPrompt]:
    """Endless, and the same each time. The kinds take turns, and blend's hardest comes twice as often."""
    data, chance = _data(), random.Random(0)
    # Each round of the notices starts one further on. Or holding out every third prompt would hold out one notice.
    size = len(data["notices"])
    notices = (data["notices"][(number + number // size) % size] for number in count())
    while True:
        yield _reference(next(notices), chance)
        yield _passages(data["passages"], chance)
        yield _reference(next(notices), chance)
        yield _tool_choice(data["requests"], chance)


def _reference(notice: dict[str, Any], chance: random.Random) -> CalibrationPrompt:
    right, wrong = chance.sample(notice["values"], 2)
    question = notice["question"].format(choice=" or ".join(chance.sample([right, wrong], 2)))
    message = "\n\n".join([notice["private"].format(right=right, wrong=wrong), notice["text"], question])
    return CalibrationPrompt("references to private text", message, notice["reply_start"])


def _passages(passages: list[dict[str, Any]], chance: random.Random) -> CalibrationPrompt:
    shown = "\n\n".join(passage["text"] for passage in chance.sample(passages, len(passages)))
    question = chance.choice(chance.choice(passages)["questions"])
    message = f"Here is what the search found.\n\n{shown}\n\nIn a few words: {question}"
    return CalibrationPrompt("passages", message, "Answer:")


def _tool_choice(requests: dict[str, list[str]], chance: random.Random) -> CalibrationPrompt:
    offered = "\n".join(chance.sample(_schemas(), len(_schemas())))
    request = chance.choice(chance.choice(list(requests.values())))
    message = f"Functions:\n{offered}\n\nA customer writes: {request}\nWhich function should be called?"
    return CalibrationPrompt("tools", message, "The function to call is")


def _schemas() -> list[str]:
    return [json.dumps(tool["function"]) for tool in tools("orders")]


def _data() -> dict[str, Any]:
    data: dict[str, Any] = json.loads((FOLDER / "calibration.json").read_text(encoding="utf-8"))
    return data
