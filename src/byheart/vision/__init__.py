"""Where vision encoders memorize, after Wang et al., "Localizing Memorization in SSL Vision Encoders"."""
