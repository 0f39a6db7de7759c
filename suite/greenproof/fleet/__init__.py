"""A fleet's CI: named pools of runners, each pool's job, and one gate over all. Needs no torch."""
