"""The child process that builds, checks and times plans, and how it is started."""
