"""Sending a request, and trying again while that can help. The token stays in this module."""

import email.utils
import ipaddress
import json
import os
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2
import tenacity

from ...common.messages import count, say, warn
from .replies import Unusable

FIRST_WAIT = 0.5  # seconds
LONGEST_WAIT = 30.0
PATIENCE = 600.0  # seconds, for a server that says that it is starting or busy
BUSY = {429, 503}  # these do not count against `retries`
TRANSIENT = {408, 500, 502, 504, 529}
REFUSED = {400, 422}  # for what the request holds
NO_SUCH_ROUTE = {404, 405, 501}
RETRIES_UNANSWERED = 2  # so that a wrong URL does not take a minute


class ServerError(OSError, ValueError):
    def __init__(self, message: str, status: int | None = None, reply: str = "") -> None:
        super().__init__(message)
        self.status = status  # of the last attempt
        self.reply = reply  # the server's own text


class Failure(NamedTuple):
    """An attempt that gave no usable reply. It is no exception, since one could carry the token in its context."""

    description: str
    status: int | None = None
    retry_after: float = 0.0
    reply: str = ""

    @property
    def is_out_of_credit(self) -> bool:
        """OpenAI says so with the status of a rate limit."""
        return "insufficient_quota" in self.reply

    @property
    def is_permanent(self) -> bool:
        if self.is_out_of_credit:
            return True
        return self.status is not None and self.status >= 300 and self.status not in BUSY | TRANSIENT


class Client:
    """An HTTP client for one server, with its token, time-out and retries."""

    def __init__(
        self,
        url: str,
        token: str | None,
        variables: Sequence[str],
        timeout: float,
        retries: int,
        concurrency: int,
        same_model: bool,
    ) -> None:
        """Without `token`, it takes the first of the environment `variables` that is set."""
        are_whole = isinstance(concurrency, int) and isinstance(retries, int)
        if not (are_whole and concurrency > 0 and timeout > 0 and retries >= 0):
            raise ValueError("concurrency and timeout must be above 0, and retries a whole number of 0 or more")
        parts = urlsplit(url if isinstance(url, str) else "")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must begin with http:// or https://, as in 'http://127.0.0.1:8000'")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("url is stored with the run, so it may hold no password and no query; use token=")
        self.url = url.rstrip("/")
        self.api_url = self.api_urls()[0]
        self.retries = retries
        self.concurrency = concurrency
        self.same_model = same_model
        self.retried = 0
        self._timeout = timeout
        self._variables = variables
        self._token, self.token_source = _find_token(token, variables)
        self._not_before = 0.0  # a busy server holds up all threads
        self._has_answered = False

        is_local = _is_loopback(parts.hostname)
        headers = {"Accept": "application/json"}
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
            if parts.scheme == "http" and not is_local:
                warn(f"The token goes to {parts.hostname} unencrypted; use https, or pass token='' to send none.")
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)  # the back end bounds them
        self._http = httpx2.Client(headers=headers, timeout=timeout, limits=limits, trust_env=not is_local)

    def api_urls(self) -> list[str]:
        """Where OpenAI's routes may lie, the likelier first: at the URL itself, as its client has it, or under /v1."""
        if self.url.endswith("/v1"):
            return [self.url]
        if re.search(r"/v\d", urlsplit(self.url).path):
            return [self.url, f"{self.url}/v1"]
        return [f"{self.url}/v1", self.url]

    def _url_of(self, path: str) -> str:
        if path.startswith("/v1/"):
            return self.api_url + path.removeprefix("/v1")
        return self.url.removesuffix("/v1") + path if path else self.url

    @property
    def is_closed(self) -> bool:
        return self._http.is_closed

    def close(self) -> None:
        self._http.close()

    def send(self, path: str, body: Any, read: Callable[[Any], Any], cancelled: threading.Event | None = None) -> Any:
        """POST `body`, or GET without one, and `read` the reply. No redirect is followed, for the token's sake."""
        if self.is_closed:
            raise RuntimeError(f"the connection to {self.url} is closed; connect again")
        url = self._url_of(path)
        cancelled = cancelled or threading.Event()
        failures: list[Failure] = []

        def attempt() -> Any:
            if cancelled.wait(max(self._not_before - time.monotonic(), 0)):
                raise ServerError(f"the request to {url} was called off")
            result = self._request(url, body, read)
            if isinstance(result, Failure):
                failures.append(result)
            return result

        def give_up(_: tenacity.RetryCallState) -> None:
            last = failures[-1]
            attempts = count(len(failures), "attempt")
            message = f"{url} {last.description}, after {attempts}. {self._remedy(last)}"
            raise ServerError(message, last.status, last.reply)

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_result(lambda result: isinstance(result, Failure)),
            wait=lambda state: max(_backoff(state), failures[-1].retry_after),
            stop=lambda state: self._is_hopeless(failures, state),
            before_sleep=lambda state: self._note_retry(failures[-1], state.upcoming_sleep),
            sleep=cancelled.wait,  # type: ignore[arg-type]
            retry_error_callback=give_up,
        )
        return retrying(attempt)

    def _request(self, url: str, body: Any, read: Callable[[Any], Any]) -> Any:
        """What `read` makes of the reply, or a `Failure`."""
        try:
            response, text = self._exchange(url, body)
        except httpx2.HTTPError as error:
            return Failure(self._without_token(f"gave no reply ({type(error).__name__}: {error})"))
        self._has_answered = True
        description = f"answered {response.status_code}: {' '.join(self._without_token(text).split())[:300]!r}"
        if response.is_success:
            try:
                return read(json.loads(text))
            except (Unusable, json.JSONDecodeError):
                description += ", which holds no generated text"
        return Failure(description, response.status_code, _retry_after(response), self._without_token(text))

    def _exchange(self, url: str, body: Any) -> tuple[Any, str]:
        """The response and its text. httpx's own time-out starts again with every byte that arrives."""
        deadline = time.monotonic() + self._timeout
        text = ""
        with self._http.stream("GET" if body is None else "POST", url, json=body) as response:
            for part in response.iter_text():
                text += part
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout(f"the reply was not complete after {self._timeout:g} s")
        return response, text

    def _is_hopeless(self, failures: list[Failure], state: tenacity.RetryCallState) -> bool:
        last = failures[-1]
        was_asked_to_wait = last.status in BUSY or last.retry_after
        if was_asked_to_wait and (state.seconds_since_start or 0) + state.upcoming_sleep > PATIENCE:
            return True
        allowed = self.retries if self._has_answered else min(self.retries, RETRIES_UNANSWERED)
        return last.is_permanent or sum(failure.status not in BUSY for failure in failures) > allowed

    def _note_retry(self, failure: Failure, wait: float) -> None:
        self.retried += 1
        if failure.status in BUSY:
            if wait > 5 and time.monotonic() > self._not_before:
                say(f"{self.url} is starting or busy ({failure.status}); waiting {wait:.0f} s.")
            self._not_before = max(self._not_before, time.monotonic() + wait)

    def _without_token(self, text: str) -> str:
        """Remove the token from a reply that quotes the request's headers. A very short token could be any word."""
        if len(self._token) < 8:
            return text
        return text.replace(self._token, "[token]")

    def _remedy(self, failure: Failure) -> str:
        status = failure.status or 0
        if status in (401, 403):
            if self._token:
                return f"Check the token in {self.token_source}."
            return f"Set {self._variables[0]}, or pass token=."
        if failure.is_out_of_credit:
            return "The account is out of credit. Add some; a sweep then resumes from its store."
        if 300 <= status < 400:
            return "Redirects are not followed; give the URL that it points to."
        if status == 404 or not self._has_answered:
            return "Check the URL and kind=, and that the server is running."
        if status < 500 and failure.is_permanent:
            return "Fix what it names; a sweep then resumes from its store."
        return "Check the server, lower concurrency= or raise timeout=; a sweep then resumes from its store."


def _find_token(given: str | None, variables: Sequence[str]) -> tuple[str, str | None]:
    """The token, and where it comes from."""
    source = "token="
    if given is None:
        source = next((name for name in variables if os.environ.get(name)), "")
        given = os.environ.get(source, "")
    token = given.strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError(f"the token in {source} holds characters that no header can; copy it again")
    return token, source if token else None


def _backoff(state: tenacity.RetryCallState) -> float:
    """Seconds to wait, with jitter. tenacity's own jitter would draw from the user's random numbers."""
    wait = tenacity.wait_exponential(multiplier=FIRST_WAIT, max=LONGEST_WAIT)
    return wait(state) * random.SystemRandom().uniform(0.75, 1)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _retry_after(response: Any) -> float:
    """The seconds that a Retry-After header asks for, as a date or a number."""
    value = response.headers.get("Retry-After", "").strip()
    date = email.utils.parsedate_tz(value)
    if date:
        return email.utils.mktime_tz(date) - time.time()
    if value.replace(".", "", 1).isdecimal():
        return float(value)
    return 0.0
