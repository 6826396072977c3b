"""An LLM behind an OpenAI-compatible endpoint."""

import json
import os
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from urllib.parse import urlsplit

from slidebench.errors import UserError
from slidebench_plugins.knowledge import web
from slidebench_plugins.knowledge.replies import without_reasoning

KEY_VARIABLES = ("SLIDEBENCH_LLM_KEY", "OPENAI_API_KEY")
_AT_ONCE = 8
_CUT_OFF = ("length", "model_length", "max_tokens", "content_filter", "abort", "error")


class Endpoint:
    def __init__(self, url: str, model: str) -> None:
        self.parts, self.model = urlsplit(url), model
        self.key = next(filter(None, map(os.environ.get, KEY_VARIABLES)), "").strip()
        self.headers = {"Content-Type": "application/json"}
        if self.key:
            self.headers["Authorization"] = f"Bearer {self.key}"

    def probe(self) -> None:
        try:
            web.fetch(self._url("models"), headers=self.headers, probe=True)
        except web.RequestFailed as error:
            # Not every server lists its models, and a key may be allowed to chat only.
            if error.status in (None, 401):
                raise self._explain(error) from error

    def answers(self, prompts: Sequence[str]) -> Generator[tuple[str, str], None, None]:
        """After a failure no new request starts, but the answers under way still arrive."""
        throttle = web.Throttle()

        def ask(prompt: str) -> str:
            try:
                return self._ask(prompt, throttle)
            except web.Stopped:
                return ""
            except UserError:
                throttle.stop()
                raise

        failure = None
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            asked = {pool.submit(ask, prompt): prompt for prompt in prompts}
            for future in as_completed(asked):
                if error := future.exception():
                    failure = failure or error
                elif answer := future.result():
                    yield asked[future], answer
        finally:
            throttle.stop()
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure

    def _ask(self, prompt: str, throttle: web.Throttle) -> str:
        """The answer, which is empty if the reply was cut off."""
        body = json.dumps({"model": self.model, "messages": [{"role": "user", "content": prompt}]})
        try:
            reply, _ = web.fetch(
                self._url("chat/completions"), body.encode(), self.headers, throttle=throttle
            )
            choice = json.loads(reply)["choices"][0]
            if choice.get("finish_reason") in _CUT_OFF:
                return ""
            return without_reasoning(choice["message"]["content"] or "")
        except web.RequestFailed as error:
            raise self._explain(error) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._explain(web.RequestFailed("its answer is not a chat message")) from error

    def _url(self, route: str) -> str:
        base = self.parts.path.rstrip("/").removesuffix("/chat/completions")
        return self.parts._replace(path=f"{base}/{route}").geturl()

    def _explain(self, error: web.RequestFailed) -> UserError:
        said = " ".join((error.body.replace(self.key, "***") if self.key else error.body).split())
        if error.status in (401, 403):
            fix = f"Set {KEY_VARIABLES[0]} to a valid key."
        elif error.status == 429:
            fix = "Check the key's quota and rate limit, and run again."
        else:
            fix = "Check the options llm and llm_url (which usually ends in /v1)."
        return UserError(
            f"The LLM at {self.parts.netloc} failed: {f'{error} {said[:200]}'.strip()}. {fix} "
            "The answers so far are kept."
        )
