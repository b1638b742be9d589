"""The life cycle of a quote: pricing, feedback, expiry and erasure."""
