"""Batches for classifiers, encoder-decoders and models that see or hear."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from easydel.trainers.data import data_kind, load_tokenizer
from tests.trainers.data.bench import documents, spell
from tests.trainers.data.tokenizers import BOS, EOS, PAD, write_tokenizer

VIT = {"patch_size": 4}
WHISPER = {"num_mel_bins": 80, "max_target_positions": 8, "decoder_start_token_id": BOS}
LLAVA = {"model_type": "llava", "image_token_index": 260, "vision_config": {"patch_size": 4}}
PARTS_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
    "{% endfor %}<|im_end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def png(colour, size=(12, 10), **options):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, "PNG", **options)
    return buffer.getvalue()


def tone(rate, seconds=0.5, channels=1):
    wave = np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 2
    buffer = io.BytesIO()
    soundfile.write(buffer, np.tile(wave[:, None], channels), rate, format="WAV")
    return buffer.getvalue()


def colours(pixels):
    """Images of one colour each, scaled to [0, 1], as RGB bytes."""
    return (pixels.mean(axis=(-2, -1)) * 255).round().astype(int).tolist()


@pytest.fixture
def seeing(bench):
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}, "do_normalize": False}
    bench.write("model/preprocessor_config.json", json.dumps(settings))
    return bench


@pytest.fixture
def hearing(bench):
    write_tokenizer(bench.model, single="<|bos|> <|im_start|> $A <|im_end|>")
    bench.write(
        "model/preprocessor_config.json", '{"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 1}'
    )
    return bench


@pytest.mark.parametrize(
    ("method", "task", "kind"),
    [
        ("base", "causal_lm", "tokens"),
        ("reward", "seq_cls", "pairs"),
        ("kto", "causal_lm", "unpaired"),
        ("grpo", "causal_lm", "prompts"),
        ("distillation", "image-text-to-text", "tokens"),
        ("sft", "seq_cls", "labelled"),
        ("sft", "speech_seq2seq", "seq2seq"),
        ("sft", "image-text-to-text", "vision_chat"),
    ],
)
def test_the_kind_follows_method_and_task(method, task, kind):
    assert data_kind({"trainer": {"trainer_type": method}}, task) == kind


def test_labelled_text_is_cut_to_the_model_s_positions_and_keeps_its_frame(bench):
    write_tokenizer(bench.model, single="<|bos|> $A <|im_end|>")
    path = bench.write("a.csv", "Sentence,Label\nabcdefgh,spam\nx,ham\ny,Spam\n")
    data = bench.prepare(path, "labelled", hf_config={"max_position_embeddings": 5})
    batch = data.train.batches(0, 4)[0]
    assert data.label_names == ["ham", "Spam"]
    assert batch["input_ids"][:2].tolist() == [[BOS, 97, 98, 99, EOS], [BOS, 120, EOS, PAD, PAD]]
    assert batch["attention_mask"].sum(axis=1).tolist() == [5, 3, 3, 0]
    assert batch["labels"].tolist() == [1, 0, 1, 0]
    assert batch["valid"].tolist() == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("labels", "config", "names", "indices"),
    [
        ([2, "0", 1.0], {}, ["0", "1", "2"], [2, 0, 1]),
        ([True, False], {}, ["false", "true"], [1, 0]),
        ([-1, 1], {}, ["-1", "1"], [0, 1]),
        (["good", "bad"], {"id2label": {"0": "GOOD", "1": "BAD"}}, ["GOOD", "BAD"], [0, 1]),
        ([1, 0], {"id2label": {"0": "GOOD", "1": "BAD"}}, ["GOOD", "BAD"], [1, 0]),
        (["x", "good"], {"id2label": {"0": "GOOD", "1": "BAD"}}, ["good", "x"], [1, 0]),
        ([0, 1], {"num_labels": 3}, ["0", "1", "2"], [0, 1]),
    ],
)
def test_labels_keep_the_model_s_classes_where_they_fit(bench, labels, config, names, indices):
    data = bench.prepare([{"text": "a", "label": label} for label in labels], "labelled", hf_config=config)
    assert data.label_names == names
    assert data.train.batches(0, len(labels))[0]["labels"].tolist() == indices


@pytest.mark.parametrize(
    ("labels", "settings", "cause"),
    [
        ([0.5], {"mixture": {"rules": 2}}, "row 1: 'label' must be one class"),
        ([None], {}, "row 1: 'label' is empty"),
        (["a"], {}, "only class"),
        ([0, 2], {"hf_config": {"num_labels": 2}}, "3 classes"),
        (["a", "b"], {"mixture": {"streaming": True}}, "id2label"),
    ],
)
def test_unusable_labels(bench, labels, settings, cause):
    with pytest.raises(ValueError, match=cause):
        bench.prepare([{"text": "a", "label": label} for label in labels], "labelled", **settings)


@pytest.mark.parametrize(
    "columns", [("question", "answer"), ("source", "target"), ("text", "summary"), ("x", "summary")]
)
def test_text_to_text(bench, columns):
    write_tokenizer(bench.model, single="$A <|im_end|>")
    inform = {"content_field": "x"} if "x" in columns else {}
    batch = bench.batch([dict(zip(columns, ("ab", "c"), strict=True))], "seq2seq", 2, inform=inform)
    assert batch["input_ids"][0, :4].tolist() == [97, 98, EOS, PAD]
    assert batch["labels"].tolist() == [[99, EOS] + [-100] * 14, [-100] * 16]


@pytest.mark.parametrize("kind", ["seq2seq", "labelled"])
def test_a_tool_call_with_no_template_breaks_its_row(bench, kind):
    write_tokenizer(bench.model, chat_template=None)
    call = {"role": "assistant", "tool_calls": [{"name": "f"}]}
    row = {"messages": [{"role": "user", "content": "a"}, call, {"role": "assistant", "content": "b"}], "label": 1}
    with pytest.raises(ValueError, match="row 1: a message is only a tool call"):
        bench.prepare([row], kind)


def test_an_image_s_name_may_start_with_a_tilde(seeing):
    rows = [{"image": seeing.write("~1.png", png("red")), "label": label} for label in "ab"]
    assert colours(seeing.batch(rows, "labelled", 2, hf_config=VIT)["pixel_values"]) == [[255, 0, 0]] * 2


def test_images_in_every_form(seeing):
    seeing.write("set/pictures/a.png", png((1, 2, 3)))
    url = "data:image/png;base64," + base64.b64encode(png((4, 5, 6))).decode()
    table = seeing.write("set/rows.jsonl", [{"image": "pictures\\a.png", "label": 0}, {"image": url, "label": 1}])
    deep = Image.fromarray(np.full((4, 4), 9 << 8, np.uint16))
    objects = [{"image": image, "label": 1} for image in ({"bytes": png((7, 8, 9)), "path": "x"}, deep)]
    batch = seeing.batch(({"data_files": table}, {"data_files": objects}), "labelled", 5, hf_config=VIT)
    assert batch["pixel_values"].shape == (5, 3, 8, 8)
    assert colours(batch["pixel_values"]) == [[1, 2, 3], [4, 5, 6], [7, 8, 9], [9, 9, 9], [0, 0, 0]]


def test_a_folder_for_each_class_and_a_changed_image(seeing):
    for name, colour in (("train/red/a", "red"), ("train/blue/a", "blue"), ("test/red/a", "white")):
        seeing.write(f"set/{name}.png", png(colour))
    data = seeing.prepare("set", "labelled", hf_config=VIT, inform={"eval_split": "test"})
    assert data.label_names == ["blue", "red"]
    assert colours(data.train.batches(0, 2)[0]["pixel_values"]) == [[0, 0, 255], [255, 0, 0]]
    assert data.eval.batches(0, 1)[0]["labels"].tolist() == [1]
    seeing.write("set/train/blue/a.png", png("black"))
    assert colours(seeing.batch("set", "labelled", 1, hf_config=VIT)["pixel_values"]) == [[0, 0, 0]]


def test_processor_settings_are_used_and_saved(seeing):
    model = {"processor_kwargs": {"size": {"height": 4, "width": 4}}}
    rows = [{"image": png("red"), "label": 1}]
    assert seeing.batch(rows, "labelled", 1, hf_config=VIT, model=model)["pixel_values"].shape == (1, 3, 4, 4)
    load_tokenizer({"name_or_path": "model", **model}).save_pretrained("saved")
    assert json.loads((seeing.folder / "saved/preprocessor_config.json").read_text())["size"]["width"] == 4
    with pytest.raises(ValueError, match="no setting 'sise'"):
        seeing.prepare(rows, "labelled", hf_config=VIT, model={"processor_kwargs": {"sise": 4}})


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("gone.png", "gone.png is not in"),
        (b"text", "not PNG"),
        (png("red")[:-25], "can't be decoded"),
        ("x://y", "URL"),
    ],
)
def test_a_bad_image_stops_the_run_before_training(seeing, image, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        seeing.prepare([{"image": image, "label": 0}], "labelled", hf_config=VIT)


@pytest.mark.parametrize(("family", "visible"), [("clip", [3, 20, 0]), ("siglip", [24, 24, 24])])
def test_captions(seeing, family, visible):
    write_tokenizer(seeing.model, single="$A <|im_end|>")
    rows = [{"image": png("red"), "caption": "ab"}, {"image": png("blue"), "label": "stone"}]
    batch = seeing.batch(
        rows, "image_text", 3, hf_config={"model_type": family, "text_config": {"max_position_embeddings": 24}}
    )
    assert spell(batch["input_ids"][1, :20]) == "a photo of a stone.<|im_end|>"
    assert batch["attention_mask"].sum(axis=1).tolist() == visible
    assert colours(batch["pixel_values"])[:2] == [[255, 0, 0], [0, 0, 255]]


def test_speech_at_any_rate_sounds_the_same(hearing):
    array = {"array": soundfile.read(io.BytesIO(tone(8000)))[0], "sampling_rate": 8000}
    sounds = hearing.write("a.wav", tone(16000)), tone(44100, channels=2), array, tone(16000, 1.5)
    data = hearing.prepare([{"audio": sound, "sentence": "hi"} for sound in sounds], "seq2seq", hf_config=WHISPER)
    batch = data.train.batches(0, 4)[0]
    assert "3 kept, 0 truncated, 1 dropped" in data.summary()
    assert batch["labels"][0].tolist() == [258, *b"hi", EOS, -100, -100, -100, -100]
    spectra = batch["input_features"][:3, :, 25]
    assert spectra.argmax(axis=1).tolist() == [11] * 3  # 440 Hz, at 37 Hz a band
    np.testing.assert_allclose(spectra[1:, 9:14], spectra[[0, 0], 9:14], atol=0.01)


def test_long_audio_is_cut_for_a_classifier(hearing):
    data = hearing.prepare([{"audio": tone(16000, 1.5), "label": 1}], "labelled", hf_config=WHISPER)
    assert data.train.batches(0, 2)[0]["input_features"].shape == (2, 80, 100)
    assert "1 truncated" in data.summary()
    with pytest.raises(ValueError, match="row 1: the audio can't be decoded"):
        hearing.prepare([{"audio": b"noise", "label": 1}], "labelled", hf_config=WHISPER)


class TestChatsWithImages:
    @pytest.fixture(autouse=True)
    def vocabulary(self, seeing):
        write_tokenizer(seeing.model, chat_template=PARTS_TEMPLATE, extra_tokens=["<image>"])

    def test_every_way_to_place_an_image(self, seeing):
        red, blue = png("red"), png("blue")
        parts = [{"type": "text", "text": "Q"}, {"type": "image"}, {"type": "image", "image": blue}]
        rows = [
            {"image": red, "question": "Q", "answer": "A"},
            {"image": red, "conversations": [{"from": "human", "value": "<image>\nQ"}, {"from": "gpt", "value": "A"}]},
            {"images": [red], "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": "A"}]},
            {"image": blue, "caption": "A"},
            {"question": "Q", "answer": "A"},
        ]
        batch = seeing.batch(rows, "vision_chat", 5, hf_config=LLAVA)
        batch["input_ids"][batch["input_ids"] == 260] = ord("#")
        asked = "####Q", "####Q", "Q########", "####", "Q"
        assert documents([batch]) == [f"user:{text}<|im_end|>assistant:«A<|im_end|>»" for text in asked]
        r, b, none = [255, 0, 0], [0, 0, 255], [0, 0, 0]
        assert colours(batch["pixel_values"]) == [[r, none], [r, none], [r, b], [b, none], [none, none]]

    def test_images_and_places_must_agree(self, seeing):
        with pytest.raises(ValueError, match="more places for images than the row's 1"):
            seeing.prepare(
                [{"image": png("red"), "question": "<image><image>", "answer": "A"}], "vision_chat", hf_config=LLAVA
            )

    def test_packed_rows_hold_their_images_in_order(self, seeing):
        """An exchange with an image has 23 tokens, so a row of 50 has slots for two images."""
        names = "red", "lime", "blue"
        rows = [{"image": png(name), "question": "Q", "answer": name[0]} for name in names] + [{"text": "Plain"}]
        batch = seeing.batch(rows, "vision_chat", 2, hf_config=LLAVA, max_length=50, mixture={"pack_tokens": None})
        batch["input_ids"][batch["input_ids"] == 260] = ord("#")
        exchanges = [f"user:####Q<|im_end|>assistant:«{name[0]}<|im_end|>»" for name in names]
        assert documents([batch]) == [*exchanges, "P«lain<|im_end|>»"]
        assert colours(batch["pixel_values"]) == [[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [0, 0, 0]]]

    def test_edition_2_packs_only_if_asked(self, seeing):
        rows = [{"image": png("red"), "question": "Q", "answer": "A"}] * 2
        for asked, most in (None, 1), (True, 2):
            batch = seeing.batch(rows, "vision_chat", 1, hf_config=LLAVA, mixture={"pack_tokens": asked, "rules": 2})
            assert batch["segment_ids"].max() == most

    @pytest.mark.parametrize("streaming", [False, True])
    def test_text_alone_has_no_image_arrays(self, seeing, streaming):
        name = seeing.write("text.jsonl", [{"text": "Plain"}, {"question": "Q", "answer": "A"}])
        data = seeing.prepare(name, "vision_chat", hf_config=LLAVA, mixture={"streaming": streaming})
        batch = next(iter(data.train.batches(0, 2)))
        assert data.text_only and batch.keys() == {"input_ids", "segment_ids", "targets"}
        assert documents([batch]) == ["P«lain<|im_end|>»", "user:Q<|im_end|>assistant:«A<|im_end|>»"]

    @pytest.mark.parametrize("template", [PARTS_TEMPLATE, None])
    def test_an_exchange_is_read_as_for_a_text_model(self, seeing, template):
        write_tokenizer(seeing.model, chat_template=template, extra_tokens=["<image>"])
        rows = [{"prompt": "Q", "completion": "A<|im_end|>"}]
        (found,) = documents([seeing.batch(rows, "vision_chat", 1, hf_config=LLAVA)])
        assert found == ("user:Q<|im_end|>assistant:" if template else "Q") + "«A<|im_end|>»"

    def test_a_stream_refuses_an_image(self, seeing):
        (seeing.folder / "red.png").write_bytes(png("red"))
        name = seeing.write("chats.jsonl", [{"image": "red.png", "question": "Q", "answer": "A"}])
        with pytest.raises(ValueError, match=r"line 1.*leave mixture.streaming unset"):
            data = seeing.prepare(name, "vision_chat", hf_config=LLAVA, mixture={"streaming": True})
            next(iter(data.train.batches(0, 1)))

    @pytest.mark.parametrize("row", [{"text": "An <image> tag"}, {"input_ids": [65, 260, 66]}])
    def test_text_may_not_take_a_neighbour_s_image(self, seeing, row):
        with pytest.raises(ValueError, match="holds <image>, but no image"):
            seeing.prepare([row], "vision_chat", hf_config=LLAVA)

    def test_an_image_is_never_cut(self, seeing):
        rows = [
            {"image": png("red"), "conversations": [{"from": "gpt", "value": "A"}, {"from": "human", "value": "Q"}]}
        ]
        with pytest.raises(ValueError, match="none has all its images"):
            seeing.prepare(rows, "vision_chat", hf_config=LLAVA, max_length=19)
