"""`mask_mod` and `score_mod` as small expression graphs, which every back end renders."""
