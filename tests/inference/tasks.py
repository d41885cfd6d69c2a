"""A folder of lm-eval's task files, one of each kind, over model-written sums."""

import json

import yaml

NAMES = ["sums_words", "sums_letters", "sums_last", "sums_text", "sums_reply"]
_THINGS = ("apples", "pens", "cafés", "boats", "old stamps", "eggs")


def rows(count):
    for n in range(count):
        a, b, things = 3 + 7 * n, 2 + n % 5, _THINGS[n % len(_THINGS)]
        sums = [a + b + offset - n % 3 for offset in range(3)]
        yield {
            "question": f"Ann has {a} {things} and gets {b} more. How many has she now?",
            "choices": [f"She has {total} {things}{', all told' * place}." for place, total in enumerate(sums)],
            "sums": sums,
            "label": n % 3,
            "answer": str(a + b),
        }


def write_tasks(folder, count=6, new_tokens=12):
    folder.mkdir(parents=True, exist_ok=True)
    (data := folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(count)))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": "Q: {{question}}\nA:",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    tasks = {
        "sums_words": {"output_type": "multiple_choice", "doc_to_choice": "choices", "num_fewshot": 1},
        "sums_letters": {
            "output_type": "multiple_choice",
            "doc_to_text": "{{question}}\nA. {{sums[0]}}\nB. {{sums[1]}}\nC. {{sums[2]}}\nAnswer:",
            "doc_to_choice": ["A", "B", "C"],
        },
        "sums_last": {  # Every third row has no context, and the others end with a space.
            "output_type": "loglikelihood",
            "doc_to_text": "{% if label %}{{question}} {% endif %}",
            "doc_to_target": "{{choices[0]}}",
            "num_fewshot": 0,
        },
        "sums_text": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{(question + ' ') * (1 + 7 * label)}}",
            "metric_list": [{"metric": "bits_per_byte"}],
            "num_fewshot": 0,
        },
        "sums_reply": {
            "output_type": "generate_until",
            "doc_to_target": "answer",
            "generation_kwargs": {"until": ["Q:", "\n\n", "?"], "do_sample": False, "max_gen_toks": new_tokens},
            "metric_list": [{"metric": "exact_match"}],
            "num_fewshot": 2,
        },
    }
    tasks["sums_begun"] = tasks["sums_reply"] | {"gen_prefix": "The answer is"}
    for name, own in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | own | {"task": name}))
    (folder / "sums.yaml").write_text(yaml.safe_dump({"group": "sums", "task": NAMES}))
    return folder
