"""A template is someone else's program: it gets limited time and memory, whatever it spends them on."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import numpy as np
import pytest

from easydel.infra.base_module.text import ChatTemplate, sandbox
from easydel.infra.base_module.text.sandbox import TemplateLimitError

LOOP = "{% for a in range(99999) %}"
DOUBLING = "{% set ns = namespace(x=START) %}{% for _ in range(99) %}{% set ns.x = STEP %}{% endfor %}{{ ns.x }}"
GREEDY = {
    "{{ 'x' * 10**10 }}": "512 MB",
    "{{ [0] * 10**30 }}": "512 MB",
    "{{ 'x' | center(10**10) }}": "512 MB",
    "{{ 'x\ny' | indent(10**10) }}": "512 MB",
    "{{ '%9999999999s' % 'x' }}": "512 MB",
    "{{ '{:9999999999}'.format('x') }}": "512 MB",
    "{{ range(99999) | join('x' * 99999) }}": "512 MB",
    "{{ ('x' * 99999).replace('x', 'x' * 99999) }}": "512 MB",
    "{{ [[1]] | tojson(indent=10**10) }}": "512 MB",
    LOOP * 2 + "{{ 'x' * 9999 }}{{ a | center(9999) }}" + "{% endfor %}" * 2: "512 MB",
    DOUBLING.replace("START", "'x'").replace("STEP", "ns.x ~ ns.x"): "512 MB",
    "{{ messages[0].content * 2 * 10**7 }}": "16,777,216 characters",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "1,000 nested calls",
    "{{ range(10**20) | list }}": "100,000 numbers",
}
ENDLESS = {
    LOOP * 3 + "{% endfor %}" * 3: "4 seconds",
    "{{ 9 ** (9 ** 9) % 7 }}": "4 seconds",  # one operation, which Jinja starts while it compiles
}
PROGRAM = """
import resource, sys
from concurrent.futures import ThreadPoolExecutor
from easydel.infra.base_module.text import ChatTemplate

def attempt(source):
    try:
        return ChatTemplate(source, {}, (), ()).render([{"role": "user", "content": "a"}])[:99]
    except OSError as error:
        return str(error)

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
print(*ThreadPoolExecutor(1).map(attempt, [*sys.argv[1:], "{{ messages[0].content }}"]), sep="\\n")
"""


def echo(content):
    return ChatTemplate("{{ messages[0].content }}", {}, (), ()).render([{"role": "user", "content": content}])


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited only on Linux")
@pytest.mark.parametrize("templates", [GREEDY, ENDLESS], ids=["memory", "time"])
def test_a_template_is_refused_at_a_limit_and_the_next_one_renders(templates):
    done = subprocess.run([sys.executable, "-c", PROGRAM, *templates], capture_output=True, text=True, timeout=120)
    *refusals, last = done.stdout.splitlines() or [done.stderr]
    assert last == "a"
    for limit, refusal in zip(templates.values(), refusals, strict=True):
        assert f"past the limit of {limit}" in refusal


def test_a_limit_is_the_template_s_fault_unless_the_chat_is_huge():
    template = ChatTemplate("{{ messages[0].content * messages[0].get('times', 1) }}", {}, (), ())
    with pytest.raises(ValueError, match="chat is too long"):
        template.render([{"role": "user", "content": "x" * 9 * 2**20, "times": 2}])
    with pytest.raises(TemplateLimitError, match=r"set model\.chat_template"):
        template.render([{"role": "user", "content": "x", "times": 18 * 2**20}])


def test_threads_get_their_own_answers():
    texts = [f"{n}\ud800é" * n for n in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(echo, texts)) == texts


def test_other_libraries_objects_arrive_as_plain_data():
    content = [np.int64(1), np.str_("a"), np.arange(2), np.bool_(False), date(2024, 2, 29)]
    assert echo(content) == "[1, 'a', [0, 1], False, datetime.date(2024, 2, 29)]"


def test_rendering_outlasts_a_job_s_signals_and_the_child_s_death():
    assert echo("a") == "a"
    child = sandbox._child._process
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        os.kill(child.pid, number)
    assert echo("b") == "b"
    assert sandbox._child._process is child
    child.kill()
    child.wait()
    assert echo("c") == "c"
