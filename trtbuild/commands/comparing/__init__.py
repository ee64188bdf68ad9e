"""The three gates of `trtbuild compare`, and its list of what has changed."""
