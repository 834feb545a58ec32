"""Calling the Hub again after a failure that may pass. Its client does so for downloads, but not for commits."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers

from truestep.errors import one_line
from truestep.tracking import secrets

log = logging.getLogger(__name__)
T = TypeVar("T")

_LONGEST_WAIT = 330  # seconds; the Hub counts requests in windows of five minutes
# By name, since the client's HTTP library differs between its versions.
_CONNECTION_ERRORS = {"TimeoutException", "NetworkError", "RemoteProtocolError"}


def retried(call: Callable[[], T], retries: int) -> T:
    """Call, and try again after 1, 2, 4… seconds, or as long as the Hub asks for."""
    for attempt in range(retries):
        try:
            return call()
        except Exception as error:
            if not _may_pass(error) or (seconds := max(2**attempt, _wait_asked_for(error))) > _LONGEST_WAIT:
                raise
            log.warning(secrets.hidden(f"The Hub is tried again in {seconds} s, after: {one_line(error):.200}"))
            time.sleep(seconds)
    return call()


def _may_pass(error: Exception) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return any(kind.__name__ in _CONNECTION_ERRORS for kind in type(error).__mro__)


def _wait_asked_for(error: Exception) -> int:
    headers = error.response.headers if isinstance(error, HfHubHTTPError) else {}
    if (asked := headers.get("Retry-After", "")).isdecimal():
        return int(asked)
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and not limit.remaining else 0
