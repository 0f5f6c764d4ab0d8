"""Synthetic stories, for trying `StoryReader` without a dataset."""

import random
from typing import Any

PEOPLE = "Ada", "Bo", "Cleo", "Dev"
LOCATIONS = "attic", "barn", "cellar", "garden", "library", "porch"
ITEMS = "key", "lamp", "map"
MOTION_VERBS = "went", "walked", "ran"


def make_stories(count: int, seed: int = 0, facts: int = 8) -> list[dict[str, Any]]:
    """Generate records with the keys `facts`, `question` and `answer`.

    Each asks for the location of a person (one supporting fact) or of a carried item (two).

    Args:
        count: The number of records.
        seed: The random seed.
        facts: The maximum number of facts per story. The minimum is 2.
    """
    rng = random.Random(seed)
    return [_make_story(rng, rng.randint(2, max(facts, 2))) for _ in range(count)]


def _make_story(rng: random.Random, fact_count: int) -> dict[str, Any]:
    locations: dict[str, str] = {}
    holders: dict[str, str] = {}
    facts = []
    for _ in range(fact_count):
        person, item = rng.choice(PEOPLE), rng.choice(ITEMS)
        if person in locations and item not in holders and rng.random() < 0.6:
            holders[item] = person
            facts.append(f"{person} took the {item}.")
        else:
            locations[person] = rng.choice(LOCATIONS)
            facts.append(f"{person} {rng.choice(MOTION_VERBS)} to the {locations[person]}.")
    answers = locations | {f"the {item}": locations[person] for item, person in holders.items()}
    subject = rng.choice(list(answers))
    return {"facts": facts, "question": f"Where is {subject}?", "answer": answers[subject]}
