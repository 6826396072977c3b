"""Asking the LLM. Each answer is cached as it arrives, so an interrupted run resumes."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing

from slidebench.cache.store import Cache
from slidebench.errors import UserError
from slidebench.progress import progress
from slidebench_plugins.knowledge.endpoint import Endpoint
from slidebench_plugins.knowledge.pretrained import check_model
from slidebench_plugins.knowledge.replies import salvage
from slidebench_plugins.knowledge.settings import Settings
from slidebench_plugins.knowledge.web import is_loopback

_TOPIC = "finished-answers"
_UNCHECKED_TOPIC = "answers"


def ask(prompts: Sequence[str], settings: Settings, device: str = "auto") -> list[str]:
    with Cache() as cache:
        if waiting := unanswered(prompts, settings, cache):
            with (
                progress(f"Asking {settings.llm}", len(waiting)) as advance,
                closing(_answers(waiting, settings, device)) as answers,
            ):
                for prompt, answer in answers:
                    cache.notes.put(_TOPIC, [settings.llm, prompt], answer)
                    advance(1)
        texts = [_cached(prompt, settings, cache) for prompt in prompts]
    if failed := texts.count(""):
        fix = (
            "Run again to retry those, or raise the server's limit on the length of an answer."
            if settings.llm_url
            else "Run again with another --seed to retry those, or choose a larger model."
        )
        raise UserError(f"{failed} answers of {settings.llm} were empty or cut off. {fix}")
    return texts


def unanswered(prompts: Iterable[str], settings: Settings, cache: Cache) -> list[str]:
    # Sorted, because the order of occurrence would tell which biomarkers share a patient.
    return sorted({prompt for prompt in prompts if not _cached(prompt, settings, cache)})


def _cached(prompt: str, settings: Settings, cache: Cache) -> str:
    subject = [settings.llm, prompt]
    answer: str | None = cache.notes.get(_TOPIC, subject)
    return answer or salvage(cache.notes.get(_UNCHECKED_TOPIC, subject) or "", settings)


def check_llm(settings: Settings) -> None:
    if settings.llm_url:
        Endpoint(settings.llm_url, str(settings.llm)).probe()
    else:
        check_model(str(settings.llm), "llm")


def require_consent(settings: Settings) -> None:
    if settings.llm_url and not is_loopback(settings.llm_url) and not settings.share_patients:
        raise UserError(
            "Patient summaries would send each patient's combination of alterations to the LLM "
            "at llm_url, which is not on this machine. Use a local LLM or, if your data "
            "agreement allows it, add `--set share_patients=true`."
        )


def _answers(
    prompts: list[str], settings: Settings, device: str
) -> Generator[tuple[str, str], None, None]:
    if settings.llm_url:
        return Endpoint(settings.llm_url, str(settings.llm)).answers(prompts)
    from slidebench_plugins.knowledge import local_llm

    return local_llm.answers(str(settings.llm), prompts, device)
