"""Serves a stand-in for the engine, which says the last user's message back, a token at a time.

python -m tests.inference.scripted TOKENIZER_FOLDER OPTIONS_AS_JSON

At PAUSE it waits for a file named `go` in the folder, at FAIL the engine fails, and CRASH is a bug in `submit`.
"""

import contextlib
import json
import sys
import threading
from pathlib import Path

from tokenizers.decoders import DecodeStream

from easydel.inference import CompletionOutput, Delta, RequestOutput
from easydel.inference.outputs import Stats
from easydel.inference.server import limits, serve
from easydel.infra.base_module.text import Tokenizer

PAUSE, FAIL, CRASH = "\1", "\2", "\3"
OPTIONS = {"name": "org/parrot", "host": "127.0.0.1", "port": 0, "api_key": None, "max_queue": 128, "defaults": {}}


class Request:
    def __init__(self, ids, count):
        self.output = RequestOutput(ids, [CompletionOutput(index) for index in range(count)])
        self.cancelled = threading.Event()
        self.cancel = self.cancelled.set


class Engine:
    max_model_len, max_num_seqs, failure = 1000, 2, None

    def __init__(self, folder):
        self.tokenizer, self._go, self._live = Tokenizer.from_pretrained(folder), Path(folder, "go"), set()
        self.running = contextlib.nullcontext

    def stats(self):
        return Stats(len(self._live), 0, 0, 0, 0, 0, 0, 0)

    def submit(self, prompt, params, listener):
        whole = self.tokenizer.decode(prompt.ids, skip_special_tokens=False)
        script = whole.rpartition("<|im_start|>user\n")[2].partition("<|im_end|>")[0]
        if CRASH in script:
            raise RuntimeError(script)
        ids = self.tokenizer.encode(whole if script == "prompt?" else script)
        self._live.add(request := Request(list(prompt.ids), params.n))
        threading.Thread(target=self._say, args=(request, ids, params, listener), daemon=True).start()
        return request

    def _say(self, request, ids, params, listener):
        stream, reason = DecodeStream(skip_special_tokens=params.skip_special_tokens), "stop"
        for token in ids[: params.max_tokens]:
            while token == ord(PAUSE) and not self._go.exists() and not request.cancelled.wait(0.02):
                pass
            if token == ord(FAIL):
                self.failure, reason = RuntimeError("out of memory"), "error"
                break
            text = stream.step(self.tokenizer.backend, token) or ""
            for output in request.output.outputs:
                output.text += text
                output.token_ids.append(token)
                listener(Delta(output.index, text, [token], []))
        self._live.remove(request)
        for output in request.output.outputs:
            output.finish_reason = "length" if len(ids) > params.max_tokens else reason
            listener(Delta(output.index, "", [], [], output.finish_reason))


if __name__ == "__main__":
    options = json.loads(sys.argv[2])
    vars(limits).update(options.pop("limits", {}))
    sys.exit(serve(lambda: Engine(sys.argv[1]), **OPTIONS | options))
