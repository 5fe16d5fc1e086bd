"""Sending a request, and trying again while that can help. The token stays in this module."""

import email.utils
import ipaddress
import itertools
import json
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlsplit

import httpx2

from ...common.messages import count, say, warn
from .bodies import Unusable

FIRST_WAIT, LONGEST_WAIT = 0.5, 30.0  # seconds
PATIENCE = 600.0  # seconds, for a server that says that it is starting or busy
BUSY, PASSING = {429, 503}, {408, 500, 502, 504, 529}


class ServerError(OSError, ValueError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str, token: str | None, variables: Sequence[str], timeout: float, retries: int) -> None:
        parts = urlsplit(url if isinstance(url, str) else "")
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("url must begin with http:// or https://, as in 'http://127.0.0.1:8000'")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError("url is stored with the run, so it may hold no password and no query; use token=")
        self.url, self.retries, self.retried = url.rstrip("/"), retries, 0
        variable = next((name for name in variables if os.environ.get(name)), None) if token is None else None
        self._token = (os.environ[variable] if variable else token or "").strip()
        self.token_source, self._variables = variable or ("token=" if self._token else None), variables
        if not (self._token.isascii() and self._token.isprintable()):
            raise ValueError(f"the token in {self.token_source} holds characters that no header can; copy it again")
        local = _is_loopback(parts.hostname)
        if self._token and parts.scheme == "http" and not local:
            warn(f"The token goes to {parts.hostname} unencrypted; use https, or pass token='' to send none.")
        headers = {"Accept": "application/json", **({"Authorization": f"Bearer {self._token}"} if self._token else {})}
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=None)  # the back end bounds them
        self._http = httpx2.Client(headers=headers, timeout=timeout, limits=limits, trust_env=not local)
        self._not_before, self._answered = 0.0, False

    def close(self) -> None:
        self._http.close()

    def send(self, path: str, body: Any, read: Callable[[Any], Any], stop: threading.Event | None = None) -> Any:
        """`read` of the reply to a POST, or with no body a GET. No redirect is followed, for the token's sake."""
        if self._http.is_closed:
            raise RuntimeError(f"the connection to {self.url} is closed; connect again")
        url = self.url.removesuffix("/v1") + path if path else self.url
        stop, start, faults = stop or threading.Event(), time.monotonic(), 0
        for attempt in itertools.count(1):
            if stop.wait(max(self._not_before - time.monotonic(), 0)):
                break
            status, asked = None, 0.0
            try:
                response = self._http.request("GET" if body is None else "POST", url, json=body)
                status, asked, self._answered = response.status_code, _retry_after(response), True
                text = self._hidden(response.text)
                fault = f"answered {status}: {' '.join(text.split())[:300]!r}"
                if response.is_success:
                    return read(json.loads(text))
            except (Unusable, json.JSONDecodeError):
                fault += ", which holds no generated text"
            except httpx2.HTTPError as error:
                fault = self._hidden(f"gave no reply ({type(error).__name__}: {error})")
            wait = max(
                asked,
                min(FIRST_WAIT * 2 ** min(attempt - 1, 20), LONGEST_WAIT) * random.SystemRandom().uniform(0.75, 1),
            )
            faults += status not in BUSY
            hopeless = status is not None and status >= 300 and status not in BUSY | PASSING
            allowed = self.retries if self._answered else min(self.retries, 2)  # a wrong URL should not take a minute
            too_long = (status in BUSY or asked) and time.monotonic() - start + wait > PATIENCE
            if hopeless or too_long or faults > allowed:
                raise ServerError(f"{url} {fault}, after {count(attempt, 'attempt')}. {self._remedy(status)}", status)
            self.retried += 1
            if status in BUSY:  # which holds for the other threads too
                if wait > 5 and time.monotonic() > self._not_before:
                    say(f"{self.url} is starting or busy ({status}); waiting {wait:.0f} s.")
                self._not_before = max(self._not_before, time.monotonic() + wait)
            elif stop.wait(wait):
                break
        raise ServerError(f"the request to {url} was called off")

    def _hidden(self, text: str) -> str:
        """Some servers quote the request's headers back."""
        return text.replace(self._token, "[token]") if len(self._token) > 7 else text

    def _remedy(self, status: int | None) -> str:
        if status in (401, 403):
            return (
                f"Check the token in {self.token_source}."
                if self._token
                else f"Set {self._variables[0]}, or pass token=."
            )
        if status and 300 <= status < 400:
            return "Redirects are not followed; give the URL that it points to."
        if status == 404 or not self._answered:
            return "Check the URL and kind=, and that the server is running."
        if status and 400 <= status < 500 and status not in BUSY | PASSING:
            return "Mend what it names; a sweep then resumes from its store."
        return "Check the server, lower concurrency= or raise timeout=; a sweep then resumes from its store."


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _retry_after(response: Any) -> float:
    value = response.headers.get("Retry-After", "").strip()
    if date := email.utils.parsedate_tz(value):
        return email.utils.mktime_tz(date) - time.time()
    return float(value) if value.replace(".", "", 1).isdecimal() else 0.0
