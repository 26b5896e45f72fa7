"""Why windows are memorized: the features, analyses and predictors of "Recite, Reconstruct, Recollect"."""
