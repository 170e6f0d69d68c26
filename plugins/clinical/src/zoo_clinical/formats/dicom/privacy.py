"""Derive a patient identifier from DICOM headers without disclosing a name or a birth date."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

# What anonymisers write as a name. A word that is missing here causes a code, never a disclosure.
_PLACEHOLDER_NAME = r"anon\w*|de|identified|deidentified|removed|unknown|none|patient|subject|test"
_MIN_SHARED_LETTERS = 3  # consecutive letters that make a word resemble a name


@dataclass(frozen=True, repr=False)
class PatientIdentity:
    """The header fields that identify a patient."""

    id: str
    names: tuple[str, ...]  # PatientName first
    birth_date: str
    sex: str
    addresses: tuple[str, ...] = ()  # of the patient and the institution

    @property
    def demographics(self) -> tuple[str, str, str]:
        """The name, birth date and sex, normalised for comparison. An absent value is empty."""
        # Archives differ in case, accents, and whether they add an ideographic name after "=".
        name = _remove_accents(self.names[0].strip("=").partition("=")[0])
        sex = self.sex.upper()
        return " ".join(_split_words(name)), self.birth_date, sex if sex in ("F", "M") else ""

    @property
    def links_studies(self) -> bool:
        """False if an anonymiser blanked the ID, and no name and birth date can replace it."""
        if re.search("[1-9]", self.id):
            return True
        has_name = bool(self._get_name_parts())
        if self.birth_date:
            return has_name
        return has_name and self.may_occur_in(self.id)

    @property
    def is_id_safe(self) -> bool:
        """True if the PatientID is a code, with no trace of the name or the birth date."""
        return bool(re.search("[1-9]", self.id)) and not self.may_occur_in(self.id)

    def may_occur_in(self, text: str) -> bool:
        """Return True if `text` may spell the name, in any transliteration, or the birth date."""
        words = re.findall(r"[^\W\d_]{2,}", _remove_accents(text))
        if not all(map(str.isascii, words)):
            return True
        parts = self._get_name_parts()
        return self.has_birth_date_in(text) or any(_resembles_name(word, parts) for word in words)

    def has_birth_date_in(self, text: str) -> bool:
        """Return True if `text` has the year of birth as a number, or the date in any order."""
        date = re.fullmatch(r"(\d\d)(\d\d)\D?(\d\d)\D?(\d\d)", self.birth_date)
        if not date:
            return False
        century, year, month, day = date.groups()
        fields = (f"(?:{century})?{year}", rf"(?:{month}|(?<!\d){int(month)}|[^\W\d_]{{3,}})", day)
        patterns = [r"[\W_]?".join(order) for order in permutations(fields)]
        return bool(re.search("|".join([rf"(?<!\d){century}{year}(?!\d)", *patterns]), text))

    def redact(self, description: str) -> str:
        """Return a series description with "*" for each word that contains part of the identity."""
        fields = _split_words(" ".join([self.id, *self.names, *self.addresses]))
        secrets = [_remove_accents(word) for word in fields if len(word) > 2]
        words = []
        for word in description.split():
            has_secret = any(secret in _remove_accents(word) for secret in secrets)
            words.append("*" if has_secret or self.has_birth_date_in(word) else word)
        return " ".join(words)

    def _get_name_parts(self) -> list[str]:
        parts: list[str] = []
        for name in self.names:
            # Research data sets use one code as both the name and the ID.
            is_code = re.search(r"\d", name) and _split_words(name) == _split_words(self.id)
            if not is_code:
                parts += re.findall(r"[^\W\d_]+", unicodedata.normalize("NFC", name).lower())
        return [part for part in parts if not re.fullmatch(_PLACEHOLDER_NAME, part)]


def assign_patients(
    identities: Sequence[PatientIdentity], study_keys: Sequence[str]
) -> list[tuple[str, str]]:
    """Return (patient, checksum) for each of the studies that share one PatientID.

    The patient is the PatientID or a code. Studies get different patients if their demographics
    conflict, or if nothing links them. The checksum of the demographics reveals such a conflict
    between separate runs, and is too short to identify anyone.
    """
    columns = zip(*(identity.demographics for identity in identities), strict=True)
    known_values = [set(column) - {""} for column in columns]
    has_conflict = any(len(values) > 1 for values in known_values)
    merged_demographics = tuple(min(values, default="") for values in known_values)
    is_id_safe = all(identity.is_id_safe for identity in identities)
    patients = []
    for identity, study_key in zip(identities, study_keys, strict=True):
        demographics = identity.demographics if has_conflict else merged_demographics
        code = hash_text(repr((identity.id, demographics)), 10)
        if not identity.links_studies:
            patient = f"anon-{hash_text(study_key, 10)}"
        elif not is_id_safe:
            patient = f"anon-{code}"
        elif has_conflict:
            patient = f"{identity.id}-{code[:6]}"
        else:
            patient = identity.id
        patients.append((patient, code[:3]))
    return patients


def hash_text(text: str, digit_count: int) -> str:
    """Return the first `digit_count` hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:digit_count]


def _resembles_name(word: str, name_parts: Sequence[str]) -> bool:
    """Return True if the lower-case ASCII `word` may transliterate or abbreviate `name_parts`."""
    initials = [part[0] for part in map(_remove_accents, name_parts) if part]
    if sorted(word) == sorted(initials) or word in map("".join, permutations(name_parts, 2)):
        return True
    for part in name_parts:
        unaccented = _remove_accents(part)
        if not re.search("[a-z]", unaccented):
            return True  # Any word may be the transliteration of another script.
        # A transliteration keeps the ASCII letters, and replaces each other one by up to two.
        transliteration = re.sub("[^a-z]", "[a-z]{0,2}", part)
        if re.fullmatch(transliteration, word):
            return True
        if len(part) >= _MIN_SHARED_LETTERS and re.search(transliteration, word):
            return True
        starts = range(len(unaccented) - _MIN_SHARED_LETTERS + 1)
        if any(unaccented[start : start + _MIN_SHARED_LETTERS] in word for start in starts):
            return True
    return False


def _remove_accents(text: str) -> str:
    """Return `text` case-folded, without combining marks."""
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def _split_words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", text.casefold())
