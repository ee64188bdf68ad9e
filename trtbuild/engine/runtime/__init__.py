"""`trtbuild.Engine`: runs a plan in the caller's process."""
