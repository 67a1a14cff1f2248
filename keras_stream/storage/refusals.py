"""Reads what a server answered from the error of its client. Each client has its own way."""

import datetime
import email.utils
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from keras_stream._util.trees import leaves

_SECRET_NAME = re.compile(r"key|secret|token|pass|credential|auth|sas|connection", re.IGNORECASE)
_MOST_CAUSES = 8


class Refusal(NamedTuple):
    """The HTTP status behind an error, and the seconds after which the server wants a retry."""

    status: int | None
    wait: float = 0.0


def refusal_in(error: BaseException | None) -> Refusal:
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden: "):  # From gcsfs.
        return Refusal(403)
    for _ in range(_MOST_CAUSES):
        if error is None:
            break
        answer: Any = getattr(error, "response", None)
        if isinstance(answer, dict):  # From botocore.
            facts = answer.get("ResponseMetadata", {})
            statuses, headers = [facts.get("HTTPStatusCode")], facts.get("HTTPHeaders")
        else:
            answer = error if answer is None else answer
            statuses = [getattr(answer, name, None) for name in ("status", "status_code")]
            statuses.append(vars(error).get("code"))
            headers = getattr(answer, "headers", None)
        for status in statuses:
            if isinstance(status, int) and 400 <= status < 600:
                return Refusal(status, _wait_in(headers or {}))
        error = error.__cause__
    return Refusal(None)


def _wait_in(headers: Mapping[str, str]) -> float:
    """`Retry-After` holds seconds, or a date by the server's own clock."""
    named = {name.lower(): value.strip() for name, value in headers.items()}
    asked = named.get("retry-after", "")
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", asked):
        return float(asked)
    now = _date(named.get("date", "")) or datetime.datetime.now(datetime.UTC)
    return max(0.0, ((_date(asked) or now) - now).total_seconds())


def _date(text: str) -> datetime.datetime | None:
    try:
        date = email.utils.parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date if date.tzinfo else date.replace(tzinfo=datetime.UTC)


def scrubbed(error: BaseException, options: dict[str, Any]) -> str:
    """The error as text, without queries and without what the options or environment hide."""
    text = re.sub(r"(://)[^/\s]*@|\?\S+", r"\1", f"{type(error).__name__}: {error}")
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    secrets += [value for value in leaves(options) if "://" not in str(value)]
    telling = {secret for secret in secrets if isinstance(secret, str) and len(secret) > 3}
    for secret in sorted(telling, key=len, reverse=True):
        text = text.replace(secret, "***")
    return text
