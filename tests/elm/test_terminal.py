"""Nothing that a file or an argument holds reaches the terminal as a command."""

import json
import subprocess
import sys

import pytest

TITLE = "\x1b]0;owned\x07\x9b2J\x7f\u202e"
ESCAPED = r"\x1b]0;owned\x07\x9b2J\x7f\u202e"
MODEL = {"model": {"name_or_path": "m"}}


@pytest.mark.parametrize(
    ("config", "arguments"),
    [
        (MODEL | {TITLE: 1}, []),
        (MODEL | {TITLE: 1}, ["--lenient"]),
        (MODEL | {"extends": f"{TITLE}.yaml"}, []),
        (MODEL | {"esurge": {TITLE: 1}}, []),
        (MODEL, [f"trainer.{TITLE}=1"]),
        (MODEL, [TITLE]),
    ],
)
def test_errors_and_warnings(write, easydel, config, arguments):
    assert ESCAPED in easydel("validate", write("run.json", json.dumps(config)), *arguments).err


def test_a_files_name_and_an_unknown_option(write, easydel, capsys):
    assert easydel("validate", write(f"{TITLE}.json", json.dumps(MODEL))).out == f"{ESCAPED}.json: ok\n"
    with pytest.raises(SystemExit):
        easydel("schema", f"--{TITLE}")
    assert f"unrecognized arguments: --{ESCAPED}" in capsys.readouterr().err


def test_what_show_prints_reads_back_the_same(write, easydel):
    prompts = [TITLE, "é\r\n\t😀"]
    shown = easydel("show", write("run.json", json.dumps(MODEL | {"trainer": {"sample_prompts": prompts}}))).out
    assert shown.replace("\n", "").isprintable() and json.loads(shown)["trainer"]["sample_prompts"] == prompts
    assert easydel("show", write("again.json", shown)).out == shown


def test_a_traceback(write):
    write("run.json", json.dumps(MODEL | {TITLE: 1}))
    command = [sys.executable, "-m", "easydel.infra.elarge_model", "show", "run.json"]
    done = subprocess.run(command, env={"EASYDEL_DEBUG": "1", "PYTHONUTF8": "1"}, capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" in done.stderr and f"{ESCAPED}: unknown key" in done.stderr


def test_a_programs_own_logging():
    code = f"""
import logging, easydel.infra.etils
logger = logging.getLogger("easydel.any.module")
logger.info("too quiet")
logger.warning("unconfigured %s", {TITLE!a})
logging.basicConfig(format="%(levelname)s %(message)s")
logger.warning("configured %s", {TITLE!a})
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr == f"unconfigured {ESCAPED}\nWARNING configured {ESCAPED}\n"
