"""What a teacher's tokenizer must have in common with its student's."""

import logging
from collections.abc import Iterable
from typing import Any

from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.job import Job
from easydel.trainers.wording import shortened

logger = logging.getLogger(__name__)

_NAMED = 3


def teacher_tokenizer(job: Job[Any]) -> Tokenizer:
    """The teacher's own, only to compare: it is given the student's ids. If it has none, the student's."""
    settings = job.resolved
    assert settings.teacher_model
    try:
        tokenizer = load_tokenizer(settings.teacher_model, settings.loader, settings.mixture.rules)
    except (ImportError, ValueError) as error:  # Training doesn't need it.
        logger.warning("The teacher's tokenizer can't be compared with the student's. %s", error)
        return job.tokenizer
    return tokenizer if _has_vocabulary(tokenizer) else job.tokenizer


def _has_vocabulary(tokenizer: Tokenizer) -> bool:
    return any(path.name == "tokenizer.json" for path in tokenizer.sources)


def mismatch(student: Tokenizer, teacher: Tokenizer) -> str | None:
    """Why ids mean other text to the two. Added tokens are often renamed, and only draw a warning."""
    if student is teacher or not _has_vocabulary(student):  # Rows of ids need no tokenizer.
        return None
    ours, theirs = ({n: text for text, n in one.backend.get_vocab().items()} for one in (student, teacher))
    added = {*student.backend.get_added_tokens_decoder(), *teacher.backend.get_added_tokens_decoder()}
    other = sorted(n for n in ours.keys() | theirs.keys() if ours.get(n) != theirs.get(n) and n not in student.new_ids)

    def listed(ids: list[int]) -> str:
        meanings = [f"{n} is {ours.get(n)!r} to model and {theirs.get(n)!r} to teacher_model" for n in ids]
        return shortened(meanings, _NAMED, "; ")

    if plain := [n for n in other if n not in added]:
        return (
            f"teacher_model has another tokenizer than model, so it would misread the student's ids: {listed(plain)}. "
            "Choose a teacher of the same family, or have it write replies with `easydel predict` and train on those."
        )
    if other:
        logger.warning("Some added tokens differ, and the teacher is given the student's ids: %s.", listed(other))
    return None


def warn_of_other_ends(student: Tokenizer, teachers_ends: Iterable[int]) -> None:
    if not _has_vocabulary(student):
        return
    if names := [student.backend.id_to_token(n) for n in teachers_ends if n not in student.stop_ids]:
        logger.warning(
            "The teacher ends replies with %s, which the student will learn to write and doesn't stop at. Name the "
            "teacher in model.tokenizer, or set model.special_tokens.eos_token.",
            " or ".join(map(repr, names)),
        )
