"""A long mixed load on `plait serve`, which checks its answers, its memory and its accounts."""
