"""The tokens that tell Whisper which language it hears and what to do with it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

# A generation config knows languages by code, but users and fine-tuned checkpoints often give a name.
_NAMES = """
afrikaans af, albanian sq, amharic am, arabic ar, armenian hy, assamese as, azerbaijani az, bashkir ba, basque eu,
belarusian be, bengali bn, bosnian bs, breton br, bulgarian bg, burmese my, cantonese yue, castilian es, catalan ca,
chinese zh, croatian hr, czech cs, danish da, dutch nl, english en, estonian et, faroese fo, finnish fi, flemish nl,
french fr, galician gl, georgian ka, german de, greek el, gujarati gu, haitian ht, haitian creole ht, hausa ha,
hawaiian haw, hebrew he, hindi hi, hungarian hu, icelandic is, indonesian id, italian it, japanese ja, javanese jw,
kannada kn, kazakh kk, khmer km, korean ko, lao lo, latin la, latvian lv, letzeburgesch lb, lingala ln, lithuanian lt,
luxembourgish lb, macedonian mk, malagasy mg, malay ms, malayalam ml, maltese mt, mandarin zh, maori mi, marathi mr,
moldavian ro, moldovan ro, mongolian mn, myanmar my, nepali ne, norwegian no, nynorsk nn, occitan oc, panjabi pa,
pashto ps, persian fa, polish pl, portuguese pt, punjabi pa, pushto ps, romanian ro, russian ru, sanskrit sa,
serbian sr, shona sn, sindhi sd, sinhala si, sinhalese si, slovak sk, slovenian sl, somali so, spanish es,
sundanese su, swahili sw, swedish sv, tagalog tl, tajik tg, tamil ta, tatar tt, telugu te, thai th, tibetan bo,
turkish tr, turkmen tk, ukrainian uk, urdu ur, uzbek uz, valencian ca, vietnamese vi, welsh cy, yiddish yi, yoruba yo
"""
_CODES = dict(entry.strip().rsplit(" ", 1) for entry in _NAMES.split(","))


def start_tokens(settings: Mapping[str, Any], rows: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Each clip's first tokens, from a generation config.

    If the language is to be detected, the second token only holds its place, and the candidates are returned too.
    """
    language, task, start = settings.get("language"), settings.get("task"), settings["decoder_start_token_id"]
    languages, tasks = settings.get("lang_to_id") or {}, settings.get("task_to_id") or {}
    if (language is not None and not languages) or (task is not None and not tasks):
        raise ValueError("The model's generation config lists no languages or tasks, so leave language and task out")
    if task is not None and task not in tasks:
        raise ValueError(f"task must be {' or '.join(tasks)}, not {task!r}")
    if language is None and task is None:
        rest = [token for _, token in settings.get("forced_decoder_ids") or [(1, None)]]
    else:
        rest = [None, tasks.get(task or "transcribe")]
    open_language = bool(languages) and rest[0] is None
    if (untimed := settings.get("no_timestamps_token_id")) != rest[-1]:
        rest.append(untimed)
    ids = np.tile([start] * (1 + open_language) + [token for token in rest if token is not None], (rows, 1))
    if language is None:
        return ids, np.array(sorted(languages.values())) if open_language else None
    names = [language] * rows if isinstance(language, str) else list(language)
    if len(names) != rows:
        raise ValueError(f"There are {len(names)} languages for {rows} clips")
    ids[:, 1] = [_language_id(name, languages) for name in names]
    return ids, None


def _language_id(name: Any, languages: Mapping[str, int]) -> int:
    code = str(name).lower().strip("<|>")
    if (token := f"<|{_CODES.get(code, code)}|>") not in languages:
        codes = ", ".join(sorted(known.strip("<|>") for known in languages))
        raise ValueError(f"The model doesn't know the language {name!r}; its codes are {codes}")
    return languages[token]
