"""`predict` on published models gives what transformers does, and `eval` what the metrics' libraries make of that."""

import jiwer
import numpy as np
import pytest
import sacrebleu
import soundfile
import torch
import transformers
from PIL import Image
from rouge_score import rouge_scorer
from sklearn import metrics

from easydel.trainers import predict, score
from tests.trainers import task_types

TRANSLATIONS = {
    "The house is small.": "Das Haus ist klein.",
    "I would like a cup of coffee, please.": "Ich hätte gern eine Tasse Kaffee, bitte.",
    "We are going to the city today.": "Wir gehen heute in die Stadt.",
}


@torch.no_grad()
def test_an_encoder_decoder_s_replies_loss_and_metrics():
    name, references = "google/flan-t5-small", list(TRANSLATIONS.values())
    rows = [{"source": f"translate English to German: {one}", "target": other} for one, other in TRANSLATIONS.items()]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    inputs = tokenizer([row["source"] for row in rows], text_target=references, padding=True, return_tensors="pt")
    labels = inputs.pop("labels")
    replies = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=20), skip_special_tokens=True)
    scores = list(map(rouge_scorer.RougeScorer(["rouge2", "rougeL"]).score, references, replies))
    expected = {
        "eval_loss": model(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss.item(),
        "eval_bleu": sacrebleu.BLEU().corpus_score(replies, [references]).score,
        "eval_wer": jiwer.process_words(references, replies).wer,
        "eval_rouge": np.mean([one["rougeL"].fmeasure for one in scores]),
        "eval_rouge2": np.mean([one["rouge2"].fmeasure for one in scores]),
    }

    def same(predictions, _):
        return predictions == replies

    figures = score(name, rows, ["bleu", "wer", "rouge", same], max_new_tokens=20)
    assert figures["eval_same"] == 1 and expected["eval_rouge2"] > 0
    assert {key: figures[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_a_classifier_on_a_file_that_lacks_a_class():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A joy from start to finish.", "I wanted to hate it.", "Not bad.", "It has a plot, and some actors."]
    expected = transformers.pipeline("text-classification", name)(texts)
    given, rows = [one["label"] for one in expected], [{"text": text, "label": "positive"} for text in texts]
    found = predict(name, rows)
    assert [line["prediction"] for line in found] == given and len(set(given)) == 2
    assert [line["probability"] for line in found] == pytest.approx([one["score"] for one in expected], abs=1e-4)

    figures, wanted = score(name, rows), ["POSITIVE"] * 4
    report = metrics.classification_report(wanted, given, output_dict=True, zero_division=0)
    assert (figures["eval_accuracy"], figures["eval_f1"]) == (report["accuracy"], report["macro avg"]["f1-score"])
    assert {name: list(one.values()) for name, one in figures["classes"].items()} == {
        name: list(report[name].values()) for name in ("NEGATIVE", "POSITIVE")
    }
    assert figures["confusion_matrix"] == metrics.confusion_matrix(wanted, given).tolist()


@pytest.mark.slow
@torch.no_grad()
def test_speech(tmp_path):
    name, times = "openai/whisper-tiny", np.arange(32000) / 16000
    for number in range(2):
        soundfile.write(
            tmp_path / f"{number}.wav", np.sin(times * (900 + 700 * number * times)) * np.sin(9 * times), 16000
        )
    paths = sorted(tmp_path.glob("*.wav"))
    processor = transformers.AutoProcessor.from_pretrained(name)
    inputs = processor([soundfile.read(path)[0] for path in paths], sampling_rate=16000, return_tensors="pt")
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    tokens = model.generate(**inputs, language="de", max_new_tokens=8)
    found = predict(name, [{"audio": str(path), "language": "de"} for path in paths], max_new_tokens=8)
    assert [line["prediction"] for line in found] == processor.batch_decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["clip", pytest.param("siglip", marks=pytest.mark.slow)])
@torch.no_grad()
def test_zero_shot_labels(family, tmp_path):
    folder, labels = task_types.SETUPS[family].write_model(tmp_path / "model"), ["cat", "ox", "eel"]
    paths = [tmp_path / task_types.picture(tmp_path, number) for number in range(3)]
    model = transformers.AutoModel.from_pretrained(folder)
    size = {"max_length": model.config.text_config.max_position_embeddings, "padding": "max_length", "truncation": True}
    captions = [f"a photo of a {label}." for label in labels]
    ids = transformers.AutoTokenizer.from_pretrained(folder)(captions, **size, return_tensors="pt")["input_ids"]
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    logits = model(input_ids=ids, **processor(list(map(Image.open, paths)), return_tensors="pt")).logits_per_image
    shares = logits.softmax(1) if family == "clip" else logits.sigmoid()
    found = predict(folder, [{"image": str(path)} for path in paths], labels=labels)
    assert [line["prediction"] for line in found] == [labels[index] for index in logits.argmax(1)]
    assert [line["probability"] for line in found] == pytest.approx(shares.amax(1).tolist(), abs=1e-4)
