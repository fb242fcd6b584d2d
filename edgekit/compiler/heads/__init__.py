"""Finding what a detector's outputs mean, from the graph's structure and numbers. No tensor's name plays a part.

`probing` runs the source once and gives a `DecodeTrace`. Each of the `families` proposes heads for its tensors, and
`head_search` keeps the one that `DecodeVerifier` proves. Where the graph proves none, `mirror_check` chooses on frames.
"""
