"""Wording that detectors know, in English, French and Chinese. Case, accents and spacing do not matter."""

from collections.abc import Iterable
from functools import lru_cache

from loopstop_detection.novelty.words import folded
from loopstop_detection.text import holds_any

GO_ROUND_AGAIN = (
    *("reasoning hint", "continue searching", "keep searching", "search again", "repeat the search"),
    *("tool again", "function again", "call again", "call me again", "call it again", "call this again"),
    *(
        "run again",
        "run it again",
        "keep calling",
        "iterate",
        "continue until",
        "repeat until",
    ),
    *("refaire la recherche", "refaites la recherche", "relancer la recherche", "relancez la recherche"),
    *("continuer la recherche", "continuez à chercher", "itérer", "réitérer", "itérez", "réitérez"),
    *("continuer jusqu'à", "continuez jusqu'à", "appeler à nouveau", "appelez à nouveau", "appeler encore"),
    *("tool à nouveau", "tool encore", "outil à nouveau", "outil encore", "rappeler ce", "rappelez ce"),
    *("再次调用", "重新调用", "继续调用", "再调用", "重复调用", "继续搜索", "再次搜索", "重新搜索"),
    *("继续查询", "再次查询", "继续迭代", "推理提示"),
)
# Each of those that folds to ASCII holds one of these.
_CLUES = (
    "again",
    "rch",
    "continue",
    "itera",
    "itere",
    "hint",
    "calling",
    "until",
    "nouveau",
    "encore",
    "rappele",
)

COURTESIES = (
    *("thanks", "thank you", "you're welcome", "you are welcome", "appreciate", "glad to", "happy to help"),
    *("my pleasure", "a pleasure", "any time", "anytime", "no problem", "no worries", "likewise", "you too"),
    *("same to you", "take care", "goodbye", "bye", "farewell", "cheers", "see you", "all the best"),
    *("have a good", "have a great", "have a nice", "working with you", "good luck", "until next time"),
    *("merci", "de rien", "je vous en prie", "je t'en prie", "avec plaisir", "au revoir", "à bientôt"),
    *("bonne journée", "bonne soirée", "bonne continuation", "vous aussi", "toi aussi", "pareillement"),
    *(
        "谢谢",
        "感谢",
        "多谢",
        "不客气",
        "不用谢",
        "再见",
        "辛苦了",
        "合作愉快",
        "祝你",
        "祝您",
        "保重",
        "你也是",
    ),
)


def may_say_go_round_again(text: str) -> bool:
    """A quick look at text that is not yet folded. False is sure."""
    return not text.isascii() or holds_any(text.lower(), _CLUES)


def found_in(text: str, phrases: Iterable[str]) -> list[str]:
    """The phrases that stand in this text, which is already folded."""
    return [phrase for phrase, plain in _folded(tuple(phrases)) if plain in text]


@lru_cache(maxsize=64)
def _folded(phrases: tuple[str, ...]) -> list[tuple[str, str]]:
    return [(phrase, folded(phrase)) for phrase in phrases]
