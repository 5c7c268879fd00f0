"""The quickstart's task: three facts, then a question on one of them.

    Anna lives in Rome. Tom lives in Cairo. Lucy lives in Dublin. Where does Tom live? In

The answer is "Cairo.", with its full stop. Naming one of the three cities at random in that format scores 1/3. No
set of facts in the held-out prompts occurs in the training prompts, in any order.
"""

import random

NAMES = "Anna Ben Carl David Emma Frank Grace Henry Jack Kate Lucy Mary Nick Paul Rose Sam Tom Alice Bob James"
CITIES = "Paris London Rome Berlin Madrid Tokyo Moscow Boston Chicago Dublin Vienna Sydney Toronto Cairo Seattle Denver"
FACTS = 3
HELD_OUT = 300
TRAINING = 4000


def problems(count: int) -> list[dict[str, str]]:
    """The first `count` of one fixed sequence of problems, each with another set of facts."""
    generator = random.Random(0)
    found: dict[frozenset[tuple[str, str]], dict[str, str]] = {}
    while len(found) < count:
        facts = list(zip(generator.sample(NAMES.split(), FACTS), generator.sample(CITIES.split(), FACTS), strict=True))
        asked, home = generator.choice(facts)
        story = " ".join(f"{name} lives in {city}." for name, city in facts)
        found.setdefault(frozenset(facts), {"prompt": f"{story} Where does {asked} live? In", "answer": f"{home}."})
    return list(found.values())


def held_out() -> list[dict[str, str]]:
    return problems(HELD_OUT)


def training() -> list[dict[str, str]]:
    return problems(HELD_OUT + TRAINING)[HELD_OUT:]
