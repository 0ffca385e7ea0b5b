"""Names that say what samples are for: of a cell, a folder or a file."""

import re
from typing import Literal

Role = Literal["training", "validation", "test"]
_WORDS: dict[str, Role] = {
    **dict.fromkeys(["train", "training", "trn", "trainval", "trainset"], "training"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev", "eval", "evaluation", "valset"], "validation"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout", "testset"], "test"),
}
_IN_A_SPLIT: dict[str, Role] = {
    "tr": "training",
    **dict.fromkeys(["va", "vl"], "validation"),
    **dict.fromkeys(["te", "ts", "tst", "pred", "predict", "prediction", "unlabeled", "unlabelled"], "test"),
}
_FILLERS = {"set", "data", "dataset", "split", "image", "images", "img", "imgs", "seg", "public", "private", "v"}
IMAGE_FOLDERS = {"image", "images", "img", "imgs", "jpeg", "jpg", "png", "jpegimages", "data", "photos", "pictures"}
"""Such a folder's name is no class."""


def role_in(name: str) -> Role | None:
    """The role that a word in the name gives, as `train` does in `birds-train-0003.tar`."""
    roles = {_WORDS[word] for word in words_of(name) if word in _WORDS}
    if len(roles) == 2 and "validation" in roles:  # As in train_val and test-dev.
        roles.remove("validation")
    return roles.pop() if len(roles) == 1 else None


def role_of_a_split(name: str) -> Role | None:
    """The role of a name that is known to be a split's, so that `te` and `seg_pred` are clear."""
    return role_in(name) or next((_IN_A_SPLIT[word] for word in words_of(name) if word in _IN_A_SPLIT), None)


def role_of(name: str) -> Role | None:
    """The role of a name that says nothing else: `val2017` and `test_images` have one, and `test tube` has none."""
    return role_in(name) if set(words_of(name)) <= _WORDS.keys() | _FILLERS else None


def plain_split(name: str) -> str:
    """One spelling for `Val`, `valid ` and `validation`."""
    text = name.strip().casefold()
    return "val" if text in ("valid", "validation", "validate") else text


def words_of(name: str) -> list[str]:
    parted = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[:300]).casefold()
    return re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[ _-]out", "holdout", parted))
