"""The session cookie: an expiry time and a random id, signed with a key that is derived from the sign-in key."""

import hashlib
import hmac
import secrets
from functools import cache
from typing import NamedTuple

LIFETIME_SECONDS = 12 * 3600


class Session(NamedTuple):
    """A verified token. `expires_at` is a Unix time."""

    id: str
    expires_at: int


def get_cookie_name(key_digest: bytes) -> str:
    """Return a name that depends on `key_digest`, because browsers share cookies between the ports of a host."""
    return f"tldp_session_{_compute_signature(key_digest, 'name')[:8]}"


def create_token(key_digest: bytes, now: float) -> str:
    """Return a cookie value that expires `LIFETIME_SECONDS` after the Unix time `now`."""
    payload = f"{int(now) + LIFETIME_SECONDS}.{secrets.token_hex(16)}"
    return f"{payload}.{_compute_signature(key_digest, payload)}"


def verify_token(key_digest: bytes, token: str, now: float) -> Session | None:
    """Return the session of `token` if it was signed with `key_digest` and expires after the Unix time `now`."""
    payload, _, signature = token.rpartition(".")
    expires_at, _, session_id = payload.partition(".")
    if not session_id or not hmac.compare_digest(signature.encode(), _compute_signature(key_digest, payload).encode()):
        return None
    return Session(session_id, int(expires_at)) if now < int(expires_at) else None


def _compute_signature(key_digest: bytes, payload: str) -> str:
    return hmac.new(_derive_signing_key(key_digest), payload.encode(), "sha256").hexdigest()


@cache
def _derive_signing_key(key_digest: bytes) -> bytes:
    """Use scrypt, so that brute-forcing a weak key from a leaked cookie is expensive."""
    return hashlib.scrypt(key_digest, salt=b"tldp dashboard", n=2**14, r=8, p=1)
