"""The ranks of a job: how they are launched, how they communicate, and how they fail together."""
