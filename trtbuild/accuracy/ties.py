"""The former name of `meaning.interpreted`."""

from trtbuild.accuracy.meaning import interpreted as with_rankings

__all__ = ["with_rankings"]
