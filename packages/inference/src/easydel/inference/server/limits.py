"""What the server refuses as too much. docs/serving.md states each, with those of `SamplingParams`."""

MAX_SAMPLES = 128  # of one request: its prompts times `n`
MAX_BODY_BYTES = 16 * 2**20
MAX_BODY_VALUES = 2**20  # The parser holds the GIL, for a time that goes by values and hardly by bytes.
MAX_BODY_SECONDS = 30
MAX_UNREAD_SECONDS = 60  # for which a client may take none of its reply
MAX_CHARACTERS_A_TOKEN = 32  # Prose has about 4, so a longer prompt is refused without tokenizing it.
MAX_TOOLS = 128
