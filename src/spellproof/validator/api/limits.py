"""What a request may hold. Each limit is above what real clients send, and is in docs/api.md."""

# A million-token prompt takes about 5 MB as prose and 7 MB as ids.
MAX_BODY_BYTES = 16 * 2**20
# Twice such a prompt as ids. It bounds memory, as a parsed value takes up to 30 times its bytes.
MAX_JSON_VALUES = 2_000_000
# Arrays and objects cost the most to build, and no other thread runs meanwhile. This many take
# about 20 ms, and are four for each message and tool call.
MAX_JSON_CONTAINERS = 80_000
# Tool schemas nest deepest, and rarely beyond 20.
MAX_JSON_DEPTH = 64
# The largest body at 2 Mbit/s.
BODY_SECONDS = 70.0

# Agents reach a few thousand of each in one conversation.
MAX_MESSAGES = 10_000
MAX_TOOL_CALLS = 10_000
# OpenAI takes 128, and agents with several MCP servers send more.
MAX_TOOLS = 512
# The schemas of a reply's grammar, as compact JSON. OpenAI allows 120,000 characters of names.
MAX_GRAMMAR_CHARS = 256 * 2**10
# A reply that is plain or waits for its audit is held whole, at about 80 bytes a logprob.
MAX_HELD_LOGPROBS = 1_000_000
# OpenAI's limit on `n`. Here it covers all the prompts of a batch.
MAX_CHOICES = 128
# Each choice repeats its prompt, unbilled, so all together may be no longer than a body.
MAX_ECHO_CHARS = MAX_BODY_BYTES
# OpenAI allows four stops, and role-play front ends send dozens. With these two, the worst search
# of one token stays under a millisecond.
MAX_STOPS = 128
MAX_STOP_CHARS = 256
# The sizes of vLLM's tables, less room for a release's own end-of-turn ids.
MAX_LOGIT_BIASES = 1024
MAX_STOP_IDS = 64
