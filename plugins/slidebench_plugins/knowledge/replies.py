"""What of an LLM's reply is its answer."""

import re

from slidebench_plugins.knowledge.settings import Settings

_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
# Many chat templates open the reasoning themselves, so a reply may hold only its end.
_REASONING_END = re.compile(
    rf"[<◁\[]/{_TAG}[>▷\]]|<\|close\|>think<\|sep\|>|<channel\|>"
    r"|<\|channel\|>final<\|message\|>|assistantfinal",
    re.IGNORECASE,
)
_REASONING_START = re.compile(rf"[<◁\[]{_TAG}[>▷\]]|<\|channel\|?>", re.IGNORECASE)
_ANSWER_TAG = re.compile(r"</?(?:answer|response)>")
_SENTENCE_END = re.compile(r"[.!?][\W_]*$")


def without_reasoning(reply: str) -> str:
    """The answer on one line. It is empty if the reasoning never ends."""
    answer = _REASONING_END.split(reply)[-1]
    return "" if _REASONING_START.search(answer) else " ".join(_ANSWER_TAG.sub("", answer).split())


def salvage(text: str, settings: Settings) -> str:
    """The answer in a text that was stored with no check that the reply had ended. It is empty if
    the reply may have been cut off.

    A local model was stopped after 200 tokens, so even a text that ends with a sentence may be
    the start of its reasoning. Its answers cost only time, whereas an endpoint's were paid for."""
    answer = without_reasoning(text)
    is_local = settings.llm and not settings.llm_url
    return answer if _SENTENCE_END.search(answer) and not is_local else ""
