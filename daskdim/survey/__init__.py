"""The first pass of every fit, which learns the gaps, the moments and the spectrum, and draws a sample."""
