"""What a column's name says that it holds, in English, French or German."""

import enum
import re
import unicodedata
from collections.abc import Hashable

from ...schema.identifiers import words_of

_ID = "u?ids?|uuid|guid|ident(ifier|ifiant)?|key|no|nr|nbr|num(ber|ero|mer)?|pseudonym"
_PERSON = "subject|patient(e|en)?|person(ne|en)?|participant|sujet|proband(en)?"
_STAY = (
    "stay|visit|occurrence|detail|encounter|enc|admission|hadm|episode|sejour|venue|fall|aufenthalt"
)
_PLACE = (
    "site|hospital|cent(re|er)|clinic|ward|unit|location|doctor|physician|provider|caregiver"
    "|practice|household|family"
    "|hopital|service|medecin|klinik|zentrum|station|arzt"
)


class Meaning(enum.Enum):
    """The first whose pattern matches the whole name holds. A space in a pattern is optional."""

    PERSON = (
        f"(unique )?({_PERSON}|pid)|({_ID}|code) (d[eu] )?({_PERSON}|pat)"
        f"|(unique )?({_PERSON}|u?subj|pat|pt|pid|nhs) ({_ID}|code)"
        "|medical record number|mrn|ipp|nip|nir|eid|seqn"
    )
    STAY = f".*({_STAY}) ({_ID})|({_ID}) (de )?({_STAY})|nda|iep|csn"
    PLACE = rf"(.*\b|care)({_PLACE}) ({_ID})|({_ID}) (d[eu] )?({_PLACE})|finess"
    CODE = (
        r".*(concept|type|source|status|item|category|disposition) id|.+ code|code\b.+|zip|plz"
        r"|.*source value|(icd|cim|drg|ghm|ccam|dp)\b.*|(haupt|neben)?diag(nos(is|e|tic))?"
    )
    ID = r"(row )?(id|idx|index|key)|(record|study|user) id|row|unnamed|pseudonym|"
    ID_OR_CODE = r".*\b(u?ids?|uuid|guid|identifi(er|ant)|idx|mrn)|(id|identifiant)\b.*|code"
    ID_OR_NUMBER = r".*(id|no|nr|nbr|num|number|nummer)|(no|num|numero)\b.*"
    BIRTH = r".*(birth|naiss|geburt).*|(date )?born|dob|ddn|geb (dat(um)?)?|brthdtc?"
    NOTHING = ".*"


def meaning_of(name: Hashable) -> Meaning:
    plain = (
        unicodedata.normalize("NFKD", str(name).replace("°", "o "))
        .encode("ascii", "ignore")
        .decode()
    )
    words = " ".join(words_of(plain))
    if not words and str(name).strip():  # digits, or another script
        return Meaning.NOTHING
    return next(one for one in Meaning if re.fullmatch(one.value.replace(" ", " ?"), words))
