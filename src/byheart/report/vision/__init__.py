"""The reports of the vision commands."""

SOURCE = "after Wang et al., “Localizing Memorization in SSL Vision Encoders” (arXiv 2409.19069)"
