"""Spots text that looks like a secret or like personal data. It errs towards withholding, and can't find everything."""

import re

_PATTERNS = {
    "a private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY",
    "an access key": (
        r"\b(?:sk|pk|rk)[-_][\w-]{16,}|\b(?:AKIA|ASIA)[A-Z0-9]{16}|\bgh[pousr]_\w{30,}|\bgithub_pat_\w{20,}"
        r"|\bxox[abprs]-[\w-]{10,}|\bAIza[\w-]{30,}|\bhf_[A-Za-z]{30,}|\beyJ[\w-]{8,}\.eyJ|\bBearer +[\w.~+/-]{20,}"
    ),
    "a password": (
        r"(?i:pass(?:word|wd|phrase)|secret|api[ _-]?key|access[ _-]?token)[\"']? {0,3}(?:[:=]|is) {0,3}[\"']?"
        r"(?=[^\s\"']{0,64}[\d!@#%^&*])[^\s\"'{}<>]{6,}|://[^\s/:@]{1,64}:[^\s/@]{1,128}@"
    ),
    "a random key": r"(?<![\w+/])(?=[A-Za-z]{0,31}\d)(?=\d{0,31}[A-Za-z])[A-Za-z0-9]{32,}",
    "an e-mail address": (
        r"(?:\\[nt])?[\w.+-]{1,64}@(?!example\.(?:com|org|net)\b)[\w-]{1,63}(?:\.[\w-]{1,63}){0,4}\.[A-Za-z]{2,}"
    ),
    "a phone number": (
        r"(?<![\w+])\+\d{1,3}[ .-]?(?:\(?\d\)?[ .-]?){7,12}\b|(?:\(\d{3}\) ?|\b\d{3}[.-])\d{3}[.-]\d{4}\b"
    ),
    "a social security number": r"\b\d{3}-\d{2}-\d{4}\b",
    "a bank account": r"\b[A-Z]{2}\d{2}(?: ?[A-Z0-9]{4}){3,7}\b",
    "a street address": r"\b\d{1,5} (?:[A-Z][a-z]+ ){1,3}(?:Street|St\.|Avenue|Ave\.|Road|Lane|Drive|Boulevard)",
    "a date of birth": r"(?i:\bdob\b|date[ _]of[ _]birth|\bborn\b)\W{1,6}(?:on )?\d",
    "a card number": r"\b[2-6]\d{3}(?:[ -]?\d){9,15}\b",
}
# A mailbox that is nobody's. In a tool's JSON, an escaped line break may stand before it.
_NOBODYS = re.compile(r"(?:\\[nt])?(?:no[-_.]?reply|do[-_.]?not[-_.]?reply|git)@", re.IGNORECASE)
_MADE_UP_NUMBER = re.compile(r"1?(?:5551234567|1234567890|234567890)")
_CONTEXT = 40  # The characters that are shown on each side of the cause of a hold.


def sensitive_spans(text: str) -> dict[str, tuple[int, int]]:
    """For each kind of sensitive text, where it first occurs."""
    spans = {}
    for kind, pattern in _PATTERNS.items():
        if found := next((found for found in re.finditer(pattern, text) if _is_real(kind, found[0])), None):
            spans[kind] = found.span()
    return spans


def excerpt(text: str, start: int, stop: int) -> dict[str, str]:
    """A span to show to a person, between the text around it."""
    stop = min(stop, start + 4 * _CONTEXT)
    before, after = text[max(start - _CONTEXT, 0) : start], text[stop : stop + _CONTEXT]
    return {"before": before, "offending": text[start:stop], "after": after}


def _is_real(kind: str, text: str) -> bool:
    match kind:
        case "an e-mail address":
            return not _NOBODYS.match(text)
        case "a phone number":
            return not _MADE_UP_NUMBER.fullmatch(re.sub(r"\D", "", text))
        case "a card number":
            return _passes_luhn(text)
        case _:
            return True


def _passes_luhn(number: str) -> bool:
    digits = [int(character) for character in reversed(number) if character.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0
