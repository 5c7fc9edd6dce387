"""Tells a real identifier from digits that only have its shape."""

import ipaddress
import re
from collections.abc import Callable
from contextlib import suppress

import phonenumbers
from stdnum import iban, luhn
from stdnum.us import ssn

from guardrail.policy.schema import Validator

_DATE = re.compile(r"((19|20)\d\d[./ -]\d\d[./ -]\d\d|\d\d?[./ -]\d\d?[./ -](19|20)\d\d)\b")
_CARD = re.compile(r"(?=\d{12,19}$)([3-6]|2[1-7]|1800)")  # the first digits that issuers use
_LAST_GROUP = re.compile(r" \S*$")


def _card(text: str) -> bool:
    digits = re.sub(r"\D", "", text)
    return bool(_CARD.match(digits) and luhn.is_valid(digits))


def _ip(text: str) -> bool:
    """Addresses that name no machine in particular, as the loopback address and a netmask do, tell nothing."""
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        return not (address.is_loopback or address.is_unspecified or text.startswith("255.") or len(text) < 7)
    return False


def _phone(text: str) -> bool:
    """A national number's country is unknown, so only its length can be checked."""
    if text.startswith("+"):
        return bool(phonenumbers.is_possible_number_string(text, "ZZ"))
    digits = re.sub(r"x.*|\D", "", text)
    return (9 if digits.startswith("0") else 7) <= len(digits) <= 15 and not _DATE.match(text)


def _random(text: str) -> bool:
    """A generated key mixes letters with digits or changes its case often, and a stand-in for one does neither."""
    return bool(re.search(r"\d[A-Za-z]|[A-Za-z]\d", text)) or len(re.findall("[a-z][A-Z]", text)) > len(text) // 6


_VALIDATORS: dict[Validator, Callable[[str], bool]] = {
    "card": _card,
    "iban": lambda text: bool(iban.is_valid(text, check_country=False)),
    "ip": _ip,
    "phone": _phone,
    "random": _random,
    "us_ssn": ssn.is_valid,
}


def valid_length(validator: Validator, text: str) -> int:
    """How much of a match is valid, or 0. A match may have run on, as from a card's number into its expiry date."""
    while not _VALIDATORS[validator](text):
        if not (last := _LAST_GROUP.search(text)):
            return 0
        text = text[: last.start()]
    return len(text)
