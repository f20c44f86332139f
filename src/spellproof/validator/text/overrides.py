"""What an operator may state in place of what a chat template suggests. Settings import this, so
it loads nothing."""

from typing import Literal

ToolFormat = Literal["auto", "none", "hermes", "qwen3-coder", "llama3"]
Reasoning = Literal["auto", "on", "off"]
