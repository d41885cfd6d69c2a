"""The tokenizer has one id for each byte, so ids are worked out by hand."""

import base64
import io
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import pytest
from PIL import Image

from easydel.inference.prompts import Prompts
from easydel.infra.base_module.text import Tokenizer
from tests.trainers.data.tokenizers import BOS, IM_END, IM_START, write_tokenizer

USER = {"role": "user", "content": "Q"}
TOOLS = [{"type": "function", "function": {"name": "now"}}]
AGENT = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{{ mood }}"
    "{% for m in messages %}{{ raise_exception('Not that.') if m.content == 'bad' }}"
    "{{ range(10**9) | list if m.content == 'huge' }}[{{ m.role }} {{ m.tool_call_id }}{{ m.reasoning_content }}|"
    "{{ m.content }}{% for c in m.tool_calls %}{{ c.id }}:{{ c.function.name }}"
    "{% for key, value in c.function.arguments | items %} {{ key }}={{ value }}{% endfor %}{% endfor %}]{% endfor %}"
)
PARTS = (
    "{% for m in messages %}{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endfor %}"
)
DEEP = reduce(lambda inner, _: {"a": inner}, range(5000), {})


def load(folder, **options):
    return Prompts(Tokenizer.from_pretrained(write_tokenizer(folder, single="<|bos|> $A", **options)))


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    return load(tmp_path_factory.mktemp("agent"), chat_template=AGENT)


def load_seeing(folder):
    config = {"model_type": "llava", "image_token_index": 260, "vision_config": {"patch_size": 4}}
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}, "do_normalize": False}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return load(folder, chat_template=PARTS, extra_tokens=["<image>"])


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return load_seeing(tmp_path_factory.mktemp("seeing"))


def calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "now", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def url(image, kind="PNG", change=lambda data: data, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(change(buffer.getvalue())).decode()}"


def showing(*urls):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": one}} for one in urls]}]


def test_ids_are_the_templates_with_nothing_added(tmp_path):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "é"}]
    prompt, text = load(tmp_path).encode([{"role": "developer", "content": parts}])
    assert text == "<|im_start|>system\naé<|im_end|>\n<|im_start|>assistant\n"
    assert prompt.ids == [IM_START, *"system\naé".encode(), IM_END, 10, IM_START, *b"assistant\n"]
    assert not prompt.inputs


def test_a_template_that_knows_developers_gets_one(tmp_path):
    prompts = load(tmp_path, chat_template="{{ messages[0].role == 'developer' }}")
    assert prompts.encode([{"role": "developer", "content": "a"}]).text == "True"


@pytest.mark.parametrize(("arguments", "shown"), [('{"zone": 1}', " zone=1"), ({"zone": 1}, " zone=1"), ("", "")])
def test_a_round_of_tools(agent, arguments, shown):
    reply = calling(arguments) | {"reasoning_content": "Hm", "refusal": None, "function_call": None, "annotations": []}
    chat = [USER, reply, {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "noon"}]}]
    before = json.dumps(chat)
    assert agent.encode(chat, TOOLS, {"mood": "!"}).text == f"now;![user |Q][assistant Hm|c1:now{shown}][tool c1|noon]"
    assert json.dumps(chat) == before


def test_unread_variables_get_one_warning_between_them(agent, caplog):
    assert {agent.encode([USER], None, {f"name{n}": 1}).text for n in range(5)} == {"[user |Q]"}
    assert len(caplog.records) <= 1


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["Q"], "messages must be a list, not 'Q'"),
        ([[]], "from 1 to 4096 items, not 0"),
        ([[USER] * 4097], "from 1 to 4096 items, not 4097"),
        ([[USER, "Q"]], r"messages\[1\] must be an object"),
        ([[{"content": "Q"}]], "role must be one of .* not null"),
        ([[USER | {"role": "\x1b[2J"}]], r"not '\\x1b\[2J'"),
        ([[USER | {"content": 1}]], "content must be text, null or a list of parts, not int"),
        ([[USER | {"content": [{"type": "text"}]}]], r"content\[0\].text must be text"),
        ([[USER | {"content": [{"type": "input_audio"}]}]], "must be text or image_url, not 'input_audio'"),
        ([[USER | {"content": "\ud800"}]], "content has a lone surrogate"),
        ([[USER | {"name": 1}]], "name must be text"),
        ([[USER | {"function_call": {"name": "now"}}]], "function_call is not supported"),
        ([[USER | {"content": "bad"}]], "template refuses this chat: Not that."),
        ([[USER | {"content": "huge"}]], "goes past the limit"),
        ([showing("data:")], "this model reads only text"),
        ([[calling("{}") | USER]], "only the assistant"),
        ([[calling("{")]], r"tool_calls\[0\].function.arguments is not JSON"),
        ([[calling("[" * 20_000)]], "nested more than 100 deep"),
        ([[calling("[]")]], "arguments must be an object, not list"),
        ([[calling('{"a": "\\ud800"}')]], "lone surrogate"),
        ([[USER], {"name": "now"}], "tools must be a list"),
        ([[USER], [{"type": "web_search"}]], "type must be function, not 'web_search'"),
        ([[USER], [{"function": {}}]], r"tools\[0\].function.name must be text"),
        ([[USER], [{"function": {"name": "now", "parameters": []}}]], "parameters must be an object"),
        ([[USER], [{"function": {"name": "now", "parameters": DEEP}}]], "nested more than 100 deep"),
        ([[USER], None, []], "chat_template_kwargs must be an object"),
        ([[USER], None, {"mood": "\ud800"}], "lone surrogate"),
        ([[USER], None, {"messages": []}], "may not set 'messages'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_chats(agent, arguments, error):
    with pytest.raises(ValueError, match=error):
        agent.encode(*arguments)


def test_a_model_with_no_template(tmp_path):
    prompts = load(tmp_path, chat_template=None)
    with pytest.raises(ValueError, match=r"has no chat template; set model\.chat_template"):
        prompts.encode([USER])


def test_threads_get_their_own_texts_and_errors(agent):
    def text(n):
        try:
            return agent.encode([USER | {"content": str(n) * 700 * n if n % 5 else "bad"}], None, {"mood": n % 7}).text
        except ValueError:
            return None

    with ThreadPoolExecutor(16) as pool:  # The longer texts overfill a pipe.
        texts = list(pool.map(text, range(55)))
    assert texts == [f"{n % 7}[user |{str(n) * 700 * n}]" if n % 5 else None for n in range(55)]


def test_images_keep_their_order_and_places(seeing):
    red, blue = (Image.new("RGB", (12, 10), colour) for colour in ("red", "blue"))
    parts = [{"type": "text", "text": "a"}, {"type": "image", "image": blue}]
    prompt, text = seeing.encode([*showing(url(red)), USER | {"content": parts}])
    assert text == "<image>a<image>"
    assert prompt.ids == [BOS, *[260] * 4, *b"a", *[260] * 4]
    assert prompt.inputs["pixel_values"].mean(axis=(2, 3)).round(3).tolist() == [[1, 0, 0], [0, 0, 1]]
    assert seeing.encode([USER]).prompt.ids == [BOS, *b"Q"]
    with pytest.raises(ValueError, match="writes <image> 2 times for 1 images"):
        seeing.encode([*showing(red), USER | {"content": "<image>"}])


def test_bad_images(seeing, tmp_path):
    (small := Image.effect_noise((30, 30), 50)).save(path := tmp_path / "image.png")
    (exif := Image.Exif()).update({0x112: 6, 0x10F: "maker"})
    as_resolution = exif.tobytes().replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02")
    for sources, error in [
        ([str(path)], "no path is opened"),
        ([path.as_uri()], "No URL is fetched"),
        ([None], "must be a data: URL"),
        (["data:image/png,abcd"], "valid base64"),
        (["data:image/png;base64,é!"], "valid base64"),
        ([url(small, "PPM")], "not PNG, JPEG"),
        ([url(small, change=lambda data: data[:200])], "can't be decoded"),
        ([url(small, "JPEG", exif=as_resolution)], "metadata is damaged"),
        ([small] * 17, "at most 16 images, not 17"),
        ([url(Image.new("1", (2500, 2500)), change=lambda data: data[:50])] * 9, "50,000,000 pixels in all"),
        ([Image.new("RGB", (201, 1))], "201 by 1"),
        ([Image.new("RGB", (0, 0))], "0 by 0"),
    ]:
        with pytest.raises(ValueError, match=error):
            seeing.encode(showing(*sources))


def test_only_images_need_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    prompts = load_seeing(tmp_path)
    assert prompts.encode([USER]).text == "Q"
    with pytest.raises(ImportError, match=r"images need transformers; install easydel-inference\[images\]"):
        prompts.encode(showing(Image.new("RGB", (8, 8))))
