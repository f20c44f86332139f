"""One API key's limits, held against the requests that it makes."""

from spellproof.protocol.faults import CallerError
from spellproof.validator.policy.pay import as_credits
from spellproof.validator.store.keys import Key


class Account:
    def __init__(self, key: Key, now: float) -> None:
        self.key = key
        self.open = 0
        self.used_at = now
        self._reserved = 0  # the most that the open requests can cost
        self._tickets = float(key.limits.per_minute or 0)
        self._refilled_at = now

    def check(self, now: float) -> None:
        self.used_at = now
        expires_at = self.key.limits.expires_at
        if self.key.revoked_at is not None:
            raise CallerError("this API key was revoked", status=401, code="invalid_api_key")
        if expires_at is not None and now >= expires_at:
            raise CallerError("this API key has expired", status=401, code="invalid_api_key")

    def admit(self, most: int, now: float) -> None:
        """Reserve the `most` that a request can cost, so that no burst overdraws a budget."""
        limits = self.key.limits
        if limits.budget is not None and most > (left := limits.budget - self.key.spent):
            raise CallerError(
                f"this request could cost {as_credits(most)} credits and the key's budget has "
                f"{as_credits(max(left, 0))} left; a lower max_tokens costs less",
                status=429,
                code="insufficient_quota",
            )
        if limits.budget is not None and most > limits.budget - self.key.spent - self._reserved:
            raise _limited("the key's open requests hold the rest of its budget", 1)
        if limits.concurrency is not None and self.open >= limits.concurrency:
            raise _limited(f"this key is limited to {limits.concurrency} concurrent requests", 1)
        if rate := limits.per_minute:
            gained = max(0.0, now - self._refilled_at) * rate / 60
            self._tickets, self._refilled_at = min(self._tickets + gained, rate), now
            if self._tickets < 1:
                wait = (1 - self._tickets) * 60 / rate
                raise _limited(f"this key is limited to {rate} requests a minute", wait)
            self._tickets -= 1
        self.open += 1
        self._reserved += most

    def release(self, most: int, cost: int) -> None:
        self.open -= 1
        self._reserved -= most
        self.key = self.key._replace(spent=self.key.spent + cost)


def _limited(message: str, wait: float) -> CallerError:
    return CallerError(message, status=429, code="rate_limit_exceeded", retry_after=wait)
