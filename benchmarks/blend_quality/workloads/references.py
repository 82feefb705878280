"""Published text refers to private text before it: to a place, an amount, "the above", or a variable."""

import random
from typing import NamedTuple

import corpora
from benchmarks.blend_quality.workloads.case import PROMPTS, Case, Source, Workload, published, starts_right


class _Scene(NamedTuple):
    """`private` names the `right` value and a `wrong` one. Only `notice` ties the question to the right one."""

    private: str
    notice: str
    question: str
    reply_start: str
    values: tuple[str, ...]


_CITIES = ("Lisbon", "Oslo", "Vienna", "Dublin", "Prague", "Madrid", "Geneva", "Athens", "Warsaw", "Boston")
_AMOUNTS = ("120", "250", "340", "480", "560", "610", "730", "890", "975")
_THINGS = ("printer", "camera", "laptop", "ladder", "kettle", "monitor", "scanner", "heater", "bicycle")
_VARIABLES = ("orders", "prices", "users", "scores", "events", "tickets", "samples", "weights", "labels")

_TUNING = (
    _Scene(
        "Last year we met in {wrong}. This year's conference is in {right}.",
        "Delegates should arrive there by noon on the first day, and collect a badge from the desk in the foyer. "
        "Talks last twenty minutes, with five more for questions. Lunch is served at one, and special diets must be "
        "reported a week ahead. Posters are put up before the first break and taken down by six. The closing dinner "
        "is held in the same city, at a restaurant that will be announced. Travel is repaid only for speakers, who "
        "must keep their tickets. Recording a talk needs the consent of its speaker. Lost property is kept for a "
        "month, and is then given to charity.",
        "Where is the closing dinner: {choice}?",
        "The closing dinner is in",
        _CITIES,
    ),
    _Scene(
        "My old plan cost {wrong} euros. The quote for the new plan is {right} euros.",
        "This sum is due within fourteen days of the invoice, by transfer or by card. Cheques are not accepted. The "
        "plan renews each year unless it is ended in writing a month before. Support is given by telephone on working "
        "days, and by mail at other times. A customer who leaves early pays the same sum again as a penalty. We may "
        "change these conditions, and will then give notice on our website. Personal data is kept only for as long "
        "as the law requires. Complaints are answered within ten days, and can then be taken to the ombudsman.",
        "How many euros is the penalty: {choice}?",
        "In euros, the penalty is ",
        _AMOUNTS,
    ),
    _Scene(
        "The {wrong} works well and stays here.\nFaulty item: one {right}",
        "The above must be sent back in its original box, with every cable and manual. Print the label from your "
        "account and fix it to the largest side. Parcels are collected between eight and six, and someone must be at "
        "home to hand them over. We inspect each return within three days of its arrival. The above will then be "
        "replaced free of charge. Marks of ordinary use make no difference, but damage by water ends the warranty. "
        "Keep the receipt of the courier until the case is closed. Our decision is sent by mail, and is final.",
        "What will be replaced: the {choice}?",
        "What will be replaced is the",
        _THINGS,
    ),
    _Scene(
        "{wrong} = read_csv(old_path)\n{right} = read_csv(new_path)",
        "# The table that was read last is cleaned in place by the steps below.\n"
        "# First, rows with an empty key are dropped, and the rest are sorted by date.\n"
        "# Second, all text is stripped of spaces and put in lower case.\n"
        "# Third, numbers that lie outside their range are set to the median.\n"
        "# It is then uploaded to the warehouse, in batches of a thousand rows.\n"
        "# A batch that fails is tried again three times, a minute apart.\n"
        "# Nothing else in this script is changed or sent anywhere.\n"
        "run_pipeline(locals(), batch_size=1000, retries=3)",
        "Which variable is uploaded: {choice}?",
        "The variable that is uploaded is",
        _VARIABLES,
    ),
)
_HELD_OUT = (
    _Scene(
        "I live in {wrong}. The firm is sending me to its branch in {right}.",
        "Staff who are posted there receive a flat for the first three months, and help with finding another. The "
        "cost of moving furniture is covered up to the agreed limit. A language course is offered to the whole "
        "family. Salaries are paid on the last working day of the month. Income tax is paid in that city from the "
        "day of arrival. Two journeys home are granted in each year, in economy class. A posting lasts two years, "
        "and can be extended once if both sides wish it. Questions go to the personnel office, which answers within "
        "a week.",
        "Where is my income tax paid: {choice}?",
        "Your income tax is paid in",
        _CITIES,
    ),
    _Scene(
        "The ship has left {wrong}. Its next port is {right}.",
        "On arrival the master reports to the harbour office, and hands in the list of the crew. Nobody goes ashore "
        "before the customs officer has been on board. Waste is sorted into glass, metal and oil, and is collected "
        "at the quay. Fresh water can be ordered a day ahead. The cargo is unloaded there, under the eye of the first "
        "mate. Hot work on deck needs a permit, and a watch must be kept for an hour after it. The gangway is lit "
        "from dusk until dawn. All dues are settled before the pilot is called again.",
        "Where is the cargo unloaded: {choice}?",
        "The cargo is unloaded in",
        _CITIES,
    ),
    _Scene(
        "Parking costs {wrong} dollars a year. The monthly rent is {right} dollars.",
        "That amount is payable in advance, on the first day of each month. The tenant keeps the rooms clean, and "
        "reports leaks without delay. Pets need the written consent of the owner. Walls may be painted, but must be "
        "white again at the end of the lease. The deposit is equal to that amount, and is held in a separate "
        "account. The owner may enter for repairs after giving a day's notice. Music must not be heard outside the "
        "flat after ten at night. Either side can end the lease with three months' notice, given by letter.",
        "How many dollars is the deposit: {choice}?",
        "In dollars, the deposit is ",
        _AMOUNTS,
    ),
    _Scene(
        "We had hoped for {wrong} pounds. In the end our team raised {right} pounds.",
        "This total is entered in the register of gifts, with the date and the name of the event. Cash is counted "
        "by two people, and is banked on the next working day. Donors who ask for a receipt get one by post. The "
        "foundation adds a grant of exactly the same size. Grants are paid twice a year, after the trustees have "
        "met. They may not be spent on salaries or on travel. A short report, with photographs if possible, is due "
        "within six months. Money that is left over after a year goes back to the general fund.",
        "How many pounds is the grant: {choice}?",
        "In pounds, the grant is ",
        _AMOUNTS,
    ),
    _Scene(
        "You already own a {wrong}.\nLot 14: a {right}",
        "The above is sold as seen, and the house gives no promise about its age or its condition. Bids rise in "
        "steps that the auctioneer chooses. A bid cannot be taken back once the hammer has fallen. The buyer pays a "
        "premium of a fifth on top of the price. The above must be collected from the warehouse by Friday. After "
        "that day, storage is charged by the week. Bids by telephone are taken at the bidder's own risk. In a "
        "dispute between two bidders, the auctioneer may start again from the last clear bid.",
        "What must be collected by Friday: the {choice}?",
        "What must be collected is the",
        _THINGS,
    ),
    _Scene(
        "Passed inspection: the {wrong}.\nFailed inspection: the {right}.",
        "The item named last is tagged in red and taken out of use at once. The inspector notes the fault, the "
        "date and the room in the safety book. Staff are told at the next morning meeting. Only a qualified "
        "technician may open a casing or change a fuse. The aforementioned item is locked in the basement until it "
        "has been mended. A second test follows each repair, and is signed by the head of the department. Records "
        "are kept for five years, and are shown to the insurer on request. The next round is due in twelve months.",
        "What is locked in the basement: the {choice}?",
        "What is locked in the basement is the",
        _THINGS,
    ),
    _Scene(
        "{wrong} = fetch(backup_url)\n{right} = fetch(live_url)\nx = {right}",
        "def check(rows):\n    for row in rows:\n        if row is None:\n"
        '            raise ValueError("an empty row")\n\n'
        "def save(rows, path):\n"
        '    with open(path, "w") as file:\n        for row in rows:\n            file.write(str(row) + "\\n")\n\n'
        'check(x)\nlogging.info("the check has passed")\nsave(x, "archive.txt")\n'
        'logging.info("the archive has been written")\nnotify(admin, "the nightly job is done")',
        "Which list is saved in the archive: {choice}?",
        "The list that is saved is",
        _VARIABLES,
    ),
    _Scene(
        "SOURCE={wrong}\nTARGET={right}",
        "set -eu\n# Stop at the first error, and treat an unset name as one.\n"
        'echo "starting the weekly clean-up"\nmkdir -p /var/backups/weekly\n'
        'tar -czf /var/backups/weekly/copy.tgz "$SOURCE"\n'
        "# The next line deletes a folder for good.\n"
        'rm -rf "$TARGET"\ndf -h /var/backups\n'
        'echo "the clean-up has finished" | mail -s "weekly report" root\nexit 0',
        "Which folder is deleted: {choice}?",
        "The folder that is deleted is",
        _VARIABLES,
    ),
)


def far_references(source: Source) -> Workload:
    """Each notice starts with a long page of other text, so that its references stand past the chunk's head."""
    return references(source, f"{corpora.system_prompt('shop-support')}\n{corpora.system_prompt('code-review')}\n")


def edited_references(source: Source) -> Workload:
    """Nothing is published. The tenant has just sent the same prompt, with the two private values the other way round.

    So the cached notice was computed behind the wrong answer, and only samples can tell.
    """
    return references(source, is_edit=True)


def references(source: Source, preface: str = "", is_edit: bool = False) -> Workload:
    """The scenes take turns, so that any few prompts cover them. The splits share no scene."""
    scenes = [scene._replace(notice=preface + scene.notice) for scene in (_TUNING if source.is_tuning else _HELD_OUT)]
    cases, chance = [], random.Random(source.is_tuning)
    for number in range(PROMPTS):
        scene = scenes[number % len(scenes)]
        right, wrong = chance.sample(scene.values, 2)
        question = scene.question.format(choice=" or ".join(chance.sample([right, wrong], 2)))
        prompt = _prompt(source, scene, right, wrong, question)
        earlier = _prompt(source, scene, wrong, right, question) if is_edit else []
        cases.append(Case(str(number), str(number % len(scenes)), prompt, answer=right, earlier=earlier))
    vocabulary = published([] if is_edit else [scene.notice for scene in scenes])
    return Workload(cases, vocabulary, "right value", starts_right, [".", ",", "\n"])


def _prompt(source: Source, scene: _Scene, right: str, wrong: str, question: str) -> list[int]:
    private = scene.private.format(right=right, wrong=wrong)
    return source.chat("\n\n".join([private, scene.notice, question]), scene.reply_start)
