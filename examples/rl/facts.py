"""A task for GRPO: answer a question on a sentence in one word. `python -m examples.rl.facts` writes its rows."""

import json
import random
import re
from pathlib import Path

NAMES = "Ada Ben Cora Dan Eve Finn Gina Hugo Ivy Jon Kim Leo Mia Ned Olga Paul Rosa Sam Tina Victor"
FACTS = {
    "What is {}'s job?": "nurse pilot farmer teacher baker lawyer doctor painter dentist chef sailor singer",
    "Which city is {} from?": "Lima Oslo Paris Cairo Tokyo Rome Delhi Berlin Madrid Sydney Dublin Boston",
    "Which pet does {} have?": "cat dog parrot rabbit turtle hamster horse goat snake lizard pony duck",
}


def one_word(completions: list[str], answer: list[str]) -> list[float]:
    """1 for the right word alone."""
    return [float(_words(text) == _words(right)) for text, right in zip(completions, answer, strict=True)]


def brief(completions: list[str], answer: list[str]) -> list[float]:
    """One over the length of a reply that has the right word. It gives a signal before any reply is one word."""
    replies = zip(map(_words, completions), answer, strict=True)
    return [1 / len(words) if right.lower() in words else 0.0 for words, right in replies]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


if __name__ == "__main__":
    draw, rows = random.Random(0), {}
    while len(rows) < 320:
        name, facts = draw.choice(NAMES.split()), {key: draw.choice(words.split()) for key, words in FACTS.items()}
        sentence, question = "{} is a {} from {} who has a {}.".format(name, *facts.values()), draw.choice([*FACTS])
        rows[sentence] = {"prompt": f"{sentence} {question.format(name)} Use one word.", "answer": facts[question]}
    Path(__file__).with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
